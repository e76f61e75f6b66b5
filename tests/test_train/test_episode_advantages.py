"""Baselines, returns and GAE range over whole episodes."""

from types import SimpleNamespace

import episodes
import pytest
import tiny
import torch
from runs import write_files

from isograd import Engine, Example, LanguageModel
from isograd.config.options.online import GRPOConfig, PPOConfig
from isograd.core.ranks import Ranks
from isograd.rollout.source import Batch
from isograd.train.inputs import Inputs
from isograd.train.methods.registry import METHODS

# Two branches, of which the first has the first and the last call. Then one call, and then none.
CALLS = [[([3, 4], [5, 6]), ([3, 9], [10]), ([3, 4, 5, 6, 7], [8, 11])], [([3, 4], [12])], []]
REWARDS = [1.0, 0.0, 5.0]


@pytest.fixture
def prepared(cli):
    write_files(cli)

    def prepare(config_class, model=None, **options):
        config = config_class(
            model=str(cli.model), data="prompts.jsonl", reward="rewards.py:trl_style", output="run", **options
        ).resolved()
        method = METHODS[config.method](config, Inputs(config, {}, Ranks(), cli.path / "run"))
        played = [SimpleNamespace(reward=reward, group=0, prompt=SimpleNamespace(weight=1.0)) for reward in REWARDS]
        batch = Batch([Example.from_calls(calls) for calls in CALLS], episodes=played)
        return method.prepare(batch, SimpleNamespace(engine=model and Engine(model))).examples

    return prepare


def advantages(examples):
    return [example.inputs["advantages"].tolist() for example in examples]


def test_the_baseline_counts_each_episode_once(prepared):
    assert advantages(prepared(GRPOConfig, scale="none")) == [pytest.approx([-1] * 5), pytest.approx([-2]), []]


def test_returns_are_discounted_across_calls(prepared):
    examples = prepared(GRPOConfig, advantage="return", gamma=0.5)
    assert advantages(examples) == [[1 / 16, 1 / 8, 1 / 4, 1 / 2, 1], [0], []]


def test_gae_takes_the_next_value_from_the_next_call(prepared):
    stock = tiny.model(dtype=torch.float64)
    model = LanguageModel(stock, value_head=tiny.value_head(stock))
    torch.nn.init.normal_(model.value_head.weight)
    hidden = episodes.at_written_tokens(stock, CALLS[0], lambda out: out.hidden_states[-1], output_hidden_states=True)
    values = [*model.value_head(hidden)[:, 0].tolist(), 0]
    errors = [(t == 4) + 0.9 * values[t + 1] - values[t] for t in range(5)]
    right = [sum((0.9 * 0.8) ** k * error for k, error in enumerate(errors[t:])) for t in range(5)]
    examples = prepared(PPOConfig, model, gamma=0.9, lam=0.8, whiten=False)
    assert advantages(examples)[0] == pytest.approx(right, rel=1e-10)
