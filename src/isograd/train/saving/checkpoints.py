"""Save and restore checkpoints. Each is a torch distributed checkpoint in checkpoints/step-N/, with a state.json."""

import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from isograd.core.errors import InputError
from isograd.core.lockstep import collective
from isograd.core.ranks import Ranks
from isograd.engine.policy import Policy, Weights
from isograd.engine.weights import copy_weights
from isograd.parallel.together import failing_together, on_first_rank
from isograd.runs.checkpoint_files import (
    DRAFT,
    FORMAT_VERSION,
    ROUND,
    STATE,
    lasting_checkpoints,
    read_state,
    remove_checkpoints,
    remove_older_checkpoints,
)
from isograd.runs.layout import CHECKPOINTS
from isograd.runs.logs import sync_logs
from isograd.runs.reader import latest_checkpoint
from isograd.runtime.files import ABSENT, make_folder, publish, read_errors, remove, write_errors
from isograd.runtime.json_values import to_json
from isograd.runtime.save_clock import SaveClock
from isograd.train.saving.position import Position, batches_from_bytes, batches_to_bytes
from isograd.weight_formats.distributed_checkpoint import CheckpointReader

_VERSIONS = "versions/"  # with --lag, the tensors versions/STEP/NAME are the weights after earlier steps


class Checkpoints:
    """Saves and restores the checkpoints of one run. Every rank must call each method.

    state: the state.json of the checkpoint that `restore` will load, or None if the run starts afresh.
    saved_step: the step of the latest checkpoint, or 0.
    """

    def __init__(self, folder: Path, ranks: Ranks, resume: bool, keep: int = 1) -> None:
        self._folder, self._root = folder, folder / CHECKPOINTS
        self._ranks, self._keep = ranks, keep
        self._clock = SaveClock()
        self.state = on_first_rank(ranks, self._read_latest) if resume else None
        self.saved_step = self.state["step"] if self.state else 0

    def _read_latest(self) -> dict[str, Any] | None:
        latest = latest_checkpoint(self._folder)
        return read_state(latest) if latest else None

    def choose(self, checkpoint: Path) -> dict[str, Any]:
        """Make `restore` load this checkpoint, and return its state."""
        state = self.state = read_state(checkpoint)
        self.saved_step = state["step"]
        return state

    def continue_alone(self) -> None:
        """Stop involving the other ranks, after one of them is lost. The first rank must hold all the weights."""
        self._ranks = Ranks()

    def is_due(self) -> bool:
        """Return whether the save timer asks for a checkpoint."""
        return self._ranks.from_first(self._clock.is_due())

    def has_lasting(self) -> bool:
        """Return whether the run has a checkpoint that is not temporary."""
        with read_errors(self._root):
            return on_first_rank(self._ranks, lambda: bool(lasting_checkpoints(self._folder)))

    def remove_temporary(self) -> None:
        """Remove the checkpoints that only the save timer asked for. Call it once the model has been exported."""
        with write_errors(self._root):
            on_first_rank(self._ranks, lambda: remove_checkpoints(self._folder, but=lasting_checkpoints(self._folder)))

    def save(self, policy: Policy, position: Position, recipe: dict[str, Any], temporary: bool = False) -> None:
        """Save a checkpoint. The oldest one that is kept is removed only once the new one is complete.

        A temporary checkpoint replaces only a temporary one, and any later checkpoint replaces it.
        """
        draft, path = self._root / DRAFT, self._root / f"step-{position.step}"
        state = {"format_version": FORMAT_VERSION, "step": position.step, "unlogged": position.unlogged}
        state |= {"temporary": temporary, **recipe}
        if on_first_rank(self._ranks, path.exists):
            return

        def clear_draft() -> None:
            with write_errors(draft):
                make_folder(self._root)
                remove(draft)

        def publish_draft() -> None:
            with write_errors(draft):
                (draft / STATE).write_text(to_json(state), encoding="utf-8")
                if position.batches:
                    (draft / ROUND).write_bytes(batches_to_bytes(position.batches))
                sync_logs(self._folder)
                publish(draft, path)
                remove_older_checkpoints(self._folder, self._keep)

        try:
            with self._clock.saving():
                on_first_rank(self._ranks, clear_draft)
                tensors = policy.state_dict() | _version_tensors(position.versions)
                self._write(tensors, draft)
                on_first_rank(self._ranks, publish_draft)
        except InputError:
            with suppress(InputError):
                on_first_rank(self._ranks, clear_draft)
            raise
        self.saved_step = position.step

    def restore(self, policy: Policy) -> Position:
        """Load the latest checkpoint, which any number of ranks may have saved."""
        if self.state is None:
            return Position()
        path = self._root / f"step-{self.saved_step}"
        with read_errors(path):
            try:
                reader = CheckpointReader(path)
                batches = batches_from_bytes((path / ROUND).read_bytes()) if (path / ROUND).exists() else []
            except (*ABSENT, EOFError, RuntimeError, pickle.UnpicklingError) as error:
                raise InputError(f"the checkpoint {path} is damaged: {error}") from None
        shapes = reader.tensors
        tensors = policy.state_to_fill({key: like for key, like in shapes.items() if not key.startswith(_VERSIONS)})
        steps = {int(key.split("/")[1]) for key in shapes if key.startswith(_VERSIONS)}
        versions = {step: copy_weights(policy) for step in sorted(steps)}
        self._read(tensors | _version_tensors(versions), reader)
        policy.load_state_dict(tensors)
        return Position(self.saved_step, batches, self.state["unlogged"], versions, has_trained=True)

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        def explain(reason: BaseException) -> str:
            return f"cannot save the checkpoint {path}: {reason}. Make room"

        with self._reporting_errors(explain):
            dcp.save(tensors, checkpoint_id=path, no_dist=self._ranks.size == 1)

    def _read(self, tensors: dict[str, Tensor], reader: CheckpointReader) -> None:
        def explain(reason: BaseException) -> str:
            is_disk_error = isinstance(reason, OSError) and not isinstance(reason, ABSENT)
            message = f"cannot load the checkpoint {reader.path}: {reason}"
            return message if is_disk_error else f"{message}. It is damaged"

        with self._reporting_errors(explain):
            dcp.load(tensors, storage_reader=reader, no_dist=self._ranks.size == 1)

    @contextmanager
    def _reporting_errors(self, explain: Callable[[BaseException], str]) -> Iterator[None]:
        """Wrap a save or a load by torch, which raises the error of any rank on all of them, as a single collective."""
        cause = None
        with failing_together(self._ranks), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            with collective() if self._ranks.size > 1 else nullcontext():
                try:
                    yield
                except CheckpointException as failure:
                    cause, _ = next(iter(failure.failures.values()))
            if cause is not None:
                raise InputError(explain(_disk_error_behind(cause) or cause))


def _version_tensors(versions: dict[int, Weights]) -> Weights:
    return {f"{_VERSIONS}{step}/{name}": x for step, weights in versions.items() for name, x in weights.items()}


def _disk_error_behind(error: BaseException | None) -> OSError | None:
    """Return the OSError behind an error, if any. torch's own errors for a failed write do not name the cause."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error
