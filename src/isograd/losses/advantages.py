"""Advantages. Each function takes the whole batch, before any cut, and works in float64."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.aggregation import quotient
from isograd.core.errors import require, require_known
from isograd.core.tokens import check_shape

Numbers = Sequence[float] | Tensor


def _numbers(name: str, values: Numbers) -> Tensor:
    values = torch.as_tensor(values, dtype=torch.float64).detach().cpu()
    require(values.ndim == 1, f"{name} must be a flat list, not of shape {tuple(values.shape)}")
    require(values.isfinite().all(), f"{name} must be finite")
    return values


def _centre(values: Tensor) -> Tensor:
    # Measured from the first value, equal values give exactly 0, which their rounded mean would not.
    offsets = values - values[:1]
    return offsets - offsets.mean()


def _variance(values: Tensor, ddof: int) -> Tensor:
    return quotient(_centre(values).square().sum(), max(len(values) - ddof, 0))


@dataclass(frozen=True)
class Whiten:
    """To mean 0 and variance 1 over all scored tokens. `eps` is added to the variance, or is its floor."""

    ddof: int = 1
    eps: float = 1e-8
    eps_mode: str = "add"

    def __post_init__(self) -> None:
        require_known("eps_mode", self.eps_mode, ("add", "floor"))

    def __call__(self, values: Tensor, population: Tensor) -> Tensor:
        if not len(population):
            return torch.zeros_like(values)
        variance = _variance(population, self.ddof)
        variance = variance + self.eps if self.eps_mode == "add" else variance.clamp(min=self.eps)
        return quotient(values - population[0] + _centre(population)[0], variance.sqrt())


def group_advantages(
    rewards: Numbers,
    group_ids: Sequence[int] | Tensor,
    *,
    baseline: str = "mean",
    scale: str = "group_std",
    eps: float = 1e-6,
    ddof: int = 1,
    skip_zero_std: bool = False,
    singleton: str = "zero",
    whiten: Whiten | None = None,
    lengths: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """(reward - baseline) / (std + eps), one per sequence: GRPO, Dr. GRPO, RLOO, REINFORCE++ with baseline.

    singleton: a group of one gets `zero`, or its `raw` reward. whiten: needs each sequence's token count.
    """
    require_known("baseline", baseline, ("mean", "leave_one_out"))
    require_known("scale", scale, ("group_std", "leave_one_out_std", "batch_std", "none"))
    require_known("singleton", singleton, ("zero", "raw"))
    require(whiten is None or lengths is not None, "whitening runs over tokens, so it needs `lengths`")
    rewards, groups = _numbers("rewards", rewards), torch.as_tensor(group_ids).cpu()
    check_shape("group_ids", groups, len(rewards), "reward")
    centred, variance = torch.zeros_like(rewards), _variance(rewards, ddof).repeat(len(rewards))
    for members in groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()):
        group, size = rewards[members], len(members)
        if size == 1:
            centred[members], variance[members] = group if singleton == "raw" else 0, 1
            continue
        centred[members] = _centre(group) * (size / (size - 1) if baseline == "leave_one_out" else 1)
        if scale == "group_std":
            variance[members] = _variance(group, ddof)
        elif scale == "leave_one_out_std":
            variance[members] = torch.stack([_variance(group[members != one], ddof) for one in members])
    divisor = torch.where((variance == 0) & skip_zero_std, 1, variance.sqrt() + eps)
    advantages = centred if scale == "none" else quotient(centred, divisor)
    if whiten is None:
        return advantages
    repeats = torch.as_tensor(lengths, dtype=torch.long).cpu()
    check_shape("lengths", repeats, len(rewards), "reward")
    return whiten(advantages, advantages.repeat_interleave(repeats))


def discounted_returns(
    token_rewards: Sequence[Numbers], *, gamma: float = 1.0, whiten: Whiten | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """REINFORCE++: (advantages, returns) for each sequence's scored tokens."""
    returns = [_discount(_numbers("token_rewards", rewards), gamma) for rewards in token_rewards]
    return _whiten_all(returns, whiten), returns


def gae(
    token_rewards: Sequence[Numbers],
    values: Sequence[Numbers],
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    lam_returns: float | None = None,
    whiten: Whiten | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Generalised advantage estimation: (advantages, returns) for each sequence's scored tokens."""
    require(len(token_rewards) == len(values), "token_rewards and values need the same number of sequences")
    advantages, returns = [], []
    for raw_rewards, raw_values in zip(token_rewards, values, strict=True):
        rewards, value = _numbers("token_rewards", raw_rewards), _numbers("values", raw_values)
        check_shape("values", value, len(rewards))
        surprise = rewards - value
        surprise[:-1] += gamma * value[1:]
        advantages.append(_discount(surprise, gamma * lam))
        returns.append(value + _discount(surprise, gamma * (lam if lam_returns is None else lam_returns)))
    return _whiten_all(advantages, whiten), returns


def _discount(values: Tensor, factor: float) -> Tensor:
    sums = values.tolist()
    for position in reversed(range(len(sums) - 1)):
        sums[position] += factor * sums[position + 1]
    return values.new_tensor(sums)


def _whiten_all(sequences: list[Tensor], whiten: Whiten | None) -> list[Tensor]:
    if whiten is None or not sequences:
        return sequences
    flat = torch.cat(sequences)
    return list(whiten(flat, flat).split([len(sequence) for sequence in sequences]))
