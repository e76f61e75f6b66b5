"""What a run saves when an error or a signal ends it early, on one rank or on several."""

from isograd.core.errors import InputError, notify
from isograd.parallel.together import is_on_every_rank
from isograd.train.inputs import Inputs
from isograd.train.loop import Run
from isograd.train.reporting.progress import Display
from isograd.train.saving.position import Position


def keep_the_work(
    run: Run, position: Position, first_step: int, inputs: Inputs, error: BaseException, display: Display
) -> None:
    """The run is ending early. Save a checkpoint and, unless a signal says that time is short, the model."""
    if not _all_ranks_can_save(run, position, error):
        if run.ranks.rank > 0 or run.policy.model.sharded or not run.policy.is_intact:
            return
        run.checkpoints.go_on_alone()
        run.output.go_on_alone()
    if position.step == first_step or not position.has_trained:
        if run.output.holds_earlier_run and run.config.overwrite:
            display.say(f"The earlier run in {run.output.path} is untouched. To try again, repeat --overwrite.")
        return
    failed = not isinstance(error, KeyboardInterrupt)
    run.output.replace_earlier_run()  # in case it was this that failed
    try:
        run.checkpoints.save(run.policy, position, run.recipe)
        display.say(f"Stopped and saved after step {position.step}. Continue with --resume.")
    except InputError as failure:
        notify(f"no checkpoint of step {position.step} was saved: {failure}")
        failed = True
    if failed:
        try:
            run.output.export(run.policy, inputs)
        except InputError as failure:
            notify(f"the model of step {position.step} was not written: {failure}")


def _all_ranks_can_save(run: Run, position: Position, error: BaseException) -> bool:
    """They can if all are handling this error, have come equally far, and no update has broken off halfway."""
    if run.ranks.size > 1 and not is_on_every_rank(error):
        return False
    own = (run.policy.is_intact, position.step, sorted(position.versions))
    return all(other == own for other in run.ranks.gather(own)) and run.policy.is_intact


def how_to_go_on(run: Run) -> str:
    """What the survivors of a lost rank tell the user."""
    step = run.checkpoints.saved_step
    kept = f"{run.output.path} keeps the checkpoint of step {step}" if step else "The run had saved no checkpoint yet"
    return f"That rank's own output says why. {kept}: start the job again with --resume"
