"""Decide what an episode with no reward counts as. Leaving it out would favour a policy that fails at hard tasks."""

from collections.abc import Sequence

from isograd.core.errors import notify
from isograd.rollout.episode import Episode
from isograd.rollout.metrics import means_by_source, reward_metrics, weighted_mean
from isograd.rollout.source import Metrics

Scores = Sequence[float | None]  # one for each episode, and None where it is missing


class MissingRewards:
    """Supplies stand-ins for the rewards that episodes did not get, in training and in evaluation.

    stated: the value of --missing-reward.
    names: the names of the reward functions, and of the environment or the agent.
    player: the name of the environment or the agent, if there is one.
    """

    def __init__(self, stated: float | None, names: Sequence[str], player: str | None) -> None:
        self._stated, self._names, self._player = stated, names, player
        self._can_be_negative: set[str | None] = set()  # names of scores, and None for the total

    def _note_negatives(self, episodes: Sequence[Episode]) -> None:
        """Remember which scores can be negative. A later evaluation may lack exactly the ones that would be."""
        for episode in episodes:
            scores = {None: episode.reward or 0.0} | episode.scores
            self._can_be_negative |= {name for name, score in scores.items() if score < 0}

    def fill_in(self, episodes: Sequence[Episode]) -> None:
        """Give a reward to those training episodes that lack one through the policy's own doing.

        An agent that a limit stopped gets the stated reward, or else one that is no better than any other of the
        batch. An episode for which every reward returned None gets the stated reward, if there is one. A failed
        episode gets none, since its sandbox or its network may be to blame.
        """
        self._note_negatives(episodes)
        played = [episode for episode in episodes if not episode.failure]
        seen = [score for score in self._scores(played, self._player) if score is not None]
        lowest = min(0.0, *seen) if seen else None
        stand_in = lowest if self._stated is None else self._stated
        for episode in played:
            if episode.has_lost_reward and self._player and stand_in is not None:
                episode.scores[self._player] = stand_in
                episode.reward = (episode.reward or 0.0) + stand_in
            elif episode.reward is None:
                episode.reward = self._stated

    def held_out_means(self, episodes: Sequence[Episode]) -> Metrics:
        """Return `reward`, also by source, and each `reward/NAME`. Each covers all the episodes, or else is absent.

        A metric that a reward function logs itself has no known scale, so it is absent if an episode has no reward.
        """
        self._note_negatives(episodes)
        metrics = self._mean_over_all(None, episodes, self._totals(episodes))
        for name in self._names:
            scores = self._scores(episodes, name)
            is_scored = [score is not None for score in scores]
            if any(is_scored):
                metrics |= self._mean_over_all(name, episodes, scores)
            if any(is_scored) and not all(is_scored):
                metrics |= weighted_mean(f"scored_frac/{name}", list(zip(episodes, is_scored, strict=True)))
        if any(episode.reward is None and episode.prompt.weight for episode in episodes):
            return metrics
        scored = {"reward", *(f"reward/{name}" for name in self._names)}
        return metrics | {name: value for name, value in reward_metrics(episodes).items() if name not in scored}

    def _totals(self, episodes: Sequence[Episode]) -> Scores:
        """Return each episode's reward. If an agent's own was lost and --reward gave one, add the stand-in to it."""
        own_scores = self._scores(episodes, self._player)
        if self._stated is None and all(score is None for score in own_scores):
            return [episode.reward for episode in episodes]  # this agent leaves the scoring to --reward
        stand_in = self._held_out_stand_in(self._player, own_scores)
        totals = []
        for episode in episodes:
            total = episode.reward
            if episode.has_lost_reward and total is not None:
                total = None if stand_in is None else total + stand_in
            totals.append(total)
        return totals

    def _mean_over_all(self, name: str | None, episodes: Sequence[Episode], scores: Scores) -> Metrics:
        """Return the mean of a score, with a stand-in for each missing one. With no stand-in, warn and give no mean."""
        metric, stand_in = f"reward/{name}" if name else "reward", self._held_out_stand_in(name, scores)
        values = []
        for episode, score in zip(episodes, scores, strict=True):
            if score is not None:
                values.append((episode, score))
            elif stand_in is not None:
                values.append((episode, stand_in))
            elif episode.prompt.weight:
                notify(
                    f"an evaluation gives no mean for {metric}: some episodes have no such score, and on its scale 0 "
                    "may be a good one. Say what they count as, with --missing-reward"
                )
                return {}
        return weighted_mean(metric, values) | ({} if name else means_by_source(metric, values))

    def _held_out_stand_in(self, name: str | None, scores: Scores) -> float | None:
        """Return the stated reward, or else 0 if that is a bad score: some are above it, and none has been below.

        The lowest score would not do. Evaluations are compared with each other, and one in which only the easy tasks
        were finished has a high lowest score.
        """
        if self._stated is not None:
            return self._stated
        is_bad = name not in self._can_be_negative and any(score and score > 0 for score in scores)
        return 0.0 if is_bad else None

    @staticmethod
    def _scores(episodes: Sequence[Episode], name: str | None) -> Scores:
        return [episode.scores.get(name) if name else None for episode in episodes]
