"""The run folder as all ranks see it. Every rank calls these, the first one acts, and all get its result or error."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from isograd.config.options.methods import MethodConfig
from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.engine.policy import Policy, Weights
from isograd.loading.in_memory import LoadedModel
from isograd.parallel.together import failing_together, on_first_rank
from isograd.runs.folder import RunFolder, new_output
from isograd.runs.layout import names_written
from isograd.runs.logs import Row, append_rows, keep_rows_while, read_rows
from isograd.runs.reader import run_options
from isograd.runtime.files import read_errors, write_errors
from isograd.train.inputs import Inputs
from isograd.train.saving.best import read_record
from isograd.train.saving.position import Position
from isograd.train.saving.results import export_best, export_merged, export_model
from isograd.train.setup.recipe import History, Recipe

T = TypeVar("T")


class Output:
    """Creating one refuses a folder that cannot be used. `folder` is None on the other ranks."""

    def __init__(self, config: MethodConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        path = Path(config.output) if config.output else on_first_rank(ranks, lambda: new_output(config.method))
        self.path = path.expanduser().absolute()  # user code may change the working directory
        self.folder: RunFolder | None = None
        self._is_new = not config.output or not os.path.lexists(self.path)
        # While the folder still holds an earlier run: how to start this one, and the rows that it has logged so far.
        self._deferred_start: Callable[[RunFolder], None] | None = None
        self._deferred_rows: list[tuple[str, list[Row]]] = []
        on_first_rank(ranks, self._open)

    def _open(self) -> None:
        names = names_written(self._config.model_dump(), self._config.method)
        with read_errors(self.path):
            self.folder = RunFolder(self.path, names, reuse=self._config.resume or self._config.overwrite)

    def _on_folder(self, work: Callable[[RunFolder], T]) -> T:
        def act() -> T:
            assert self.folder is not None
            with read_errors(self.path):  # each write names its own file
                return work(self.folder)

        return on_first_rank(self._ranks, act)

    def go_on_alone(self) -> None:
        """From now on the first rank acts by itself, which it can if it holds all the weights."""
        self._ranks = Ranks()

    def check_inputs(self, paths: Mapping[Path, str]) -> None:
        """Refuse a run that would remove what it reads, or that could not remove the run that it overwrites."""
        self._on_folder(lambda folder: folder.refuse_inputs_inside(paths))
        if self._config.overwrite:
            self._on_folder(RunFolder.check_clearable)

    def is_finished(self, steps: int) -> bool:
        """Of a run that is to be resumed, and has no checkpoint."""
        self._on_folder(RunFolder.recover)
        if not self._on_folder(lambda folder: folder.has_export("model")):
            # With --save-every, the run has not reached its first checkpoint, and so its best/ is soon made again.
            for name in ("merged",) if self._config.save_every else ("merged", "best"):
                require(
                    not self._has_own_export(name),
                    f"{self.path} has neither a checkpoint nor model/ to resume from, and starting again would remove "
                    f"{name}/. Choose another --output, or pass --overwrite",
                )
            notify(f"{self.path} holds no checkpoint, so the run starts at its first step")
            return False
        logged = len(self.metrics())
        require(
            logged == steps,
            f"{self.path} has a model after {logged} steps, but no checkpoint to continue from. To be made longer, a "
            f"run needs --save-every. Start a new one from --model {self.path / 'model'}",
        )
        return True

    def _has_own_export(self, name: str) -> bool:
        return self._on_folder(lambda folder: name in folder.manifest.written and folder.has_export(name))

    def refuse_what_comes_too_late(self) -> None:
        """Options that would change nothing, since the run is finished and has no checkpoint."""
        config, stored = self._config, self._on_folder(lambda folder: run_options(folder.path)) or {}
        require(
            config.keep_best in (None, stored.get("keep_best")),
            f"the run in {self.path} is finished, so --keep-best has no models to choose from. Start a new run",
        )
        will_merge = config.merge_lora and not self._has_own_export("merged")
        require(
            will_merge or config.save_dtype in (None, stored.get("save_dtype")),
            f"the run in {self.path} is finished, so --save-dtype comes too late. Use isograd export --dtype",
        )

    def stored_recipe(self) -> Recipe | None:
        """Of the run that the folder holds, if that recorded one."""
        return self._on_folder(lambda folder: folder.manifest.recipe)

    def history_since(self, step: int) -> History:
        """What has happened to the run after this step."""
        failed_after = self._on_folder(lambda folder: folder.manifest.failed_after)
        written_back = self._on_folder(lambda folder: folder.manifest.written_back)
        return History(failed_after is not None and failed_after >= step, written_back)

    def note_write_back(self, model: LoadedModel) -> None:
        """So that a resume can tell this run's own change to the model from any other."""

        def note(folder: RunFolder) -> None:
            folder.manifest.written_back = model.trainable_hash()
            folder.manifest.update()

        self._on_folder(note)

    def note_failure(self, step: int) -> None:
        """See `history_since`. This one call involves no other rank."""
        if self.folder is not None and not self._deferred_start:
            self.folder.manifest.failed_after = step
            with suppress(InputError):
                self.folder.manifest.update()

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return self._on_folder(lambda folder: list(read_rows(folder.path / "metrics.jsonl")))

    def claim(self) -> None:
        """From here on the run may write to the folder."""
        self._on_folder(RunFolder.claim)
        self._on_folder(RunFolder.recover)

    def start(self, config_text: str, recipe: Recipe, position: Position) -> None:
        """Store the options and, on resuming, cut the logs back to the checkpoint.

        A run that starts afresh in the folder of an earlier one changes nothing there before `replace_earlier_run`.
        """
        starts_afresh = position.step == 0

        def start(folder: RunFolder) -> None:
            # First, or --resume after a crash could start afresh with the options of the run that was overwritten.
            folder.replace("config.yaml", config_text)
            if not starts_afresh:
                with write_errors(folder.path):
                    _cut_logs(folder, position)
                folder.remove_older_checkpoints(self._config.keep_checkpoints)
            else:
                folder.clear()
                folder.manifest.failed_after = folder.manifest.written_back = None
            folder.manifest.recipe = recipe
            folder.manifest.update()

        if starts_afresh and self._on_folder(lambda folder: folder.earlier_results):
            self._deferred_start = start
        else:
            self._on_folder(start)

    @property
    def holds_earlier_run(self) -> bool:
        """Whether this run has yet to replace an earlier one. Until then it writes nothing."""
        return self._deferred_start is not None

    def replace_earlier_run(self) -> None:
        """Every rank calls this once the run has trained, but none waits for another."""
        if self.folder is not None and self._deferred_start:
            with read_errors(self.path):
                self._deferred_start(self.folder)
            for name, rows in self._deferred_rows:
                append_rows(self.path / name, rows)
        self._deferred_start, self._deferred_rows = None, []

    def log(self, name: str, rows: list[Row]) -> None:
        """Add rows to one of the logs. It involves no other rank."""
        if self._deferred_start:
            self._deferred_rows.append((name, rows))
        elif self.folder is not None:
            append_rows(self.path / name, rows)

    def export(self, policy: Policy, inputs: Inputs) -> None:
        """Write `model`, and `merged` if it was asked for."""
        self._export(policy, lambda folder, parts: export_model(folder, self._config, inputs, policy, parts))

    def export_best(self, policy: Policy, inputs: Inputs, record: dict[str, Any]) -> None:
        """Write `best`, with its record."""
        self._export(policy, lambda folder, parts: export_best(folder, self._config, inputs, policy, parts, record))

    def best_record(self) -> dict[str, Any]:
        """Of the run that the folder holds."""
        return self._on_folder(lambda folder: read_record(folder.path))

    def _export(self, policy: Policy, export: Callable[[RunFolder, Iterator[Weights]], None]) -> None:
        parts = policy.snapshot_in_parts()
        with failing_together(self._ranks):
            if self.folder is not None:
                with read_errors(self.path):
                    export(self.folder, parts)
            else:
                for part in parts:  # reading them sends this rank's shards to the first
                    part.clear()

    def export_what_is_missing(self, inputs: Inputs) -> None:
        """Of a finished run, which has `model`."""
        if self._config.merge_lora and not self._on_folder(lambda folder: folder.has_export("merged")):
            self.claim()
            self._on_folder(lambda folder: export_merged(folder, self._config, inputs))

    def close(self) -> None:
        """Unlock the folder. One that this run made and never used goes again."""
        if self.folder is not None:
            self.folder.close()
            if self._is_new:
                with suppress(OSError):
                    self.path.rmdir()


def _cut_logs(folder: RunFolder, position: Position) -> None:
    logged = position.step - 1 if position.unlogged else position.step
    # A round's samples are logged when it starts, each under the step that will train on it.
    last_sample = {"train": position.step + len(position.batches), "eval": logged}
    keep_rows_while(folder.path / "metrics.jsonl", lambda row: row["step"] <= logged)
    keep_rows_while(folder.path / "speed.jsonl", lambda row: row["step"] <= position.step)
    if "samples.jsonl" in folder.manifest.written:
        keep_rows_while(folder.path / "samples.jsonl", lambda row: row["step"] <= last_sample[row["split"]])
