"""Save and restore checkpoints. Each is a torch distributed checkpoint in checkpoints/step-N/, with a state.json."""

import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from isograd.core.errors import InputError, notify
from isograd.core.lockstep import collective, new_cpu_group
from isograd.core.ranks import Ranks
from isograd.engine.memory.free import own_free_bytes
from isograd.engine.policy import Policy, Weights
from isograd.engine.weights import copy_weights
from isograd.parallel.together import RankError, failing_together, on_first_rank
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
from isograd.runtime.threads import ThreadPerCall
from isograd.train.saving.position import Position, batches_from_bytes, batches_to_bytes
from isograd.weight_formats.distributed_checkpoint import CheckpointReader

_VERSIONS = "versions/"  # with --lag, the tensors versions/STEP/NAME are the weights after earlier steps
_SHARE_FOR_A_COPY = 0.25  # of the host's free memory


class _Writing(NamedTuple):
    """Describes a checkpoint that is being written in the background."""

    future: Future[None]
    step: int
    may_fail: bool


class Checkpoints:
    """Saves and restores the checkpoints of one run. Every rank must call each method.

    state: the state.json of the checkpoint that `restore` will load, or None if the run starts afresh.
    saved_step: the step of the latest checkpoint, or 0.
    """

    def __init__(self, folder: Path, ranks: Ranks, resume: bool, keep: int = 1) -> None:
        self._folder, self._root = folder, folder / CHECKPOINTS
        self._ranks, self._keep = ranks, keep
        self._clock = SaveClock()
        self._writing: _Writing | None = None
        self._background_group: Any = None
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
        self.close()
        self._ranks = Ranks()

    def close(self) -> None:
        """Wait until this rank's part of any write in the background has ended, in whatever way."""
        if self._writing:
            wait([self._writing.future])
            if os.path.exists(self._root / f"step-{self._writing.step}"):
                self.saved_step = self._writing.step
            self._writing = None

    def is_due(self) -> bool:
        """Return whether the save timer asks for a checkpoint."""
        return self._ranks.from_first(self._clock.is_due())

    def has_lasting(self) -> bool:
        """Return whether the run has a checkpoint that is not temporary."""
        self.finish_writing()
        with read_errors(self._root):
            return on_first_rank(self._ranks, lambda: bool(lasting_checkpoints(self._folder)))

    def remove_temporary(self) -> None:
        """Remove the checkpoints that only the save timer asked for. Call it once the model has been exported."""
        with write_errors(self._root):
            on_first_rank(self._ranks, lambda: remove_checkpoints(self._folder, but=lasting_checkpoints(self._folder)))

    def save(
        self,
        policy: Policy,
        position: Position,
        recipe: dict[str, Any],
        temporary: bool = False,
        may_lag: bool = False,
        may_fail: bool = False,
    ) -> None:
        """Save a checkpoint. The oldest one that is kept is removed only once the new one is complete.

        A temporary checkpoint replaces only a temporary one, and any later checkpoint replaces it.

        may_lag: several ranks may write it in the background, from a copy, if their hosts have room for that.
        may_fail: a failure of this save is only reported. That of an earlier one in the background is raised as usual.
        """
        with self._clock.waiting():
            self.finish_writing()
        with _only_reporting_failure() if may_fail else nullcontext():
            self._save(policy, position, {"temporary": temporary, **recipe}, may_lag, may_fail)

    def _save(self, policy: Policy, position: Position, facts: dict[str, Any], may_lag: bool, may_fail: bool) -> None:
        draft, path, step = self._root / DRAFT, self._root / f"step-{position.step}", position.step
        if on_first_rank(self._ranks, path.exists):
            return
        state = {"format_version": FORMAT_VERSION, "step": step, "unlogged": position.unlogged}
        files = {STATE: to_json(state | facts).encode()}
        if position.batches and self._ranks.rank == 0:
            files[ROUND] = batches_to_bytes(position.batches)

        def publish_draft() -> None:
            with write_errors(draft):
                for name, content in files.items():
                    (draft / name).write_bytes(content)
                sync_logs(self._folder)
                publish(draft, path)
                remove_older_checkpoints(self._folder, self._keep)

        with self._clock.saving(), self._cleared_on_error():
            on_first_rank(self._ranks, self._clear_draft)
            tensors = policy.state_dict() | _version_tensors(position.versions)
            if may_lag and self._has_room_to_copy(tensors):
                self._writing = _Writing(self._write_in_background(tensors, publish_draft), step, may_fail)
                return
            with self._reporting_errors(partial(_why_not_saved, draft)):
                dcp.save(tensors, checkpoint_id=draft, no_dist=self._ranks.size == 1)
            on_first_rank(self._ranks, publish_draft)
        self.saved_step = step

    def finish_writing(self, only_if_done: bool = False) -> None:
        """Wait for any write in the background, and raise or report its error."""
        writing = self._writing
        if writing is None or (only_if_done and not all(self._ranks.gather(writing.future.done()))):
            return
        self._writing = None
        with _only_reporting_failure() if writing.may_fail else nullcontext():
            with self._cleared_on_error(), failing_together(self._ranks):
                writing.future.result()
            self.saved_step = writing.step

    def _has_room_to_copy(self, tensors: Weights) -> bool:
        if self._ranks.size == 1:
            return False
        needed = sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in tensors.values())
        has_room = needed < _SHARE_FOR_A_COPY * own_free_bytes(torch.device("cpu"))
        return all(self._ranks.gather(has_room))

    def _write_in_background(self, tensors: Weights, publish_draft: Callable[[], None]) -> Future[None]:
        """Copy the tensors to the host, and write them on a thread that has a group of ranks to itself."""
        if self._background_group is None:
            with collective():
                self._background_group = new_cpu_group(dist.group.WORLD)
        copies = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        draft, group, is_first_rank = self._root / DRAFT, self._background_group, self._ranks.rank == 0

        def write() -> None:
            try:
                dcp.save(
                    copies, storage_writer=dcp.FileSystemWriter(draft, per_thread_copy_ahead=0), process_group=group
                )
            except CheckpointException as failure:
                raise InputError(_why_not_saved(draft, _cause_of(failure))) from None
            finally:
                copies.clear()
            if is_first_rank:
                publish_draft()

        return ThreadPerCall().submit(write)

    def _clear_draft(self) -> None:
        with write_errors(self._root / DRAFT):
            make_folder(self._root)
            remove(self._root / DRAFT)

    @contextmanager
    def _cleared_on_error(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            with suppress(InputError):
                on_first_rank(self._ranks, self._clear_draft)
            raise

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
                    cause = _cause_of(failure)
            if cause is not None:
                raise InputError(explain(cause))


@contextmanager
def _only_reporting_failure() -> Iterator[None]:
    """Let the run go on if a save fails, since a disk with no room for a checkpoint may still hold the model."""
    try:
        yield
    except RankError:
        raise
    except InputError as failure:
        notify(f"{failure}. The run goes on, and tries again later")


def _version_tensors(versions: dict[int, Weights]) -> Weights:
    return {f"{_VERSIONS}{step}/{name}": x for step, weights in versions.items() for name, x in weights.items()}


def _why_not_saved(path: Path, reason: BaseException) -> str:
    return f"cannot save the checkpoint {path}: {reason}. Make room"


def _cause_of(failure: CheckpointException) -> BaseException:
    """Return one rank's error or the OSError behind it. torch's own errors for a failed write do not name the cause."""
    first, _ = next(iter(failure.failures.values()))
    error: BaseException | None = first
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error or first
