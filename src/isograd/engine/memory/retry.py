"""Running a batch again, cut smaller, when it runs out of memory.

An attempt counts on all ranks or on none. One that fails leaves nothing behind: no gradient, no total, no random draw.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

import torch

from isograd.core.errors import InputError, notify
from isograd.core.ledger import Ledger
from isograd.core.lockstep import Lockstep, OtherRankFailedError
from isograd.core.out_of_memory import is_out_of_memory
from isograd.core.ranks import Ranks
from isograd.cpu.memory import trim_heap
from isograd.engine.memory.budget import SMALLER_STATE, Budget, MicroBatchSize
from isograd.models.language_model import LanguageModel
from isograd.parallel.launch import mark_on_every_rank
from isograd.parallel.recovery import reset_after_failure

T = TypeVar("T")


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """For what no smaller micro-batch can help: loading, the optimiser's step."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"out of memory outside a micro-batch. To need less, {SMALLER_STATE}. "
            "A training command shows what it needs with --dry-run"
        ) from error


class _OutOfMemoryError(Exception):
    """Stands in for a failed allocation, whose own traceback holds on to all tensors of the pass."""


class _Failure(NamedTuple):
    """What a rank tells the others. With no `error`, it ran out of memory, in `micro_batch` if it had begun one."""

    micro_batch: MicroBatchSize | None = None
    error: Exception | None = None


class Redo:
    """Runs an engine's calls. The engine sets `micro_batch` whenever it begins one."""

    def __init__(self, model: LanguageModel, ranks: Ranks, budget: Budget) -> None:
        self._model, self._ranks, self._budget = model, ranks, budget
        self.micro_batch: MicroBatchSize | None = None

    def until_it_fits(
        self, work: Callable[[], T], ledger: Ledger | None = None, teacher: LanguageModel | None = None
    ) -> T:
        """`work` cuts a batch by the budget and adds it to `ledger`. It trains if gradients are enabled."""
        while True:
            outcome = self._attempt(work, ledger, teacher)
            if not isinstance(outcome, _Failure):
                return outcome
            try:
                change = self._budget.tighten(outcome.micro_batch, train=torch.is_grad_enabled())
            except InputError as error:
                raise mark_on_every_rank(error) from None
            notify(f"{change}. The batch is redone, with the same result")

    def _attempt(self, work: Callable[[], T], ledger: Ledger | None, teacher: LanguageModel | None) -> T | _Failure:
        """The result or, on every rank alike, the lack of memory to deal with. Other errors are raised on all."""
        lockstep, own = Lockstep(self._ranks.group, self._ranks.size), None
        self.micro_batch = None

        def undoable_work() -> T:
            try:
                if ledger is not None:
                    undo.enter_context(ledger.all_or_nothing())
                undo.enter_context(self._models_restored_on_failure(teacher))
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            raise _OutOfMemoryError

        try:
            with ExitStack() as undo, lockstep.running():
                return undoable_work()
        except OtherRankFailedError:
            pass
        except _OutOfMemoryError:
            if lockstep.is_broken:
                raise InputError(
                    f"rank {self._ranks.rank} ran out of memory within a collective, where a step cannot be redone. "
                    "Lower --micro-batch-tokens, or add --activation-checkpointing"
                ) from None
            own = _Failure(self.micro_batch)
        except Exception as error:
            if not lockstep.is_broken:
                self._ranks.gather(_Failure(error=_for_other_ranks(error, self._ranks.rank)))
                if isinstance(error, InputError):
                    mark_on_every_rank(error)
            raise

        release_memory(self._model.device)
        return _worst([failure for failure in self._ranks.gather(own) if failure is not None])

    @contextmanager
    def _models_restored_on_failure(self, teacher: LanguageModel | None) -> Iterator[None]:
        """With the random generators put back, dropout draws as in a run that had the smaller budget all along."""
        model, is_gpu = self._model, self._model.device.type == "cuda"
        row_counts, cpu_state = model.row_counts.copy(), torch.get_rng_state()
        gpu_state = torch.cuda.get_rng_state(model.device) if is_gpu else None
        try:
            yield
        except Exception:
            model.row_counts[:] = row_counts
            torch.set_rng_state(cpu_state)
            if gpu_state is not None:
                torch.cuda.set_rng_state(gpu_state, model.device)
            reset_after_failure(model)
            if teacher is not None:
                reset_after_failure(teacher)
            raise


def _for_other_ranks(error: Exception, rank: int) -> Exception:
    """One that is sure to pickle."""
    return InputError(str(error)) if isinstance(error, InputError) else RuntimeError(f"rank {rank} failed: {error!r}")


def _worst(failures: list[_Failure]) -> _Failure:
    """Of all ranks' failures, the one with the fewest sequences left to drop. One that no redo can help is raised."""
    for failure in failures:
        if failure.error is not None:
            raise mark_on_every_rank(failure.error) if isinstance(failure.error, InputError) else failure.error
    return min(failures, key=lambda failure: failure.micro_batch.units if failure.micro_batch else 0)


def release_memory(device: torch.device) -> None:
    """After a failed allocation."""
    gc.collect()  # a graph that broke off may hold cycles
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        trim_heap()
