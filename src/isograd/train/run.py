"""Carry out a run from start to finish. Read `train` first, and then `loop.train_loop`, which takes the steps."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from isograd.config.mistakes import missing_files, refuse
from isograd.config.options.method import MethodConfig
from isograd.config.options.offline import NO_DATA
from isograd.config.yaml_file import to_yaml
from isograd.core.errors import Interrupted, notify, require
from isograd.core.ranks import Ranks
from isograd.core.terminal import printable
from isograd.cpu.memory import keeping_freed_memory
from isograd.cpu.switch import is_tuned
from isograd.engine.memory.retry import explaining_out_of_memory
from isograd.engine.policy import Policy
from isograd.parallel.agreement import require_shared_folder
from isograd.parallel.launch import (
    in_context_groups,
    join_ranks,
    leaving_alone_on_error,
    may_be_restarted,
    own_device,
    require_one_job,
)
from isograd.parallel.together import failing_together, on_first_rank
from isograd.rollout.source import Metrics
from isograd.runs.folder import RunFolder
from isograd.runs.reader import best_record, run_metrics
from isograd.train.callbacks import Callback
from isograd.train.early_end import saving_on_early_end
from isograd.train.inputs import Inputs
from isograd.train.loop import Run, evaluate, train_loop
from isograd.train.methods.base import Method
from isograd.train.methods.registry import METHODS
from isograd.train.process import process_settings, seed_generators
from isograd.train.reporting.progress import Display
from isograd.train.reporting.reporter import Reporter
from isograd.train.reporting.trackers import check_installed
from isograd.train.saving.best import Best
from isograd.train.saving.checkpoints import Checkpoints
from isograd.train.saving.memory_limit import within_limit
from isograd.train.saving.position import Position
from isograd.train.saving.results import Exporter, Result
from isograd.train.saving.run_writer import RunWriter
from isograd.train.schedule import Schedule
from isograd.train.setup.agreement import agreed_recipe, check_same_options
from isograd.train.setup.compiling import choose_compiled
from isograd.train.setup.lora_tokens import check_lora_tokens, choose_lora_tokens
from isograd.train.setup.memory_plan import plan_for_cluster, plan_run
from isograd.train.setup.recipe import History, Recipe, check_same_recipe
from isograd.train.setup.settings import defaults_in_effect, options_to_store
from isograd.train.setup.tokenising import tokenise
from isograd.weight_formats.rounding import dtype_name

_TOKENS_WITHOUT_DATA = 4096


def main(config: MethodConfig) -> None:
    """Run a training command."""
    train(METHODS[config.method], config)


def train(
    method_type: type[Method],
    config: MethodConfig,
    objects: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run a training job, for a command or a Python call. `objects` are the call's Python objects, by placeholder."""
    with ExitStack() as cleanup:
        # 1. Set up this process and join the other ranks.
        ranks = _set_up_process(config, cleanup)
        if config.dry_run:
            return _dry_run(method_type, config, objects or {}, ranks)

        # 2. Open the run folder and read the data. No weights load yet, so that bad input is reported quickly.
        writer = cleanup.enter_context(closing(RunWriter(config, ranks)))
        require_shared_folder(ranks, writer.path, "--output")
        check_installed(config)
        inputs = Inputs(config, objects or {}, ranks, writer.path)
        method = method_type(config, inputs)
        cleanup.callback(method.source.close)
        writer.call(RunFolder.check_replaceable, inputs.paths(method.source.data_sets), config.overwrite)
        schedule = _schedule_and_tokenise(config, inputs, method)
        recipe = agreed_recipe(config, inputs, method, schedule.steps)
        checkpoints = Checkpoints(writer.path, ranks, config.resume, config.keep_checkpoints)
        cleanup.callback(checkpoints.close)
        exporter = Exporter(config, inputs.model, inputs.encoder, writer)

        # 3. With --resume, check that this is the same run. If it is already finished, there is nothing to train.
        if config.resume:
            is_finished = _check_resume(config, inputs, method, recipe, writer, checkpoints, schedule.steps)
            if is_finished:
                exporter.export_merged_if_missing()
                notify(f"the run in {writer.path} is finished")
                return exporter.result(policy=None)

        # 4. Plan the memory, load the models, and restore the checkpoint if there is one.
        plan = plan_run(config, inputs, method)
        inputs.loader.layout = plan.layout
        method.source.check()
        if is_tuned(own_device(config)) and not plan.saves_memory:
            cleanup.enter_context(keeping_freed_memory(plan.peak_bytes))
        policy = _load_policy(config, inputs, method, schedule.steps, recipe, checkpoints.state)
        policy.engine.budget.follow(within_limit(plan, writer, config.resume))
        method.before_training(policy, schedule.after(checkpoints.saved_step))
        position = checkpoints.restore(policy)

        # 5. Train, and export the model.
        best = None
        if config.keep_best:
            best = Best(config, method.source.eval_data.digest, partial(exporter.export_best, policy))
        run = Run(
            config=config,
            recipe=recipe,
            ranks=ranks,
            method=method,
            policy=policy,
            tokenizer=inputs.encoder.tokenizer_if_any,
            schedule=schedule,
            writer=writer,
            checkpoints=checkpoints,
            exporter=exporter,
            best=best,
            callbacks=callbacks,
            stop=inputs.stop,
        )
        _train_and_export(run, position, defaults_in_effect(config, inputs.encoder.max_length))
        if signal := max(ranks.gather(run.stop.number)):
            raise Interrupted(signal, finished=position.step == schedule.steps)
        return exporter.result(policy, plan)


def _set_up_process(config: MethodConfig, cleanup: ExitStack) -> Ranks:
    """Apply the run's process settings and error handling until `cleanup` closes, and return the run's ranks."""
    cleanup.enter_context(process_settings(config, config.threads, config.bitwise))
    cleanup.enter_context(leaving_alone_on_error())
    cleanup.enter_context(explaining_out_of_memory())
    if not config.dry_run:
        require_one_job()
        require(
            config.resume or not may_be_restarted(),
            "torchrun may restart this job (--max-restarts), and it would then begin again. Add --output and --resume, "
            "which also starts a new run",
        )
    world = join_ranks(config)
    cleanup.enter_context(failing_together(world))
    refuse(missing_files(config.model_dump()))
    check_same_options(config, world)
    return in_context_groups(world, config, 1 if config.ranks else config.context_parallel)


def _dry_run(method_type: type[Method], config: MethodConfig, objects: Mapping[str, Any], ranks: Ranks) -> Result:
    """Check the data and print the memory plan, without loading weights or touching the run folder."""
    if config.data == [NO_DATA]:
        ids = [0] * (config.max_length or _TOKENS_WITHOUT_DATA)
        objects = {**objects, NO_DATA: [{"input_ids": ids, "labels": ids}]}
    inputs = Inputs(config, objects, ranks, Path(config.output or "runs"))
    method = method_type(config, inputs)
    with closing(method.source):
        schedule = _schedule_and_tokenise(config, inputs, method)
    plan = plan_for_cluster(config, inputs, method) if config.ranks else plan_run(config, inputs, method)
    if ranks.rank == 0:
        if config.data != [NO_DATA]:
            print(*map(printable, method.source.data_sets), f"Steps: {schedule.steps:,}. ", sep="\n", end="")
        device = f"a GPU of {config.gpu_gib:g} GiB" if config.ranks else own_device(config).type
        print(f"Ranks: {plan.layout.ranks}. The plan for each, on {device}:\n{plan}")
    return Result(inputs.output, [], plan=plan)


def _schedule_and_tokenise(config: MethodConfig, inputs: Inputs, method: Method) -> Schedule:
    """Return the schedule, after tokenising the records that it uses and checking that the models know their tokens."""
    schedule = Schedule(config, method.source.data.sizes)
    tokenise(inputs, method.source, schedule, checks_all=config.dry_run)
    check_lora_tokens(config, inputs.model, inputs.encoder)
    return schedule


def _check_resume(
    config: MethodConfig,
    inputs: Inputs,
    method: Method,
    recipe: Recipe,
    writer: RunWriter,
    checkpoints: Checkpoints,
    steps: int,
) -> bool:
    """Check that the run in the folder can be resumed, and return whether it has finished and left no checkpoint."""
    is_finished = checkpoints.state is None and writer.call(RunFolder.is_finished, steps, bool(config.save_every))
    manifest = writer.call(lambda folder: folder.manifest)
    earlier_recipe = manifest.recipe if is_finished else checkpoints.state
    if earlier_recipe:
        has_failed = manifest.failed_after is not None and manifest.failed_after >= checkpoints.saved_step
        history = History(has_failed, manifest.written_back)
        on_first_rank(inputs.ranks, lambda: check_same_recipe(earlier_recipe, recipe, config, inputs, method, history))
    if is_finished:
        writer.call(RunFolder.check_finished_run_options, config.model_dump())
    require(
        checkpoints.saved_step <= steps,
        f"the run has taken {checkpoints.saved_step} steps, more than the {steps} asked for. Raise --steps or --epochs",
    )
    return is_finished


def _load_policy(
    config: MethodConfig, inputs: Inputs, method: Method, steps: int, recipe: Recipe, resumed: Recipe | None
) -> Policy:
    """Load the model to train, and add to the recipe what is decided on loading: the dtype and the adapter's shape.

    `resumed` is the checkpoint's state, if there is one. Its adapter keeps the targets and tokens that it began with.
    """
    if resumed:
        recipe["peft_matches"] = resumed["peft_matches"]

    def lora_tokens(stock: Any) -> list[int]:
        if resumed:
            recipe["lora_tokens"] = resumed["lora_tokens"]
        else:
            recipe["lora_tokens"] = choose_lora_tokens(config, inputs.model, inputs.encoder, stock, method.source)
        return recipe["lora_tokens"]

    steps_left = steps - resumed["step"] if resumed else steps
    compiled = choose_compiled(config, inputs, method, steps_left)
    policy = inputs.loader.policy(inputs.model, config, method.value_lr, recipe["peft_matches"], compiled, lora_tokens)
    policy.carry_template_options(recipe["thinking"])
    recipe["settings"]["dtype"] = dtype_name(policy.model.dtype)
    return policy


def _train_and_export(run: Run, position: Position, defaults: dict[str, Any]) -> None:
    """Take the remaining steps and export the model. `defaults` are the values of the options that were not stated."""
    config, writer, first_step = run.config, run.writer, position.step
    with closing(Display(run.schedule.steps, first_step, quiet=run.ranks.rank > 0)) as display:
        _announce_start(run, display)
        writer.call(RunFolder.claim)
        initial_eval = {}
        if config.has_held_out and first_step == 0:
            initial_eval = _evaluate_untrained_model(run, display)
        elif run.best:
            run.best.resume(writer.read(best_record))
        options = options_to_store(config, writer.path, run.policy.model.dtype)

        with run.stop.listening():
            _start_folder(run, position, to_yaml(options, defaults, config.method, config.rules.format_version))
            with saving_on_early_end(run, position, display), failing_together(run.ranks):
                signs = run.method.source.reward_signs
                reporter = Reporter(config, options | defaults, writer.folder, display, first_step, signs)
                with closing(reporter), run.stop.interruptible():
                    train_loop(run, position, initial_eval, reporter)
                run.checkpoints.finish_writing()
                run.exporter.export_model(run.policy)
            if not config.save_every:
                run.checkpoints.remove_temporary()
        _announce_results(run, position.step, display)


def _evaluate_untrained_model(run: Run, display: Display) -> Metrics:
    seed_generators(run.config.seed, 0, run.ranks.rank, run.policy.model.device)
    metrics = evaluate(run, steps_done=0)
    display.evaluation(0, metrics)
    if run.best:
        run.best.check_has_metric(metrics)
    return metrics


def _start_folder(run: Run, position: Position, config_text: str) -> None:
    """Save the options and the recipe in the run folder. On resuming, also truncate its logs to the checkpoint."""
    if position.step == 0:
        run.writer.holds_earlier_run = run.writer.call(RunFolder.start_afresh, config_text, run.recipe)
    else:
        run.writer.call(RunFolder.resume, config_text, run.recipe, position.log_ends, run.config.keep_checkpoints)
    if hasattr(run.tokenizer, "backend_tokenizer"):
        run.writer.call(RunFolder.write_vocabulary, run.tokenizer.backend_tokenizer.to_str)


def _announce_start(run: Run, display: Display) -> None:
    for data in run.method.source.data_sets:
        display.say(str(data))
    display.say(
        f"Steps: {run.schedule.steps:,}. Batch size: {run.config.batch_size:,}. Learning rate: {run.config.lr:g}. "
        f"Run folder: {run.writer.path}"
    )
    if run.ranks.size > 1:
        display.say(f"Ranks: {run.ranks.size}. Layout: {run.policy.model.layout}")
    display.say(f"To watch it: isograd view {shlex.quote(str(run.writer.path))}")


def _announce_results(run: Run, steps: int, display: Display) -> None:
    display.say(f"The model after {steps} steps is in {run.writer.path / 'model'}")
    if run.best and (record := run.best.record):
        value = f"{record['metric']} {record['value']:.4g}"
        display.say(f"The best one, with {value} after {record['step']} steps, is in {run.writer.path / 'best'}")
        run.best.notify_if_worse_than_start(run.writer.read(run_metrics)[0])
