"""Build the batch source of a method that samples: its rewards, its player, and the sampler that answers them."""

from isograd.config.options.online import RLConfig, SamplingConfig
from isograd.rollout.episode import Player
from isograd.rollout.players.tools import ToolPlayer
from isograd.rollout.rewards.function import RewardFunction
from isograd.rollout.rewards.model import RewardModel, names_model
from isograd.rollout.rewards.scoring import Reward, Rewards
from isograd.rollout.rollouts import RolloutSource
from isograd.rollout.runner import EpisodeRunner
from isograd.rollout.samplers import LocalSampler, RolloutSampler
from isograd.rollout.vllm_sampler import VLLMSampler
from isograd.train.inputs import Inputs


def build_rollouts(config: SamplingConfig, inputs: Inputs) -> RolloutSource:
    """Return the batch source that the options describe. For an RL method, it also rewards its episodes."""
    encoder, ranks = inputs.encoder, inputs.ranks
    rewards, player = None, None
    if isinstance(config, RLConfig):
        rewards = _rewards(config, inputs)
        player = _player(config, inputs)
    runner = EpisodeRunner(config, encoder, inputs.stop, player)
    sampler: RolloutSampler
    if config.uses_vllm:
        sampler = VLLMSampler(config, encoder.tokenizer, ranks, runner, inputs.output, inputs.stop)
    else:
        sampler = LocalSampler(config, encoder, ranks, runner)
    return RolloutSource(config, encoder, inputs.in_memory, ranks, runner, sampler, rewards)


def _rewards(config: RLConfig, inputs: Inputs) -> Rewards:
    functions: list[Reward] = []
    for spec in config.reward or ():
        if names_model(spec):
            functions.append(RewardModel(spec, inputs.reward_model(spec), inputs.loader))
        else:
            functions.append(RewardFunction(spec, inputs.function, has_environments=bool(config.env)))
    player_spec = config.env or config.agent
    player = inputs.function(player_spec) if player_spec else None
    return Rewards(config, functions, player, inputs.encoder.max_length, inputs.stop)


def _player(config: RLConfig, inputs: Inputs) -> Player | None:
    """Return what answers the model's replies, or None if an episode is a single reply."""
    if not config.has_turns:
        return None
    if config.agent:
        from isograd.rollout.players.agent import AgentPlayer  # it needs the optional extra `agent`

        return AgentPlayer(config, inputs.function(config.agent), inputs.model.name, inputs.encoder.tokenizer)
    tools = [inputs.function(spec) for spec in config.tools or ()]
    return ToolPlayer(config, inputs.encoder, tools, inputs.function(config.env) if config.env else None)
