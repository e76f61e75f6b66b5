"""Build the batch sources that sample: their rewards, their player, and the sampler that answers them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from isograd.config.mistakes import code_specs
from isograd.config.options.offline import DPOConfig, SFTConfig
from isograd.config.options.online import GRPOConfig, RLConfig, SamplingConfig
from isograd.config.options.rewards import HeldOutReplyOptions
from isograd.data.records.formats import Use
from isograd.rollout.episode import Player
from isograd.rollout.held_out_replies import RewardedRecordSource
from isograd.rollout.players.tools import ToolPlayer
from isograd.rollout.rewarded import RewardedSampler
from isograd.rollout.rewards.function import RewardFunction
from isograd.rollout.rewards.judge import Judge
from isograd.rollout.rewards.model import RewardModel, names_model
from isograd.rollout.rewards.scoring import Reward, Rewards
from isograd.rollout.rollouts import RolloutSource
from isograd.rollout.runner import EpisodeRunner
from isograd.rollout.samplers import LocalSampler, RolloutSampler
from isograd.rollout.source import RecordSource
from isograd.rollout.vllm_sampler import VLLMSampler
from isograd.runtime.user_code import UserFunction
from isograd.train.inputs import Inputs


def build_rollouts(config: SamplingConfig, inputs: Inputs) -> RolloutSource:
    """Return the batch source that the options describe. For an RL method, it also rewards its episodes."""
    with _opened_sampler(config, inputs) as episodes:
        return RolloutSource(config, inputs.encoder, inputs.in_memory, episodes)


def build_records(config: SFTConfig | DPOConfig, inputs: Inputs, use: Use) -> RecordSource:
    """Return the batch source of a data set. With a reward, it samples its held-out replies as grpo would."""
    if not config.has_reward:
        return RecordSource(config, inputs.encoder, inputs.in_memory, use)
    shared = config.model_dump(include={*HeldOutReplyOptions.model_fields, "seed", "bitwise"}, exclude_none=True)
    sampling = GRPOConfig.model_construct(**shared).resolved()
    with _opened_sampler(sampling, inputs) as episodes:
        return RewardedRecordSource(config, inputs.encoder, inputs.in_memory, use, episodes)


@contextmanager
def _opened_sampler(config: SamplingConfig, inputs: Inputs) -> Iterator[RewardedSampler]:
    """Yield a sampler that is open. It is closed if the block raises, and otherwise belongs to what the block made."""
    encoder, ranks = inputs.encoder, inputs.ranks
    rewards, player = None, None
    if isinstance(config, RLConfig):
        rewards = _rewards(config, inputs)
        player = _player(config, inputs)
    runner = EpisodeRunner(config, encoder, inputs.stop, player)
    sampler: RolloutSampler
    if config.uses_vllm:
        sampler = VLLMSampler(config, encoder, ranks, runner, inputs.output, inputs.stop)
    else:
        sampler = LocalSampler(config, encoder, ranks, runner)
    episodes = RewardedSampler(config, encoder, ranks, runner, sampler, rewards)
    with ExitStack() as on_error:
        on_error.callback(episodes.close)
        episodes.open()
        yield episodes
        on_error.pop_all()


def _rewards(config: RLConfig, inputs: Inputs) -> Rewards:
    functions: list[Reward] = []
    for spec in config.reward or ():
        if names_model(spec):
            functions.append(RewardModel(spec, inputs.reward_model(spec), inputs.loader))
        else:
            functions.append(RewardFunction(spec, inputs.function, has_environments=bool(config.env)))
    if config.judge:
        functions.append(Judge(config))
    players = [inputs.function(spec) for spec in code_specs(config.env or config.agent)]
    return Rewards(config, functions, players, inputs.encoder.max_length, inputs.stop)


def _player(config: RLConfig, inputs: Inputs) -> Player | None:
    """Return what answers the model's replies, or None if an episode is a single reply."""
    if not config.has_turns:
        return None
    inputs.encoder.allow_images()
    if config.agent:
        from isograd.rollout.players.agent import AgentPlayer  # it needs the optional extra `agent`

        return AgentPlayer(config, inputs.function(config.agent), inputs.model.name, inputs.encoder.tokenizer)
    factories: dict[str | None, UserFunction | None]
    if isinstance(config.env, dict):
        factories = {name: inputs.function(spec) for name, spec in config.env.items()}
    else:
        factories = {None: inputs.function(config.env) if config.env else None}
    return ToolPlayer(config, inputs.encoder, [inputs.function(spec) for spec in config.tools or ()], factories)
