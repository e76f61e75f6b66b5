"""Run the training loop, which is the same for every method."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isograd.config.options.method import MethodConfig
from isograd.core.errors import Interrupted, require
from isograd.core.ranks import Ranks
from isograd.engine.optimizers import scale_lr
from isograd.engine.policy import Policy
from isograd.engine.weights import copy_weights
from isograd.parallel.together import mark_on_every_rank
from isograd.rollout.episode import logged_name
from isograd.rollout.source import Batch, Metrics, PolicyVersion, RecordSource, Round, TrainerState
from isograd.runs.layout import LOSSES, METRICS, SAMPLES, SPEED, TOKENS
from isograd.runs.reader import run_metrics
from isograd.runtime.signals import StopRequest
from isograd.train.callbacks import Callback, run_callbacks
from isograd.train.methods.base import Method
from isograd.train.process import seed_generators
from isograd.train.reporting.reporter import Reporter
from isograd.train.reporting.speed import speed_metrics
from isograd.train.reporting.step_logs import episode_rows, record_rows, take_own_losses, token_rows, with_own_losses
from isograd.train.saving.best import Best
from isograd.train.saving.checkpoints import Checkpoints
from isograd.train.saving.position import Position
from isograd.train.saving.results import Exporter
from isograd.train.saving.run_writer import RunWriter
from isograd.train.schedule import Schedule
from isograd.train.setup.recipe import Recipe
from isograd.train.skipped import SkippedSteps

# A few steps may all have a gradient of 0 by chance, as on a hard task. If this many do, something is wrong.
_STEPS_THAT_MUST_LEARN = 20


@dataclass(frozen=True)
class Run:
    """Holds the parts of a run, which `run.train` builds and the loop drives. No part refers back to it."""

    config: MethodConfig
    recipe: Recipe
    ranks: Ranks
    method: Method
    policy: Policy
    tokenizer: Any
    schedule: Schedule
    writer: RunWriter
    checkpoints: Checkpoints
    exporter: Exporter
    best: Best | None
    callbacks: Sequence[Callback]
    stop: StopRequest


def train_loop(run: Run, position: Position, initial_eval: Metrics, reporter: Reporter) -> None:
    """Take steps from `position` on, until the schedule ends or a callback or a signal stops the run."""
    skipped = SkippedSteps(run.config.passes_per_round)
    if position.unlogged:  # the checkpoint was saved between a step and its evaluation
        _evaluate_and_log(run, position)

    for step in range(position.step + 1, run.schedule.steps + 1):
        # 1. Get the batch. A round collects the batches of several steps at once: see `Schedule`.
        started = time.perf_counter()
        seed_generators(run.config.seed, position.step, run.ranks.rank, run.policy.model.device)
        _start_lagged_rounds(run, position)
        batches = position.batches or _collect_round(run, position.step)

        # 2. Update the weights on it.
        speed = _take_step(run, position, batches, started, initial_eval)

        # 3. Evaluate if that is due, then log and report the step.
        run.writer.log(SPEED, [speed])
        row = _evaluate_and_log(run, position)
        reporter.step(row | speed)
        skipped.note(row, is_sampled=bool(batches[0].episodes))

        # 4. Save a checkpoint if that is due, and stop if a callback or a signal asks for it.
        requests = run_callbacks(run.callbacks, row, run.ranks)
        signal = max(run.ranks.gather(run.stop.number))
        if signal and step < run.schedule.steps:
            raise mark_on_every_rank(Interrupted(signal))
        if position.has_trained:
            with run.stop.interruptible(False):
                _save_if_due(run, position, is_requested=bool(requests))
        if "stop" in requests:
            break
    _require_some_learning(run, position, skipped)


def _start_lagged_rounds(run: Run, position: Position) -> None:
    """With --lag, start sampling each round whose weights have been reached, on a copy of them, while steps go on."""
    schedule, rounds = run.schedule, []
    for start in schedule.rounds_under_way(position.step):
        step = schedule.version_of(start)
        if step not in position.versions:
            position.versions[step] = copy_weights(run.policy)
        if start < schedule.steps:
            version = PolicyVersion(step, position.versions[step], is_past=step < position.step)
            rounds.append(Round(schedule.round_after(start), version))
    run.method.source.start(rounds, run.policy)


def _collect_round(run: Run, steps_done: int) -> list[Batch]:
    """Return a batch for each remaining step of the current round, ready to train on."""
    # A run that ended within a round and is then made longer collects that round again, and skips the steps taken.
    start = run.schedule.round_start(steps_done)
    state = TrainerState(steps_done, run.schedule.steps)
    batches = run.method.source.collect(run.schedule.round_after(start), run.policy, state)
    first_pass: list[Batch] = []
    try:
        for batch in batches:
            first_pass.append(run.method.prepare(batch, run.policy))
    finally:  # even without their advantages, the episodes may show what went wrong
        for step, batch in enumerate([*first_pass, *batches[len(first_pass) :]], start + 1):
            if step > steps_done:
                _log_samples(run, step, "train", batch)
    later_passes = [batch.repeated() for batch in first_pass] * (run.config.passes_per_round - 1)
    return (first_pass + later_passes)[steps_done - start :]


def _take_step(
    run: Run, position: Position, batches: list[Batch], step_started: float, initial_eval: Metrics
) -> Metrics:
    """Take one optimiser step on the first of these batches, advance `position`, and return the step's speed."""
    policy, method, batch, step = run.policy, run.method, batches[0], position.step + 1
    is_of_records = isinstance(method.source, RecordSource)
    examples = with_own_losses(batch) if is_of_records else batch.examples
    settings: dict[str, Any] = {"temperature": batch.temperature, "teacher": method.teacher}
    figures = policy.engine.token_figures(batch.examples, method.loss, **settings) if run.config.log_tokens else None
    update_started = time.perf_counter()
    lr = scale_lr(policy.optimizer, run.schedule.lr_factor(step))
    policy.engine.forward_backward(examples, method.loss, **settings)

    with run.stop.interruptible(False):  # the weights and the position must change together
        metrics = policy.step(run.config.max_grad_norm)
        ended = time.perf_counter()
        own_losses = take_own_losses(metrics, len(examples))
        row = {"step": step, **metrics, **batch.metrics, "lr": lr, "step_time": ended - step_started}
        if step == 1:
            row |= {f"initial_eval_{name}": value for name, value in initial_eval.items()}
        position.step, position.batches, position.unlogged = step, batches[1:], row
        needed = {run.schedule.version_of(start) for start in run.schedule.rounds_under_way(step)}
        position.versions = {version: weights for version, weights in position.versions.items() if version in needed}
        if "skipped" not in row:
            _note_update(run, position, row["grad_norm"])
    if is_of_records and run.writer.folder:
        run.writer.log(LOSSES, record_rows(step, batch, own_losses, method.source.data, run.tokenizer))
    if figures and run.writer.folder:
        run.writer.log(TOKENS, token_rows(step, batch, figures))
    return speed_metrics(row, ended - update_started, policy.engine)


def _note_update(run: Run, position: Position, grad_norm: float) -> None:
    """Mark the run as trained, and let it replace an earlier run. A long run needs a non-zero gradient for that."""
    may_replace = grad_norm > 0 or run.schedule.steps < _STEPS_THAT_MUST_LEARN
    if may_replace or not run.writer.holds_earlier_run:
        position.has_trained = True
        run.writer.replace_earlier_run()


def _evaluate_and_log(run: Run, position: Position) -> Metrics:
    """Log the last step's metrics, with those of its evaluation if one is due, and return the row.

    If the evaluation fails, the row is logged without it, and a resumed run tries again.
    """
    assert position.unlogged is not None
    row = dict(position.unlogged)
    try:
        if run.schedule.evaluates_after(position.step):
            metrics = evaluate(run, position.step)
            row |= {f"eval_{name}": value for name, value in metrics.items()}
            if run.best and position.has_trained:
                run.best.export_if_best(position.step, metrics)
    finally:
        run.writer.log(METRICS, [row])
    position.unlogged = None
    return row


def evaluate(run: Run, steps_done: int) -> Metrics:
    """Return the policy's metrics on the held-out data."""
    batch = run.method.source.held_out(run.policy, TrainerState(steps_done, run.schedule.steps))
    if steps_done:
        _log_samples(run, steps_done, "eval", batch)
    return run.method.evaluate(batch, run.policy)


def _log_samples(run: Run, step: int, split: str, batch: Batch) -> None:
    if batch.episodes and run.writer.folder:
        for image in dict.fromkeys(image for episode in batch.episodes for image in episode.images):
            run.writer.folder.store_image(logged_name(image), image.for_browsers)
        run.writer.log(SAMPLES, episode_rows(step, split, batch))


def _save_if_due(run: Run, position: Position, is_requested: bool) -> None:
    """Save a lasting checkpoint if the user asked for one, or else a temporary one if the save timer has run out."""
    checkpoints, is_last = run.checkpoints, position.step == run.schedule.steps
    checkpoints.finish_writing(only_if_done=True)
    # A run that keeps any checkpoint also gets one at its end, so that the latest is never older than the model.
    if is_requested or run.schedule.saves_after(position.step) or (is_last and checkpoints.has_lasting()):
        checkpoints.save(run.policy, position, run.recipe, may_lag=not is_last)
    elif not is_last and checkpoints.is_due():
        is_kept = run.config.keep_checkpoints > 1 and not run.config.save_every
        checkpoints.save(run.policy, position, run.recipe, temporary=not is_kept, may_lag=True, may_fail=True)


def _require_some_learning(run: Run, position: Position, skipped: SkippedSteps) -> None:
    """Raise an error if the run has reached its end with the model that it began with."""
    if skipped.count == position.step:
        raise skipped.nothing_trained_error()
    is_short = position.step < _STEPS_THAT_MUST_LEARN
    require(
        position.has_trained and (is_short or any(row["grad_norm"] for row in run.writer.read(run_metrics))),
        "no step has had a gradient, so nothing was learnt. In RL, that means that all the replies to each prompt got "
        "the same reward. Check the rewards in samples.jsonl",
    )
