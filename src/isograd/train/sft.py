"""Supervised fine-tuning."""

from isograd.config.methods import SFTConfig
from isograd.data.sets import Examples
from isograd.train.objective import build_objective
from isograd.train.run import Metrics, Run
from isograd.train.schedule import Draw


def main(config: SFTConfig) -> None:
    run = Run(config)
    loss = build_objective(config, run.encoder, "sft").loss
    records = Examples(config, run.encoder, "supervised")
    held_out = Examples(config, run.encoder, "supervised", held_out=True)
    run.load(records, held_out)

    def play_round(draws: list[Draw]) -> None:
        for draw in draws:
            run.step([example for index in draw.indices for example in records[index]], loss)

    def evaluate() -> Metrics:
        return run.engine.evaluate([example for record in held_out for example in record], loss)

    run.train(play_round, evaluate)
