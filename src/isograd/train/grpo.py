"""Reinforcement learning without a critic."""

from isograd.config.methods import GRPOConfig
from isograd.train.advantages import without_critic
from isograd.train.objective import build_objective
from isograd.train.rollouts import INPUTS, Rollouts
from isograd.train.run import Run
from isograd.train.schedule import Draw


def main(config: GRPOConfig) -> None:
    train(Run(config), config)


def train(run: Run, config: GRPOConfig) -> None:
    objective = build_objective(config, run.encoder, "ppo", ["advantages", *INPUTS])
    rollouts = Rollouts(run, config)
    run.load(rollouts.prompts, rollouts.held_out_prompts)

    def play_round(draws: list[Draw]) -> None:
        batches = []
        for episodes in rollouts.collect(draws):
            examples = rollouts.examples(episodes, rollouts.needs(objective.reads))
            batches.append((episodes, without_critic(config, episodes, examples)))
        for episodes, examples in run.passes(batches):
            run.step(examples, objective.loss, rollouts.metrics(episodes), temperature=config.temperature)

    run.train(play_round, rollouts.held_out_reward)
