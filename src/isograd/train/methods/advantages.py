"""Provide the first and last steps of every advantage estimate: per-token rewards, and advantages on a batch."""

from dataclasses import replace

import torch
from torch import Tensor

from isograd import losses
from isograd.config.options.online import RLConfig
from isograd.core.metrics import Mean
from isograd.rollout.episode import Episode
from isograd.rollout.source import Batch
from isograd.sequences.example import Example
from isograd.train.methods.base import add_inputs


def token_rewards(batch: Batch, config: RLConfig) -> list[Tensor]:
    """Return per-token rewards: a KL penalty at every token, and the reward less any length penalty at the last."""
    replies = []
    for episode, example in zip(batch.episodes, batch.examples, strict=True):
        rewards = torch.zeros(len(example.targets), dtype=torch.float64)
        if config.kl_reward_coef:
            rewards -= config.kl_reward_coef * _log_ratios(example)
        rewards[-1:] += (episode.reward or 0.0) - _overlong_penalty(episode, config)  # an episode may have no token
        replies.append(rewards)
    return replies


def _overlong_penalty(episode: Episode, config: RLConfig) -> float:
    """Return DAPO's soft length penalty (Yu et al., 2025, arXiv:2503.14476) for the episode's longest reply."""
    if not config.overlong_buffer:
        return 0.0
    assert config.overlong_penalty is not None
    longest = max((len(call.sample.tokens) for call in episode.calls), default=0)
    into_buffer = longest - (config.max_new_tokens - config.overlong_buffer)
    return config.overlong_penalty * max(into_buffer, 0) / config.overlong_buffer


def add_reference_kl(batch: Batch, config: RLConfig) -> Batch:
    """Add the metric `reference_kl`, the mean of log(policy / reference) over the tokens, where no loss reports it."""
    if not (config.kl_reward_coef or config.track_kl):
        return batch
    kl = Mean(torch.cat(list(map(_log_ratios, batch.examples))), _token_weights(batch)).mean()
    return replace(batch, metrics=batch.metrics | {"reference_kl": float(kl)})


def _log_ratios(example: Example) -> Tensor:
    return example.inputs["old_logprobs"] - example.inputs["ref_logprobs"]


def _token_weights(batch: Batch) -> Tensor:
    weights = torch.tensor([example.weight for example in batch.examples], dtype=torch.float64)
    return weights.repeat_interleave(torch.tensor([len(example.targets) for example in batch.examples]))


def add_advantages(batch: Batch, advantages: list[Tensor], whiten: bool) -> Batch:
    """Add `advantages` to a batch. `whiten` first brings them to mean 0 and variance 1 over the trained tokens."""
    if whiten:
        flat = torch.cat(advantages)
        whitened = losses.Whiten()(flat, flat, weights=_token_weights(batch))
        advantages = list(whitened.split([len(reply) for reply in advantages]))
    return add_inputs(batch, advantages=advantages)
