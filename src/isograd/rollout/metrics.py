"""Compute the metrics of a batch's episodes. Each episode counts with its record's weight, as it does in the loss."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from math import comb
from statistics import fmean

from isograd.rollout.episode import Episode
from isograd.rollout.source import Metrics


def reward_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Return the mean reward and the mean of each score, over the episodes that have one."""
    metrics = weighted_mean("reward", [(e, e.reward) for e in episodes if e.reward is not None])
    for name in dict.fromkeys(name for episode in episodes for name in episode.scores):
        metrics |= weighted_mean(f"reward/{name}", [(e, e.scores[name]) for e in episodes if name in e.scores])
    return metrics


def episode_metrics(episodes: Sequence[Episode], has_turns: bool, count_failed: bool) -> Metrics:
    """Return how long the episodes were and how they ended. Failed ones enter the means only with `count_failed`."""
    counted = [episode for episode in episodes if count_failed or not episode.failure]
    unrewarded = [(e, e.is_judged and e.reward is None and not e.failure) for e in counted]
    metrics = weighted_mean("unrewarded_frac", unrewarded) if any(value for _, value in unrewarded) else {}
    metrics |= weighted_mean("reply_length", [(e, len(e.completion_ids)) for e in counted])
    metrics |= weighted_mean("truncated_frac", [(e, e.is_truncated) for e in counted])
    if has_turns or any(episode.failure for episode in episodes):
        metrics |= weighted_mean("failed_frac", [(e, e.failure is not None) for e in episodes])
    if has_turns:
        metrics |= weighted_mean("turns", [(e, len(e.calls)) for e in counted])
        metrics |= weighted_mean("tool_calls", [(e, e.outcome.tool_calls) for e in counted if e.outcome])
        metrics |= weighted_mean("tool_errors", [(e, e.outcome.tool_errors) for e in counted if e.outcome])
    return metrics


def entropy_metric(episodes: Sequence[Episode]) -> Metrics:
    """Return minus the mean log-probability of the sampled tokens, a free estimate of the sampler's entropy."""
    calls = [(episode, call) for episode in episodes if not episode.failure for call in episode.calls]
    return weighted_mean("sampled_entropy", [(e, -logprob) for e, call in calls for logprob in call.sample.logprobs])


def groups_of(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """Split episodes into groups, one for each prompt."""
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]


def has_signal(group: Sequence[Episode]) -> bool:
    """Return whether any two rewards in a group differ."""
    return len({episode.reward for episode in group} - {None}) > 1


def no_signal_metric(episodes: Sequence[Episode]) -> Metrics:
    """Return the share of groups whose rewards are all the same. Failed episodes are left out."""
    groups = groups_of([episode for episode in episodes if not episode.failure])
    return weighted_mean("no_signal_frac", [(group[0], not has_signal(group)) for group in groups])


def pass_metrics(episodes: Sequence[Episode], samples: int, pass_reward: float) -> Metrics:
    """Return pass@k, the chance that at least one of k replies passes, for k = 1, 2, 4, ... and `samples`."""
    groups = groups_of([episode for episode in episodes if not episode.is_excused])
    metrics: Metrics = {}
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        chances = [(group[0], pass_chance(group, k, pass_reward)) for group in groups]
        metrics |= weighted_mean(f"pass@{k}", chances) | means_by_source(f"pass@{k}", chances)
    return metrics


def pass_chance(group: Sequence[Episode], k: int, pass_reward: float) -> float:
    """Estimate pass@k from n episodes with c passes, as 1 - C(n - c, k) / C(n, k). One with no reward does not pass.

    The estimate is unbiased. If excused episodes have left fewer than k, it is that for those that are left.
    """
    k = min(k, len(group))
    misses = sum(episode.reward is None or episode.reward < pass_reward for episode in group)
    return 1 - comb(misses, k) / comb(len(group), k)


def means_by_source(name: str, values: Sequence[tuple[Episode, float]]) -> Metrics:
    """Return `by/SOURCE/name`, the mean over each source's own episodes."""
    by_source = defaultdict(list)
    for episode, value in values:
        if episode.prompt.source:
            by_source[episode.prompt.source].append((episode, value))
    metrics: Metrics = {}
    for source in sorted(by_source):
        metrics |= weighted_mean(f"by/{source}/{name}", by_source[source])
    return metrics


def weighted_mean(name: str, values: Sequence[tuple[Episode, float]]) -> Metrics:
    """Return `{name: mean}`, weighted by the episodes' records. The result is empty if no weight is above 0."""
    weights = [episode.prompt.weight for episode, _ in values]
    return {name: fmean([value for _, value in values], weights)} if any(weights) else {}
