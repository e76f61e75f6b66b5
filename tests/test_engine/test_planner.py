"""The memory plan, at the sizes of real models, and what it takes to be free."""

import pytest
import tiny
import torch
from scarcity import notices, run_out_in
from transformers import AutoModelForCausalLM, Qwen3Config

from isograd import Engine, Example, InputError, LanguageModel, losses
from isograd.core.ranks import Ranks
from isograd.engine.memory import budget, free
from isograd.engine.memory.footprint import ModelSize, Workload
from isograd.engine.memory.plan import make_plan

GIB, MIB = 2**30, 2**20


@pytest.fixture(scope="module")
def lora_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**sizes))
    return Workload(ModelSize.of(model).with_lora(model, 16, None), "cuda", torch.bfloat16)


@pytest.mark.parametrize(
    ("free", "longest", "options", "budgets", "checkpointing"),
    [
        (140, 8192, {}, [8192], False),
        (79, 8192, {}, [8192], True),
        (79, 8192, {"context_size": 2}, range(4096, 8192), False),
        (79, 500, {}, range(4096, 8192), False),
        (24, 500, {}, range(2048, 8193), True),  # without, micro-batches would be too small to be quick
        (24, 500, {"activation_checkpointing": False}, range(500, 2048), False),
        (140, 500, {"activation_checkpointing": True}, [8192], True),
        (79, 500, {"micro_batch_tokens": 50000}, [50000], False),
        (8, 500, {}, [500], True),  # nothing fits
    ],
)
def test_the_plan_for_an_8b_model(lora_8b, free, longest, options, budgets, checkpointing):
    plan = make_plan(lora_8b, free * GIB, longest, **options)
    assert plan.micro_batch_tokens in budgets and plan.activation_checkpointing == checkpointing


def test_an_engine_plans_again_for_a_longer_sequence(monkeypatch):
    model = LanguageModel(tiny.model(num_hidden_layers=8))
    engine = Engine(model, torch.optim.AdamW(model.parameters()))
    room = int(Workload.of(model, engine.optimizer).footprint(280, model.activation_checkpointing).total / 0.9)
    monkeypatch.setattr(budget, "free_bytes", lambda *_: room)
    seen = []
    for length in (20, 10, 500):
        with notices() as said:
            engine.forward_backward([Example.from_completion([3], [4] * length)], losses.named("sft"))
        seen.append((len(said), engine.micro_batch_tokens < 300, model.activation_checkpointing))
    assert seen == [(1, True, False), (0, True, False), (1, True, True)]


def test_a_runs_plan_holds_until_a_call_is_longer_than_it_foresaw(monkeypatch):
    model = LanguageModel(tiny.model(num_hidden_layers=8))
    engine = Engine(model, torch.optim.AdamW(model.parameters()))
    engine.budget.follow(make_plan(Workload.of(model, engine.optimizer, False), GIB, 100))
    room = int(Workload.of(model, engine.optimizer).footprint(280, model.activation_checkpointing).total / 0.9)
    monkeypatch.setattr(budget, "free_bytes", lambda *_: room)
    seen = []
    for lengths in ([99, 99, 99], [5, 500]):
        episode = Example.from_calls([([3 + call], [4] * length) for call, length in enumerate(lengths)])
        with notices() as said:
            engine.forward_backward([episode], losses.named("sft"))
        seen.append((len(said), engine.micro_batch_tokens < 1024, model.activation_checkpointing))
    assert seen == [(0, False, False), (1, True, True)]


def test_a_budget_that_is_assigned_later_is_left_alone():
    model = LanguageModel(tiny.model())
    engine = Engine(model, torch.optim.AdamW(model.parameters()))
    engine.budget.tokens = engine.budget.given_tokens = 4096
    with notices() as said:
        engine.forward_backward(tiny.ragged(), losses.named("sft"))
    assert (engine.micro_batch_tokens, said) == (4096, [])


def test_a_batch_that_fails_leaves_no_plan_behind(monkeypatch):
    model = LanguageModel(tiny.model())
    engine = Engine(model, torch.optim.AdamW(model.parameters()))
    monkeypatch.setattr(budget, "free_bytes", lambda *_: 0)
    run_out_in(model.stock.model.norm, lambda _: True)
    with notices() as said, pytest.raises(InputError, match="does not fit"):
        engine.forward_backward([Example.from_completion([3], [4] * 50)], losses.named("sft"))
    assert "with activation checkpointing" in said[0]
    assert (engine.micro_batch_tokens, model.activation_checkpointing) == (1024, False)


@pytest.mark.parametrize(
    ("line", "folder", "names", "unlimited"),
    [
        ("0::/job/task", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "4:memory:/job/task",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**62,
        ),
    ],
)
def test_the_ranks_of_a_machine_share_the_tightest_cgroup(tmp_path, monkeypatch, line, folder, names, unlimited):
    (tmp_path / "own").write_text(f"3:cpuset:/\n{line}\n")
    for name, limit in (("job", 100 * MIB), ("job/task", unlimited)):
        (cgroup := tmp_path / folder / name).mkdir(parents=True)
        (cgroup / names[0]).write_text(f"{limit}\n")
        (cgroup / names[1]).write_text(f"{70 * MIB}\n")
        (cgroup / "memory.stat").write_text(f"anon 5\n{names[2]} {10 * MIB}\n")
    monkeypatch.setattr(free, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(free, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free.free_bytes(torch.device("cpu"), Ranks()) == 20 * MIB
