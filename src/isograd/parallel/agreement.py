"""Check that all ranks of a job were given the same things. Each host has its own files and its own command line."""

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from isograd import __version__
from isograd.config.fields import flag
from isograd.config.options.training import ModelOptions
from isograd.core.errors import InputError
from isograd.core.ranks import Ranks
from isograd.parallel.launch import own_device
from isograd.parallel.together import mark_on_every_rank, on_first_rank
from isograd.runtime.files import make_folder, write_errors

SAME_FILES = "Give every host the same command, and the same copy of each file"
_SECONDS_TO_APPEAR = 5  # a network file system may take a moment to show one host's file to another


def require_agreement(ranks: Ranks, facts: Mapping[str, Any], fix: str = SAME_FILES) -> None:
    """Raise an error on every rank unless all have the same facts. Each key says in words what its value is."""
    first = ranks.from_first(facts)
    differing = [name for name in {**first, **facts} if first.get(name) != facts.get(name)]
    for rank, names in enumerate(ranks.gather(differing)):
        if names:
            raise mark_on_every_rank(InputError(f"rank {rank} differs from rank 0 in {', '.join(names)}. {fix}"))


def facts_of_the_process(options: ModelOptions) -> dict[str, Any]:
    """Return what every command compares beside its own options. A switch left out differs from one that is off."""
    facts: dict[str, Any] = {"the version of isograd": __version__, "the kind of device": own_device(options).type}
    for switch in ("activation_checkpointing", "compile"):
        facts[flag(switch)] = getattr(options, switch)
    return facts


def facts_of_a_model(option: str, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts of a model's fingerprint as facts to compare, named after the option that gives the model."""
    return {
        "the version of transformers": fingerprint["transformers"],
        f"the configuration of {flag(option)}": fingerprint["config"],
        f"the weights of {flag(option)}": fingerprint["weights"],
    }


def require_shared_folder(ranks: Ranks, folder: Path, flag: str) -> None:
    """Create the first rank's folder, and raise an error on every rank unless all can see it and write there."""
    if ranks.size == 1:
        return
    with ExitStack() as cleanup:

        def leave_a_mark() -> str:
            with write_errors(folder):
                make_folder(folder)
                file = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".isograd-"))
            return Path(file.name).name

        mark = folder / on_first_rank(ranks, leave_a_mark)
        shared = ranks.gather(_appears(mark) and os.access(folder, os.W_OK))
    if not all(shared):
        raise mark_on_every_rank(
            InputError(
                f"rank {shared.index(False)} cannot see or write the folder that rank 0 has for {flag}, so no "
                f"checkpoint would be whole. Put {flag} on a file system that all hosts share"
            )
        )


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not os.path.exists(file) and time.monotonic() < deadline:
        time.sleep(0.2)
    return os.path.exists(file)
