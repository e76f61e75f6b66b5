"""A run from start to finish: checking its input, loading, training, and keeping the work however it ends."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from isograd.config.mistakes import missing_files, refuse
from isograd.config.options.methods import MethodConfig
from isograd.config.yaml_file import to_yaml
from isograd.core.errors import Interrupted, notify, require
from isograd.core.ranks import Ranks
from isograd.core.terminal import printable
from isograd.cpu.memory import keeping_freed_memory
from isograd.cpu.switch import is_tuned
from isograd.engine.memory.retry import explaining_out_of_memory
from isograd.engine.policy import Policy
from isograd.loading.in_memory import LoadedModel
from isograd.parallel.agreement import require_shared_folder
from isograd.parallel.launch import join_ranks, leaving_alone_on_error, own_device
from isograd.parallel.together import LostRankError, failing_together, on_first_rank
from isograd.train.callbacks import Callback
from isograd.train.early_end import how_to_go_on, keep_the_work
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
from isograd.train.saving.output import Output
from isograd.train.saving.position import Position
from isograd.train.saving.results import Result, model_for_caller
from isograd.train.schedule import Schedule
from isograd.train.setup.agreement import agreed_recipe, check_same_options
from isograd.train.setup.compiling import choose_compiled
from isograd.train.setup.lora_tokens import check_lora_tokens, choose_lora_tokens
from isograd.train.setup.memory_plan import plan_run
from isograd.train.setup.recipe import Recipe, check_same_recipe
from isograd.train.setup.settings import defaults_in_effect, options_to_store
from isograd.weight_formats.rounding import dtype_name


def main(config: MethodConfig) -> None:
    """A training command."""
    train(METHODS[config.method], config)


def train(
    method_type: type[Method],
    config: MethodConfig,
    objects: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Every command and every Python call comes through here. `objects` are those of `Inputs`."""
    with ExitStack() as cleanup:
        # All that is quick comes first, so that bad input is found before the weights load.
        cleanup.enter_context(process_settings(config, config.threads, config.bitwise))
        cleanup.enter_context(leaving_alone_on_error())
        cleanup.enter_context(explaining_out_of_memory())
        world = join_ranks(config)
        cleanup.enter_context(failing_together(world))
        refuse(missing_files(config.model_dump()))
        check_same_options(config, world)
        ranks = join_ranks(config, config.context_parallel)
        if config.dry_run:
            return _dry_run(method_type, config, objects or {}, ranks)
        output = cleanup.enter_context(closing(Output(config, ranks)))
        require_shared_folder(ranks, output.path, "--output")
        check_installed(config)
        inputs = Inputs(config, objects or {}, ranks, output.path)
        method = method_type(config, inputs)
        cleanup.callback(method.source.close)
        output.check_inputs(inputs.paths(method.source.data_sets))
        schedule = _schedule_and_tokenise(config, inputs, method)

        recipe = agreed_recipe(config, inputs, method, schedule.steps)
        checkpoints = Checkpoints(output.path, ranks, config.resume, config.keep_checkpoints)
        if config.resume:
            finished = checkpoints.state is None and output.is_finished(schedule.steps)
            if earlier := output.stored_recipe() if finished else checkpoints.state:
                history = output.history_since(checkpoints.saved_step)
                on_first_rank(ranks, lambda: check_same_recipe(earlier, recipe, config, inputs, method, history))
            if finished:
                output.refuse_what_comes_too_late()
                output.export_what_is_missing(inputs)
                notify(f"the run in {output.path} is finished")
                return _result(config, inputs, output, None)
            require(
                checkpoints.saved_step <= schedule.steps,
                f"the run has taken {checkpoints.saved_step} steps, more than the {schedule.steps} asked for",
            )

        plan = plan_run(config, inputs, method)
        method.source.check()
        policy = _load_policy(config, inputs, method, schedule, recipe, checkpoints.state)
        policy.engine.budget.follow(plan)
        if policy.model.is_large and is_tuned(policy.model.device) and not plan.lean_activations:
            cleanup.enter_context(keeping_freed_memory())
        recipe["settings"]["dtype"] = dtype_name(policy.model.dtype)
        method.before_training(policy, schedule.after(checkpoints.saved_step))
        position = checkpoints.restore(policy)
        best = None
        if config.keep_best:
            best = Best(config, method.source.eval_data.digest, partial(output.export_best, policy, inputs))

        run = Run(
            config=config,
            recipe=recipe,
            ranks=ranks,
            method=method,
            policy=policy,
            schedule=schedule,
            output=output,
            checkpoints=checkpoints,
            callbacks=callbacks,
            stop=inputs.stop,
            best=best,
        )
        _train_and_export(run, position, inputs)
        if signal := max(ranks.gather(run.stop.number)):
            raise Interrupted(signal, finished=position.step == schedule.steps)
        return replace(_result(config, inputs, output, policy), plan=plan)


def _schedule_and_tokenise(config: MethodConfig, inputs: Inputs, method: Method) -> Schedule:
    schedule = Schedule(config, method.source.data.sizes)
    method.source.tokenize(schedule.records_used())
    inputs.add_missing_rows()
    check_lora_tokens(config, inputs)
    return schedule


def _load_policy(
    config: MethodConfig, inputs: Inputs, method: Method, schedule: Schedule, recipe: Recipe, resumed: Recipe | None
) -> Policy:
    """An adapter that is `resumed` goes on with the targets and tokens that it began with. The recipe notes them."""
    if resumed:
        recipe["peft_matches"] = resumed["peft_matches"]

    def lora_tokens(stock: Any) -> list[int]:
        recipe["lora_tokens"] = resumed["lora_tokens"] if resumed else choose_lora_tokens(config, inputs, stock)
        return recipe["lora_tokens"]

    steps_left = schedule.steps - (resumed["step"] if resumed else 0)
    compiled = choose_compiled(config, inputs, method, steps_left)
    policy = inputs.loader.policy(inputs.model, config, method.value_lr, recipe["peft_matches"], compiled, lora_tokens)
    policy.carry_template_options(recipe["thinking"])
    return policy


def _result(config: MethodConfig, inputs: Inputs, output: Output, policy: Policy | None) -> Result:
    model = model_for_caller(config, inputs, policy)
    if isinstance(inputs.model, LoadedModel) and model is inputs.model.module:
        output.note_write_back(inputs.model)
    return Result(output.path, output.metrics(), model)


def _dry_run(method_type: type[Method], config: MethodConfig, objects: Mapping[str, Any], ranks: Ranks) -> Result:
    """Check the data and print the plan. The run folder is not looked at."""
    inputs = Inputs(config, objects, ranks, Path(config.output or "runs"))
    method = method_type(config, inputs)
    method.source.close()  # no batch will be asked of it
    schedule = _schedule_and_tokenise(config, inputs, method)
    plan = plan_run(config, inputs, method)
    if ranks.rank == 0:
        for data in method.source.data_sets:
            print(printable(data))
        print(
            f"Steps: {schedule.steps:,}. Ranks: {ranks.size}. The plan for each, on {own_device(config).type}:\n{plan}"
        )
    return Result(inputs.output, [], plan=plan)


def _train_and_export(run: Run, position: Position, inputs: Inputs) -> None:
    config, output, first = run.config, run.output, position.step
    with closing(Display(run.schedule.steps, first, quiet=run.ranks.rank > 0)) as display:
        for data in run.method.source.data_sets:
            display.say(str(data))
        display.say(
            f"Steps: {run.schedule.steps:,}. Batch size: {config.batch_size:,}. Learning rate: {config.lr:g}. "
            f"Run folder: {output.path}"
        )
        output.claim()
        initial_eval = {}
        if config.has_held_out and first == 0:
            seed_generators(config.seed, 0, run.ranks.rank, run.policy.model.device)
            initial_eval = evaluate(run, 0)
            display.evaluation(0, initial_eval)
            if run.best:
                run.best.check(initial_eval)
        elif run.best:
            run.best.resume(output.best_record())
        options = options_to_store(config, output.path, run.policy.model.dtype)
        defaults = defaults_in_effect(config, inputs)

        with run.stop.listening():
            output.start(to_yaml(options, defaults, config.method, config.rules.format_version), run.recipe, position)
            try:
                with failing_together(run.ranks):
                    with (
                        closing(Reporter(config, options | defaults, output.folder, display, first)) as reporter,
                        run.stop.interruptible(),
                    ):
                        train_loop(run, position, initial_eval, reporter)
                    output.export(run.policy, inputs)
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt):
                    output.note_failure(position.step)
                keep_the_work(run, position, first, inputs, error, display)
                if isinstance(error, LostRankError):
                    raise LostRankError(f"{error}. {how_to_go_on(run)}") from error.__cause__
                raise
            if not config.save_every:
                run.checkpoints.remove_temporary()
        display.say(f"The model after {position.step} steps is in {output.path / 'model'}")
        if run.best and (record := run.best.record):
            value = f"{record['metric']} {record['value']:.4g}"
            display.say(f"The best one, with {value} after {record['step']} steps, is in {output.path / 'best'}")
            run.best.compare_with_start(output.metrics()[0])
