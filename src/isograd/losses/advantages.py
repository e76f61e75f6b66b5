"""Estimate advantages from rewards. Each function takes the whole batch, before any cut, and works in float64.

Advantages and returns are constants of a step, so they carry no gradient, whatever the rewards and values do.

`weights` are frequency weights in the statistics of the whole batch: a value of weight 2 counts as if it were given
twice, and one of weight 0 not at all. A variance over n values is the weighted mean square times n / (n - ddof). In
that n, a value counts by its weight but at least once, so that fractional weights cannot shrink it to `ddof` or below.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.aggregation import quotient
from isograd.core.errors import require, require_known
from isograd.core.tokens import check_shape

Numbers = Sequence[float] | Tensor


@dataclass(frozen=True)
class Whiten:
    """Normalises advantages to mean 0 and variance 1 over all scored tokens of the batch, as (A - mean) / sqrt(variance
    + eps). Pass it as `whiten` to `group_advantages`, `discounted_returns` or `gae`.

    ddof: the variance is divided by the count minus this.
    eps_mode: `add` is the formula above, as in verl. `floor` uses max(variance, eps), as NeMo RL does for REINFORCE++
        (Hu et al., 2025, arXiv:2501.03262).
    """

    ddof: int = 1
    eps: float = 1e-8
    eps_mode: str = "add"

    def __post_init__(self) -> None:
        require_known("eps_mode", self.eps_mode, ("add", "floor"))

    def __call__(self, values: Tensor, population: Tensor, *, weights: Numbers | None = None) -> Tensor:
        """Whiten `values` by the mean and variance of `population`, whose members count by their `weights`."""
        weights = _frequency_weights(weights, len(population), "value of the population").to(population)
        population, weights = population[weights > 0], weights[weights > 0]
        if not len(population):
            return torch.zeros_like(values)
        variance = _variance(population, self.ddof, weights)
        variance = variance + self.eps if self.eps_mode == "add" else variance.clamp(min=self.eps)
        # This is values - mean, computed by way of the first member so that equal values give exactly 0.
        centred = values - population[0] + _centre(population, weights)[0]
        return quotient(centred, variance.sqrt())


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
    weights: Numbers | None = None,
) -> Tensor:
    """Return one advantage for each sequence, by comparing its reward with the others in its group, which are usually
    replies to the same prompt: A = (reward - baseline) / (std + eps). Give it the whole batch.

        GRPO          the defaults                             Shao et al., 2024, arXiv:2402.03300
        Dr. GRPO      scale="none"                             Liu et al., 2025, arXiv:2503.20783
        RLOO          baseline="leave_one_out", scale="none"   Ahmadian et al., 2024, arXiv:2402.14740
        REINFORCE++   scale="none", whiten=Whiten()            Hu et al., 2025, arXiv:2501.03262

    baseline: the `mean` of the group's rewards, or `leave_one_out` for the mean of its other members.
    scale: the standard deviation to divide by: `group_std`, `leave_one_out_std`, `batch_std`, or `none`.
    ddof, skip_zero_std: divide a variance by the count minus `ddof`, and divide by 1 where the deviation is 0.
    singleton: a group of one gets an advantage of `zero`, or its `raw` reward.
    whiten: is applied last. It runs over tokens, so it needs `lengths`, each sequence's number of scored tokens.
    weights: how many times each sequence counts in `batch_std` and in whitening. A group's own statistics ignore them.
    """
    require_known("baseline", baseline, ("mean", "leave_one_out"))
    require_known("scale", scale, ("group_std", "leave_one_out_std", "batch_std", "none"))
    require_known("singleton", singleton, ("zero", "raw"))
    require(whiten is None or lengths is not None, "whitening runs over tokens, so it needs `lengths`")
    rewards = _as_float64("rewards", rewards)
    groups = torch.as_tensor(group_ids).cpu()
    check_shape("group_ids", groups, len(rewards), "reward")
    weights = _frequency_weights(weights, len(rewards))

    advantages = torch.zeros_like(rewards)
    batch_variance = _variance(rewards[weights > 0], ddof, weights[weights > 0])
    variance = batch_variance.repeat(len(rewards))  # unless a group sets its own below
    for members in _members_of_each_group(groups):
        group = rewards[members]
        if len(group) == 1:
            advantages[members] = group if singleton == "raw" else 0
            variance[members] = 1
            continue
        advantages[members] = _subtract_baseline(group, baseline)
        if scale == "group_std":
            variance[members] = _variance(group, ddof)
        elif scale == "leave_one_out_std":
            others = [group[members != member] for member in members]
            variance[members] = torch.stack([_variance(other_rewards, ddof) for other_rewards in others])

    if scale != "none":
        divisor = variance.sqrt() + eps
        if skip_zero_std:
            divisor[variance == 0] = 1
        advantages = quotient(advantages, divisor)
    if whiten is None:
        return advantages
    token_counts = torch.as_tensor(lengths, dtype=torch.long).cpu()
    check_shape("lengths", token_counts, len(rewards), "reward")
    population = advantages.repeat_interleave(token_counts)
    return whiten(advantages, population, weights=weights.repeat_interleave(token_counts))


def discounted_returns(
    token_rewards: Sequence[Numbers],
    *,
    gamma: float = 1.0,
    whiten: Whiten | None = None,
    weights: Numbers | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return (advantages, returns) without a critic, given each sequence's reward at each scored token. The return is
    G[t] = reward[t] + gamma * G[t + 1], and the advantage is G itself, whitened if you pass `whiten`.

    With whitening this is REINFORCE++ (Hu et al., 2025, arXiv:2501.03262), and `weights` says how many times each
    sequence counts in its statistics.
    """
    returns = [_discounted_sums(_as_float64("token_rewards", rewards), gamma) for rewards in token_rewards]
    return _whiten_sequences(returns, whiten, weights), returns


def gae(
    token_rewards: Sequence[Numbers],
    values: Sequence[Numbers],
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    lam_returns: float | None = None,
    whiten: Whiten | None = None,
    weights: Numbers | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return (advantages, returns) by generalised advantage estimation (GAE; Schulman et al., 2015, arXiv:1506.02438),
    given each sequence's reward and its critic's value V at each scored token.

        td_error[t] = reward[t] + gamma * V[t + 1] - V[t]
        A[t] = td_error[t] + gamma * lam * A[t + 1]

    V and A are 0 past the end. The returns are V + A before whitening, with `lam_returns` in place of `lam` if given.
    weights: how many times each sequence counts in whitening.
    """
    require(len(token_rewards) == len(values), "token_rewards and values need the same number of sequences")
    if lam_returns is None:
        lam_returns = lam
    advantages, returns = [], []
    for given_rewards, given_values in zip(token_rewards, values, strict=True):
        reward = _as_float64("token_rewards", given_rewards)
        value = _as_float64("values", given_values)
        check_shape("values", value, len(reward))
        td_error = reward - value
        td_error[:-1] += gamma * value[1:]
        advantages.append(_discounted_sums(td_error, gamma * lam))
        returns.append(value + _discounted_sums(td_error, gamma * lam_returns))
    return _whiten_sequences(advantages, whiten, weights), returns


def _as_float64(name: str, values: Numbers) -> Tensor:
    values = torch.as_tensor(values, dtype=torch.float64).detach().cpu()
    require(values.ndim == 1, f"{name} must be a flat list, not of shape {tuple(values.shape)}")
    require(values.isfinite().all(), f"{name} must be finite")
    return values


def _frequency_weights(weights: Numbers | None, count: int, unit: str = "sequence") -> Tensor:
    if weights is None:
        return torch.ones(count, dtype=torch.float64)
    weights = _as_float64("weights", weights)
    check_shape("weights", weights, count, unit)
    require((weights >= 0).all(), "weights cannot be negative")
    return weights


def _members_of_each_group(group_ids: Tensor) -> Sequence[Tensor]:
    _, sizes = group_ids.unique(return_counts=True)
    return group_ids.argsort(stable=True).split(sizes.tolist())


def _subtract_baseline(rewards: Tensor, baseline: str) -> Tensor:
    if baseline == "mean":
        return _centre(rewards)
    # A reward less the mean of the other n - 1 is n / (n - 1) times that reward less the mean of all n.
    return _centre(rewards) * (len(rewards) / (len(rewards) - 1))


def _centre(values: Tensor, weights: Tensor | None = None) -> Tensor:
    # Measured from the first value, equal values give exactly 0, which their rounded mean would not.
    offsets = values - values[:1]
    mean = offsets.mean() if weights is None else (weights * offsets).sum() / weights.sum()
    return offsets - mean


def _variance(values: Tensor, ddof: int, weights: Tensor | None = None) -> Tensor:
    """Return the variance, or 0 if there are no more than `ddof` values. Any weights must be positive."""
    squares = _centre(values, weights).square()
    if weights is None:
        return quotient(squares.sum(), max(len(values) - ddof, 0))
    count = weights.clamp(min=1).sum()
    # For whole-number weights, the divisor is their sum less ddof.
    divisor = quotient(weights.sum(), count) * (count - ddof).clamp(min=0)
    return quotient((weights * squares).sum(), divisor)


def _discounted_sums(values: Tensor, factor: float) -> Tensor:
    """Return the sums given by sums[t] = values[t] + factor * sums[t + 1]."""
    sums = values.tolist()
    for position in reversed(range(len(sums) - 1)):
        sums[position] += factor * sums[position + 1]
    return values.new_tensor(sums)


def _whiten_sequences(sequences: list[Tensor], whiten: Whiten | None, weights: Numbers | None) -> list[Tensor]:
    weights = _frequency_weights(weights, len(sequences))
    if whiten is None or not sequences:
        return sequences
    flat, lengths = torch.cat(sequences), [len(sequence) for sequence in sequences]
    token_weights = weights.repeat_interleave(torch.tensor(lengths))
    return list(whiten(flat, flat, weights=token_weights).split(lengths))
