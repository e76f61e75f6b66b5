"""Supervised fine-tuning."""

from isograd.config.methods import SFTConfig
from isograd.data.sets import load_examples
from isograd.train.objective import build_objective
from isograd.train.run import Metrics, Run
from isograd.train.schedule import Draw


def main(config: SFTConfig) -> None:
    run = Run(config)
    loss = build_objective(config, run.encoder, "sft").loss
    records = load_examples(config.data, run.encoder, run.encoder.supervised)
    held_out = load_examples(config.eval_data, run.encoder, run.encoder.supervised) if config.eval_data else []
    run.load(len(records))

    def play_round(draws: list[Draw]) -> None:
        for draw in draws:
            run.step([example for index in draw.indices for example in records[index]], loss)

    def evaluate() -> Metrics:
        return run.engine.evaluate([example for record in held_out for example in record], loss)

    run.train(play_round, evaluate)
