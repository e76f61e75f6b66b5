"""Retry a batch in smaller micro-batches when it runs out of memory.

An attempt counts on all ranks or on none. One that fails leaves nothing behind: no gradient, no total, no random draw.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch

from isograd.core.errors import InputError, notify
from isograd.core.ledger import Ledger
from isograd.core.lockstep import Lockstep, OtherRankFailedError
from isograd.core.out_of_memory import is_out_of_memory
from isograd.core.ranks import Ranks
from isograd.cpu.memory import trim_heap
from isograd.engine.memory.budget import SMALLER_STATE, Budget, MicroBatchSize
from isograd.models.language_model import LanguageModel
from isograd.parallel.placement import kept_gathered
from isograd.parallel.recovery import reset_after_failure
from isograd.parallel.together import mark_on_every_rank, raise_if_any_failed

T = TypeVar("T")


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Give advice if memory runs out where no smaller micro-batch can help, as in loading or the optimiser's step."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"out of memory outside a micro-batch. To need less, {SMALLER_STATE}. "
            "A training command shows what it needs with --dry-run"
        ) from error


class CannotRetryError(InputError):
    """Reports that memory ran out where the other ranks cannot be told. It holds what would have been tried next."""

    def __init__(self, rank: int, change: str, budget: Budget) -> None:
        super().__init__(f"rank {rank} cannot retry a step while others wait in a collective, and ran {change}")
        self.limit = budget.limit


class _OutOfMemoryError(Exception):
    """Stands in for a failed allocation, whose own traceback holds on to all tensors of the pass."""


def retry_on_out_of_memory(
    work: Callable[[], T], budget: Budget, ranks: Ranks, models: Sequence[LanguageModel], ledger: Ledger | None = None
) -> T:
    """Return the result of `work`, and tighten the budget for another attempt whenever any rank runs out of memory.

    `work` cuts a batch by the budget, runs it through the `models`, and adds it to `ledger`. It trains if gradients
    are enabled. Any other error on one rank is raised on all.
    """
    while True:
        lockstep = Lockstep(ranks.group, ranks.size)
        budget.running = None
        ran_out_here = False
        try:
            with ExitStack() as undo, lockstep.running():
                return _run_undoably(work, undo, models, ledger)
        except OtherRankFailedError:
            pass
        except _OutOfMemoryError:
            if lockstep.is_broken:
                models[0].keeps_gathered = False  # a restart is too dear for trying that alone
                change = budget.tighten(budget.running, train=torch.is_grad_enabled())
                raise CannotRetryError(ranks.rank, change, budget) from None
            ran_out_here = True
        except Exception as error:
            if not lockstep.is_broken:
                raise_if_any_failed(ranks, error)
            raise

        release_memory(models[0].device)
        raise_if_any_failed(ranks, None)
        _tighten_on_all_ranks(budget, ranks, ran_out_here)


def _run_undoably(work: Callable[[], T], undo: ExitStack, models: Sequence[LanguageModel], ledger: Ledger | None) -> T:
    """Run `work`. If `undo` is later left with an error, the ledger and the models are as they were before."""
    try:
        if ledger is not None:
            undo.enter_context(ledger.all_or_nothing())
        undo.enter_context(_restored_on_failure(models))
        with kept_gathered(models[0]) if models[0].keeps_gathered else nullcontext():
            return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    raise _OutOfMemoryError


@contextmanager
def _restored_on_failure(models: Sequence[LanguageModel]) -> Iterator[None]:
    """Put back the random generators too, so that dropout draws as in a run that had the smaller budget all along."""
    trained = models[0]
    row_counts = trained.row_counts.copy()
    cpu_state = torch.get_rng_state()
    gpu_state = torch.cuda.get_rng_state(trained.device) if trained.device.type == "cuda" else None
    try:
        yield
    except Exception:
        trained.row_counts[:] = row_counts
        torch.set_rng_state(cpu_state)
        if gpu_state is not None:
            torch.cuda.set_rng_state(gpu_state, trained.device)
        for model in models:
            reset_after_failure(model)
        raise


def _tighten_on_all_ranks(budget: Budget, ranks: Ranks, ran_out_here: bool) -> None:
    """Change every rank's budget alike, to suit the failed micro-batch that has the fewest sequences left to drop."""

    def sequences_in(size: MicroBatchSize | None) -> int:
        return size.units if size else 0

    failed = [size for ran_out, size in ranks.gather((ran_out_here, budget.running)) if ran_out]
    try:
        change = budget.tighten(min(failed, key=sequences_in), train=torch.is_grad_enabled())
    except InputError as error:
        raise mark_on_every_rank(error) from None
    notify(f"{change}. The batch is run again, with the same result")


def release_memory(device: torch.device) -> None:
    """Give back whatever memory a failed allocation has left behind."""
    gc.collect()  # a graph that broke off may hold cycles
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        trim_heap()
