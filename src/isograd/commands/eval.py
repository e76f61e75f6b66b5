"""Implement `isograd eval`, which runs a training method's held-out evaluation without training."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from isograd.commands.eval_rows import check_writable, loss_rows, reward_rows, with_record_tags, write_rows
from isograd.config.mistakes import missing_files, refuse
from isograd.config.options.method import MethodConfig
from isograd.config.options.methods import METHODS as CONFIGS
from isograd.config.options.trained import EvalConfig
from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.core.terminal import printable
from isograd.engine.memory.retry import explaining_out_of_memory
from isograd.parallel.launch import join_ranks, leaving_alone_on_error
from isograd.parallel.mesh import RankLayout
from isograd.parallel.together import failing_together
from isograd.rollout.metrics import pass_metrics
from isograd.rollout.source import Batch, Metrics, TrainerState
from isograd.runs.reader import adapter_options
from isograd.runtime.json_values import to_json
from isograd.train.inputs import Inputs, source_of
from isograd.train.methods.registry import METHODS
from isograd.train.process import process_settings, seed_generators
from isograd.train.schedule import Schedule
from isograd.train.setup.agreement import agreed_recipe, check_same_options
from isograd.train.setup.tokenising import tokenise

_BEFORE_TRAINING = TrainerState(global_step=0, max_steps=0)


def main(config: EvalConfig) -> None:
    """Evaluate the model, and print the metrics."""
    metrics = evaluate(config)
    if Ranks.world().rank > 0:
        return
    if config.json_output:
        print(printable(to_json(metrics)))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{printable(name):{width}}  {value:.6g}")


def evaluate(config: EvalConfig, objects: Mapping[str, Any] | None = None) -> Metrics:
    """Return a model's metrics, and write only --output. `objects` holds a call's Python objects, as in `Inputs`."""
    refuse(missing_files(config.model_dump()))
    objects = objects or {}
    with ExitStack() as cleanup:
        for context in (process_settings(config), leaving_alone_on_error(), explaining_out_of_memory()):
            cleanup.enter_context(context)
        ranks = join_ranks(config)
        run = _run_config(config, objects)
        cleanup.enter_context(failing_together(ranks))
        check_same_options(run, ranks)
        output = Path(config.output).expanduser() if config.output and ranks.rank == 0 else None
        with failing_together(ranks):
            if output:
                check_writable(output)
        inputs = Inputs(run, objects, ranks, Path())
        try:
            method = METHODS[run.method](run, inputs)
        except InputError as error:
            if run.method == "sft" and "no known format" in str(error):
                raise InputError(f"{error}. Pairs need --reference, and prompts with no reply need --reward") from None
            raise
        source = cleanup.enter_context(closing(method.source))
        schedule = Schedule(run, sizes=[])
        tokenise(inputs, source, schedule, checks_all=True)
        if ranks.size > 1:
            agreed_recipe(run, inputs, method, schedule.steps)
        source.check()

        inputs.loader.layout = RankLayout(ranks.size)
        policy = inputs.loader.frozen_policy(inputs.model)
        seed_generators(config.seed, 0, ranks.rank, policy.model.device)
        if config.has_reward:
            batch = source.held_out(policy, _BEFORE_TRAINING)
            metrics, rows = _reward_metrics(config, batch), reward_rows(batch, source.eval_data, config.pass_reward)
        else:
            method.before_training(policy, schedule)
            batch = source.held_out(policy, _BEFORE_TRAINING)
            metrics = method.evaluate(with_record_tags(batch, source.eval_data) if config.output else batch, policy)
            metrics, rows = loss_rows(metrics, source.eval_data)
        if output:
            write_rows(output, rows)
        if run.method == "sft":
            metrics["perplexity"] = math.exp(metrics["loss"]) if metrics["loss"] < 700 else math.inf
        return metrics | {"records": source.eval_data.record_count}


def _run_config(config: EvalConfig, objects: Mapping[str, Any]) -> MethodConfig:
    """Return the config of a run that has nothing to train on, and holds out all the data."""
    kind = CONFIGS[_choose_method(config, objects)]
    shared = config.model_dump(include=kind.model_fields.keys() - {"temperature", "output"}, exclude_none=True)
    adapter = adapter_options(config.model) or {}
    own = {"data": [], "eval_data": config.data, "lora_rank": adapter.get("r", 0), "lora_dropout": 0.0}
    if config.has_reward:
        own |= {"eval_samples": config.samples, "eval_temperature": config.temperature}
    # `config` has been validated. A run's own validation is skipped, since it would demand training data.
    return kind.model_construct(**shared | own).resolved()


def _choose_method(config: EvalConfig, objects: Mapping[str, Any]) -> str:
    """Return the name of the training method whose evaluation the options ask for."""
    asked: str | None = config.method
    if asked is None and config.has_reward:
        asked = "grpo"
    elif asked is None and config.reference:
        asked = "dpo"
    if source_of(config.model, objects, config.trust_remote_code).score_weight() is None:
        require(asked != "reward", f"{config.model} is no reward model: it has no score. For DPO, give --reference")
        return asked or "sft"
    require(asked in (None, "reward"), f"{config.model} is a reward model, which writes no text. Give only its pairs")
    return "reward"


def _reward_metrics(config: EvalConfig, batch: Batch) -> Metrics:
    assert config.samples is not None and config.pass_reward is not None
    if all(episode.failure for episode in batch.episodes):
        raise InputError(f"every episode has failed: {batch.episodes[0].failure}")
    require(
        config.missing_reward is not None or any(episode.reward is not None for episode in batch.episodes),
        "no episode has a reward: every reward returned None, or a limit stopped the agent. Fix the reward, raise "
        "--max-turns or --max-new-tokens, or say what such an episode counts as, with --missing-reward",
    )
    share = batch.metrics.get("truncated_frac", 0)
    if share > 0.5:
        limits = "--max-new-tokens, --max-turns or --max-length" if config.has_turns else "--max-new-tokens"
        notify(f"most replies ({share:.0%}) were cut off, and are scored unfinished. To let them end, raise {limits}")
    return batch.metrics | pass_metrics(batch.episodes, config.samples, config.pass_reward)
