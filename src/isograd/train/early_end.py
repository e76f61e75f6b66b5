"""Save a run's work when an error or a signal ends it early, on one rank or on several."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from isograd.core.errors import InputError, Interrupted, notify
from isograd.engine.memory.retry import CannotRetryError
from isograd.parallel.together import LostRankError, is_on_every_rank
from isograd.train.loop import Run
from isograd.train.reporting.progress import Display
from isograd.train.saving.memory_limit import save_limit
from isograd.train.saving.position import Position


@contextmanager
def saving_on_early_end(run: Run, position: Position, display: Display) -> Iterator[None]:
    """Save what has been trained if an error or a signal ends this block, and then raise it again."""
    first_step = position.step
    try:
        yield
    except BaseException as error:
        # A scheduler signals all of a job's processes, so an error after a signal is taken for its consequence.
        follows_signal = isinstance(error, InputError) and bool(run.stop.number)
        is_signal = follows_signal or isinstance(error, KeyboardInterrupt)
        if not is_signal and run.writer.folder is not None:
            run.writer.folder.note_failure(position.step)
        if isinstance(error, CannotRetryError):
            save_limit(run.writer.path, error.limit, str(run.policy.model.layout))
            notify("start the job again with --resume, unless torchrun does. It then keeps to the smaller budget")
        if _prepare_ranks_to_save(run, position, error):
            if position.step > first_step and position.has_trained:
                _save(run, position, display, is_signal)
            elif run.writer.holds_earlier_run and run.config.overwrite:
                display.say(f"The earlier run in {run.writer.path} is untouched. To try again, repeat --overwrite.")
        if isinstance(error, LostRankError):
            raise LostRankError(f"{error}. {_advice_after_lost_rank(run)}") from error.__cause__
        if follows_signal:
            notify(str(error))
            raise Interrupted(run.stop.number) from error
        raise


def _prepare_ranks_to_save(run: Run, position: Position, error: BaseException) -> bool:
    """Return whether this rank can save: together with all the others, or alone if it is the first and is unsharded.

    They can save together if all are handling this error, are at the same step, and have no half-finished update.
    """
    if run.ranks.size == 1 or is_on_every_rank(error):
        own = (run.policy.is_intact, position.step, sorted(position.versions))
        if all(other == own for other in run.ranks.gather(own)) and run.policy.is_intact:
            return True
    if run.ranks.rank > 0 or run.policy.model.sharded or not run.policy.is_intact:
        return False
    run.checkpoints.continue_alone()
    run.writer.continue_alone()
    return True


def _save(run: Run, position: Position, display: Display, is_signal: bool) -> None:
    """Save a checkpoint and export the model. After a signal time is short, so a checkpoint alone is enough."""
    run.writer.replace_earlier_run()  # this may be the very thing that failed
    with suppress(InputError):  # the checkpoint below takes the place of an earlier one that has failed
        run.checkpoints.finish_writing()
    try:
        run.checkpoints.save(run.policy, position, run.recipe)
        display.say(f"Stopped and saved after step {position.step}. Continue with --resume.")
        if is_signal:
            return
    except InputError as failure:
        notify(f"no checkpoint of step {position.step} was saved: {failure}")
    try:
        run.exporter.export_model(run.policy)
    except InputError as failure:
        notify(f"the model of step {position.step} was not written: {failure}")


def _advice_after_lost_rank(run: Run) -> str:
    run.checkpoints.close()
    step = run.checkpoints.saved_step
    kept = f"{run.writer.path} keeps the checkpoint of step {step}" if step else "The run had saved no checkpoint yet"
    return f"That rank's own output says why. {kept}: start the job again with --resume"
