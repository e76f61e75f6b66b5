"""The training loop, for every method."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isograd.config.options.methods import MethodConfig
from isograd.core.errors import InputError, Interrupted, notify, require
from isograd.core.ranks import Ranks
from isograd.engine.optimizers import scale_lr
from isograd.engine.policy import Policy
from isograd.engine.weights import copy_weights
from isograd.parallel.together import mark_on_every_rank
from isograd.rollout.source import Batch, Metrics, Round, TrainerState, Version
from isograd.runtime.signals import StopRequest
from isograd.train.callbacks import Callback, run_callbacks
from isograd.train.methods.base import Method
from isograd.train.process import seed_generators
from isograd.train.reporting.reporter import Reporter
from isograd.train.reporting.speed import speed_of
from isograd.train.saving.best import Best
from isograd.train.saving.checkpoints import Checkpoints
from isograd.train.saving.output import Output
from isograd.train.saving.position import Position
from isograd.train.schedule import Schedule
from isograd.train.setup.recipe import Recipe
from isograd.train.skipped import SkippedSteps

# A few steps may all have a gradient of 0 by chance, as on a hard task. A run of this many has a mistake in it.
_STEPS_THAT_MUST_LEARN = 20


@dataclass(frozen=True)
class Run:
    """The parts of a run. None of them knows of it."""

    config: MethodConfig
    recipe: Recipe
    ranks: Ranks
    method: Method
    policy: Policy
    schedule: Schedule
    output: Output
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    stop: StopRequest
    best: Best | None


def train_loop(run: Run, position: Position, initial_eval: Metrics, reporter: Reporter) -> None:
    """Take steps from `position` on, until the schedule ends or a callback or a signal stops the run."""
    config, method, policy, schedule = run.config, run.method, run.policy, run.schedule
    skipped = SkippedSteps(config.passes_per_round)
    if position.unlogged:
        _evaluate_and_log(run, position)

    for step in range(position.step + 1, schedule.steps + 1):
        started = time.perf_counter()
        seed_generators(config.seed, position.step, run.ranks.rank, policy.model.device)
        _start_rounds(run, position)
        batch, *later = position.batches or _collect_round(run, position.step)

        update_started = time.perf_counter()
        lr = scale_lr(policy.optimizer, schedule.lr_factor(step))
        policy.engine.forward_backward(
            batch.examples, method.loss, temperature=batch.temperature, teacher=method.teacher
        )
        with run.stop.interruptible(False):  # the weights and the position move together
            metrics = policy.step(config.max_grad_norm)
            ended = time.perf_counter()
            row = {"step": step, **metrics, **batch.metrics, "lr": lr, "step_time": ended - started}
            if step == 1:
                row |= {f"initial_eval_{name}": value for name, value in initial_eval.items()}
            position.step, position.batches, position.unlogged = step, later, row
            needed = set(map(schedule.version_of, schedule.rounds_under_way(step)))
            position.versions = {done: weights for done, weights in position.versions.items() if done in needed}
            if "skipped" not in row:
                _note_update(run, position, row["grad_norm"])

        speed = speed_of(row, ended - update_started, policy.engine)
        run.output.log("speed.jsonl", [speed])
        row = _evaluate_and_log(run, position)
        reporter.step(row | speed)
        skipped.note(row, is_sampled=bool(batch.episodes))

        requests = run_callbacks(run.callbacks, row, run.ranks)
        signal = max(run.ranks.gather(run.stop.number))
        if signal and step < schedule.steps:
            raise mark_on_every_rank(Interrupted(signal))
        if position.has_trained:
            with run.stop.interruptible(False):
                _save_if_due(run, position, is_requested=bool(requests))
        if "stop" in requests:
            break
    _require_some_learning(run, position, skipped)


def _note_update(run: Run, position: Position, grad_norm: float) -> None:
    """A step with a gradient of 0 is a step, but in a long run it is no reason to give up an earlier result."""
    may_replace = grad_norm > 0 or run.schedule.steps < _STEPS_THAT_MUST_LEARN
    if may_replace or not run.output.holds_earlier_run:
        position.has_trained = True
        run.output.replace_earlier_run()


def _require_some_learning(run: Run, position: Position, skipped: SkippedSteps) -> None:
    """Fail a run that has reached its end with the model that it began with."""
    if skipped.count == position.step:
        raise skipped.nothing_trained()
    is_short = position.step < _STEPS_THAT_MUST_LEARN
    require(
        position.has_trained and (is_short or any(row["grad_norm"] for row in run.output.metrics())),
        "no step has had a gradient, so nothing was learnt. With a reward, that is because all replies to each "
        "prompt got the same one",
    )


def _save_if_due(run: Run, position: Position, is_requested: bool) -> None:
    """Save a checkpoint that lasts if the user asked for one, or else a temporary one if the clock does."""
    checkpoints, is_last = run.checkpoints, position.step == run.schedule.steps
    # A run that keeps any checkpoint also gets one at its end, so that the latest is never older than the model.
    if is_requested or run.schedule.saves_after(position.step) or (is_last and checkpoints.has_lasting()):
        checkpoints.save(run.policy, position, run.recipe)
    elif not is_last and checkpoints.is_due():
        is_kept = run.config.keep_checkpoints > 1 and not run.config.save_every
        try:
            checkpoints.save(run.policy, position, run.recipe, temporary=not is_kept)
        except InputError as failure:  # a disk with no room for a checkpoint may still have room for the model
            notify(f"{failure}. The run goes on, and tries again later")


def _start_rounds(run: Run, position: Position) -> None:
    """With a lag, a round starts as soon as its weights are reached, and plays on a copy of them while steps go on."""
    schedule, rounds = run.schedule, []
    for start in schedule.rounds_under_way(position.step):
        step = schedule.version_of(start)
        if step not in position.versions:
            position.versions[step] = copy_weights(run.policy)
        if start < schedule.steps:
            version = Version(step, position.versions[step], is_past=step < position.step)
            rounds.append(Round(schedule.round_after(start), version))
    run.method.source.start(rounds, run.policy)


def _collect_round(run: Run, steps_done: int) -> list[Batch]:
    """The batch for each step that is left of this round, ready to train on."""
    # A run that ended within a round and is now made longer starts that round again, and skips the steps taken.
    start = run.schedule.round_start(steps_done)
    state = TrainerState(steps_done, run.schedule.steps)
    batches = run.method.source.collect(run.schedule.round_after(start), run.policy, state)
    for step, batch in enumerate(batches, start + 1):
        if step > steps_done:
            _log_samples(run, step, "train", batch)
    batches = [run.method.prepare(batch, run.policy) for batch in batches]
    batches += [batch.repeated() for batch in batches] * (run.config.passes_per_round - 1)
    return batches[steps_done - start :]


def _evaluate_and_log(run: Run, position: Position) -> dict[str, Any]:
    """Write the last step's row. If its evaluation fails, the row is written without, and a resumed run tries again."""
    assert position.unlogged is not None
    row = dict(position.unlogged)
    try:
        if run.schedule.evaluates_after(position.step):
            metrics = evaluate(run, position.step)
            row |= {f"eval_{name}": value for name, value in metrics.items()}
            if run.best and position.has_trained:
                run.best.offer(position.step, metrics)
    finally:
        run.output.log("metrics.jsonl", [row])
    position.unlogged = None
    return row


def evaluate(run: Run, steps_done: int) -> Metrics:
    """On the held-out data."""
    batch = run.method.source.held_out(run.policy, TrainerState(steps_done, run.schedule.steps))
    if steps_done:
        _log_samples(run, steps_done, "eval", batch)
    return run.method.evaluate(batch, run.policy)


def _log_samples(run: Run, step: int, split: str, batch: Batch) -> None:
    if batch.episodes:
        run.output.log("samples.jsonl", [{"step": step, "split": split, **e.as_row()} for e in batch.episodes])
