"""Reinforcement learning with a critic: a value head on the policy's own last hidden state."""

from isograd.config.methods import PPOConfig
from isograd.losses import ValueLoss
from isograd.train.advantages import with_critic
from isograd.train.objective import aggregation_of, build_objective
from isograd.train.rollouts import INPUTS, Rollouts
from isograd.train.run import Run
from isograd.train.schedule import Draw


def main(config: PPOConfig) -> None:
    run = Run(config)
    policy = build_objective(config, run.encoder, "ppo", ["advantages", "returns", "values", "old_values", *INPUTS])
    loss = policy.loss + ValueLoss(aggregation_of(config, run.encoder), config.value_coef, config.value_clip)
    rollouts = Rollouts(run, config)
    run.load(rollouts.prompts, rollouts.held_out_prompts)

    def play_round(draws: list[Draw]) -> None:
        batches = []
        for episodes in rollouts.collect(draws):
            examples = rollouts.examples(episodes, rollouts.needs(policy.reads) - {"old_logprobs"})
            examples = rollouts.annotate(examples, run.engine, old_logprobs="logprobs", old_values="values")
            batches.append((episodes, with_critic(config, episodes, examples)))
        for episodes, examples in run.passes(batches):
            run.step(examples, loss, rollouts.metrics(episodes), temperature=config.temperature)

    run.train(play_round, rollouts.held_out_reward)
