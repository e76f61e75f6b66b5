"""Share one run folder between all ranks: the first rank does the file work, and all get its result or its error."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from isograd.config.options.method import MethodConfig
from isograd.core.ranks import Ranks
from isograd.engine.policy import Policy, Weights
from isograd.parallel.launch import may_be_restarted
from isograd.parallel.together import failing_together, on_first_rank
from isograd.runs.folder import RunFolder, new_output
from isograd.runs.layout import names_written
from isograd.runs.logs import Row
from isograd.runtime.files import read_errors

T = TypeVar("T")
P = ParamSpec("P")

_SECONDS_TO_LOSE_A_LOCK = 180  # a network file system keeps a dead host's lock until its lease has run out


class RunWriter:
    """Gives every rank the use of the first rank's `RunFolder`. Creating it rejects a folder that cannot be used.

    Every rank must call each method, though `log` and `replace_earlier_run` wait for no other rank.

    folder: the `RunFolder` on the first rank, and None on the others.
    holds_earlier_run: whether this run has yet to replace the results of an earlier one. Until then it writes nothing.
    """

    def __init__(self, config: MethodConfig, ranks: Ranks) -> None:
        self._ranks = ranks
        path = Path(config.output) if config.output else on_first_rank(ranks, lambda: new_output(config.method))
        self.path = path.expanduser().absolute()  # user code may change the working directory
        self._is_new = not config.output or not os.path.lexists(self.path)
        self.folder: RunFolder | None = None
        self.holds_earlier_run = False
        on_first_rank(ranks, lambda: self._open(config))

    def _open(self, config: MethodConfig) -> None:
        names = names_written(config.model_dump(), config.method)
        with read_errors(self.path):
            patience = _SECONDS_TO_LOSE_A_LOCK if may_be_restarted() else 0
            self.folder = RunFolder(self.path, names, config.resume or config.overwrite, patience)

    def call(self, work: Callable[Concatenate[RunFolder, P], T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call a method of `RunFolder` on the first rank, and return its result on every rank."""

        def on_folder() -> T:
            assert self.folder is not None
            with read_errors(self.path):  # each write reports its own errors
                return work(self.folder, *arguments, **keywords)

        return on_first_rank(self._ranks, on_folder)

    def read(self, reader: Callable[[Path], T]) -> T:
        """Call a function of `runs.reader` on the first rank, and return its result on every rank."""
        return self.call(lambda folder: reader(folder.path))

    def continue_alone(self) -> None:
        """Stop involving the other ranks, after one of them is lost. The first rank must hold all the weights."""
        self._ranks = Ranks()

    def log(self, name: str, rows: list[Row]) -> None:
        """Append rows to one of the logs, on the first rank only."""
        if self.folder is not None:
            self.folder.log(name, rows)

    def replace_earlier_run(self) -> None:
        """Remove the earlier run's results, if any are left. Call it once this run has trained something."""
        if self.folder is not None:
            with read_errors(self.path):
                self.folder.replace_earlier_run()
        self.holds_earlier_run = False

    def export(self, policy: Policy, write: Callable[[RunFolder, Iterator[Weights]], None]) -> None:
        """Gather the policy's weights on the first rank, a part at a time, and have `write` save them there."""

        def into_folder(parts: Iterator[Weights]) -> None:
            assert self.folder is not None
            with read_errors(self.path):
                write(self.folder, parts)

        with failing_together(self._ranks):
            policy.hand_to_first_rank(into_folder)

    def close(self) -> None:
        """Unlock the folder, and remove it if this run created it and left it empty."""
        if self.folder is not None:
            self.folder.close()
            if self._is_new:
                with suppress(OSError):
                    self.path.rmdir()
