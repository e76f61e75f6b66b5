"""With no flag given, a kill costs minutes at most, and no earlier run goes before the new one has trained."""

import os
import signal
from concurrent.futures import Future
from pathlib import Path

import pytest
import tiny
import torch
from forking import on_ranks
from runs import RL, digest, saved, tree, untimed, write_files
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemWriter

import isograd
from isograd.runtime import save_clock
from isograd.runtime.save_clock import SaveClock
from isograd.train.saving.checkpoints import Checkpoints

SFT = "sft --data d.jsonl --batch-size 4 --lr 1e-2"
GRPO = "grpo --data prompts.jsonl --reward r.py:f --max-new-tokens 4 --batch-size 1 --group-size 4 --lr 1e-2"


@pytest.fixture
def cli(cli):
    return write_files(cli)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(save_clock, "time", clock := Clock())
    return clock


def checkpoints(run="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def train_slowly(cli, clock, killed_after=None, **options):
    """Each step takes four minutes. Returns the checkpoints that there were after each step but the last."""
    seen = []

    def tick(step):
        seen.append(checkpoints())
        clock.now += 240
        if step.number == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)

    isograd.sft(model=cli.model, data="d.jsonl", batch_size=4, lr=1e-2, output="run", callbacks=[tick], **options)
    return seen[1:]


def test_the_clock_saves_and_its_checkpoint_goes_with_the_end_of_the_run(cli, clock):
    assert train_slowly(cli, clock, steps=9) == [[], [], [3], [3], [3], [6], [6], [6]]
    assert checkpoints() == [] and Path("run/model/config.json").exists()


def test_a_killed_run_goes_on_from_the_clocks_checkpoint(cli, clock):
    on_ranks(1, lambda _: train_slowly(cli, clock, killed_after=8, steps=9), meanwhile=lambda _: None)
    assert checkpoints() == [6]
    resumed = cli.run("sft --resume")
    assert "step 6/9" not in cli.stderr and checkpoints() == []
    assert untimed(resumed) == untimed(cli.run(f"{SFT} --steps 9", "straight"))
    assert digest(cli, "run") == digest(cli, "straight")


def test_the_clock_replaces_no_checkpoint_that_was_asked_for(cli, clock):
    seen = train_slowly(cli, clock, steps=11, save_every=5)
    assert seen == [[], [], [3], [3], [5], [5], [5], [5, 8], [5, 8], [10]]
    assert checkpoints() == [11]


def test_a_disk_that_is_too_small_for_the_clocks_checkpoint_does_not_end_the_run(cli, clock, monkeypatch):
    tries = []

    def write_to_a_full_disk(*_):
        tries.append(clock.now)
        Path("/dev/full").write_bytes(b"x")

    monkeypatch.setattr(FileSystemWriter, "write_data", write_to_a_full_disk)
    with pytest.warns(isograd.Notice, match="No space left.*The run goes on"):
        train_slowly(cli, clock, steps=8)
    assert tries == [720, 1440] and not os.listdir("run/checkpoints") and Path("run/model/config.json").exists()


def test_keep_checkpoints_alone_keeps_those_of_the_clock(cli, clock):
    train_slowly(cli, clock, steps=8, keep_checkpoints=2)
    assert checkpoints() == [6, 8]


@pytest.mark.parametrize("seconds_to_save", [1, 29, 31, 200])
def test_saving_takes_under_a_twentieth_of_the_time(clock, seconds_to_save):
    saves, timer = [], SaveClock()
    while clock.now < 100_000:
        clock.now += 7
        if timer.is_due():
            saves.append(clock.now)
            with timer.saving():
                clock.now += seconds_to_save
            # Only the first save cannot know what it will cost.
            assert len(saves) == 1 or len(saves) * seconds_to_save < 0.05 * clock.now
    assert saves[0] == 602
    assert saves[-1] - saves[-2] <= max(600 + seconds_to_save, 20 * seconds_to_save) + 7


def test_a_wait_for_a_slow_write_in_the_background_puts_off_the_clocks_next_save(cli, clock, monkeypatch):
    starts = []

    class SlowWrite(Future):
        def __init__(self, *_):
            super().__init__()
            self.set_result(None)
            self.ends = clock.now + 1200
            starts.append(clock.now)

        def done(self):
            return clock.now >= self.ends

        def result(self):
            clock.now = max(clock.now, self.ends)

    monkeypatch.setattr(Checkpoints, "_has_room_to_copy", lambda *_: True)
    monkeypatch.setattr(Checkpoints, "_write_in_background", SlowWrite)
    train_slowly(cli, clock, steps=10)
    assert starts == [720, 1920]


@pytest.mark.parametrize("asked_every", [None, 700])
def test_waits_for_the_clocks_writes_take_under_a_twentieth_of_the_time(clock, asked_every):
    timer, written, waited = SaveClock(), 0, 0
    seconds_to_write = 300 if asked_every else 900
    for worked in range(10, 100_000, 10):
        clock.now += 10
        if timer.is_due() or (asked_every and worked % asked_every == 0):
            wait = max(0, written - clock.now)
            with timer.waiting():
                clock.now += wait
            with timer.saving():
                clock.now += 1
            written, waited = clock.now + seconds_to_write, waited + wait
    # The clock learns of a wait only once it is over, so the last one may exceed the share.
    assert 0.04 * clock.now < waited < 0.05 * clock.now + seconds_to_write


def write_reward(cli, body):
    cli.write("r.py", f"def f(completions, trainer_state):\n    return {body}\n")


NO_REWARD = "[None] * len(completions)"


@pytest.mark.parametrize("body", ["completons", NO_REWARD], ids=["a typo", "nothing to train on"])
def test_an_earlier_run_stays_until_the_new_one_has_trained(cli, body):
    cli.run(f"grpo {RL} --steps 1 --save-every 1")
    before = tree(cli.path / "run")
    write_reward(cli, body)
    cli.error(f"{GRPO} --steps 5 --save-every 1 --output run --overwrite")
    assert tree(cli.path / "run") == before


def test_the_run_that_overwrites_keeps_what_it_logged_meanwhile(cli):
    cli.run(f"grpo {RL} --steps 2 --save-every 1")
    write_reward(cli, f"[0, 1, 2, 3] if trainer_state.global_step else {NO_REWARD}")
    rows = cli.run(f"{GRPO} --steps 2 --save-every 1 --overwrite")
    assert untimed(rows) == untimed(cli.run(f"{GRPO} --steps 2 --save-every 1", "fresh"))
    assert cli.rows("run/samples.jsonl") == cli.rows("fresh/samples.jsonl")
    assert digest(cli, "run") == digest(cli, "fresh")


@pytest.mark.parametrize(("steps", "message"), [(2, "no step has trained"), (9, "3 steps in a row")])
def test_a_run_that_trains_nothing_fails_and_writes_no_model(cli, steps, message):
    write_reward(cli, NO_REWARD)
    assert message in cli.error(f"{GRPO} --steps {steps} --save-every 1 --output run")
    assert len(cli.rows("run/metrics.jsonl")) == min(steps, 3)
    assert not Path("run/model").exists() and checkpoints() == []


def test_gradients_that_stop_being_finite_end_the_run_and_its_work_is_kept(cli):
    cli.write(
        "m.py",
        "import os, isograd\ndef f(tokens):\n    broken = os.path.exists('run/speed.jsonl')\n"
        "    return isograd.Term((tokens['logprobs'] * 0).sqrt() if broken else -tokens['logprobs'], tokens)\n",
    )
    assert "its gradient is not finite" in cli.error(f"{SFT} --steps 9 --loss m.py:f --output run")
    assert checkpoints() == [4]
    cli.run(f"{SFT} --steps 1", "one")
    assert torch.equal(saved(cli, "run"), saved(cli, "one"))


def test_steps_with_no_scored_token_move_no_weight_and_end_no_run(cli):
    scored, unscored = ({"input_ids": [3, 4, 5], "weight": weight} for weight in (1, 0))
    line = "sft --batch-size 1 --no-shuffle --lr 1e-2 --weight-decay 0.1 --data"
    rows = cli.run(f"{line} {cli.write('gaps.jsonl', [scored, *[unscored] * 4, scored])}")
    assert [row.get("skipped", 0) for row in rows] == [0, 1, 1, 1, 1, 0]
    cli.run(f"{line} {cli.write('dense.jsonl', [scored] * 2)}", "dense")
    assert torch.equal(saved(cli, "run"), saved(cli, "dense"))


def test_a_users_folders_with_draft_in_their_names_stay(cli):
    cli.run(f"{SFT} --steps 1 --save-every 1")
    mine = [Path("run", name, "notes.txt") for name in ("checkpoints/draft", "model.draft", "model.draft-replaced")]
    for file in mine:
        file.parent.mkdir()
        file.write_text("mine")
    cli.run("sft --resume --steps 2")
    cli.run(f"{SFT} --overwrite")
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_a_run_that_ends_within_a_rollout_keeps_its_last_step(cli):
    cli.run(f"grpo {RL} --steps 3 --steps-per-rollout 4 --save-every 1")
    assert checkpoints() == [3]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("family", "changes"), [("gpt_oss", {}), ("cohere", {"use_qk_norm": True})])
def test_no_bias_or_norm_is_decayed_whatever_its_shape(cli, family, changes, optimizer):
    stock = tiny.model(family, **changes)
    spared = [name for name, _ in stock.named_parameters() if "bias" in name or "norm" in name]
    assert any(stock.get_parameter(name).ndim == 2 for name in spared)
    for name in spared:
        stock.get_parameter(name).data.fill_(1.0)
    stock.save_pretrained("base")
    weights = []
    for decay in (0, 10):
        cli.run(f"{SFT} --model base --steps 1 --optimizer {optimizer} --weight-decay {decay}", f"run{decay}")
        weights.append(load_file(f"run{decay}/model/model.safetensors"))
    moved = {name for name in weights[0] if not torch.equal(weights[0][name], weights[1][name])}
    assert moved.isdisjoint(spared) and "model.layers.0.self_attn.q_proj.weight" in moved


def test_only_work_that_can_exist_counts_towards_compiling(cli, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("compiled"))
    rows = cli.run(f"grpo {RL} --steps 1 --batch-size 1000000000 --max-length 24 --max-new-tokens 100000000")
    assert len(rows) == 1


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_long_run_that_never_has_a_gradient_fails_and_replaces_nothing(cli, monkeypatch, overwrites):
    monkeypatch.setattr("isograd.train.loop._STEPS_THAT_MUST_LEARN", 3)
    if overwrites:
        cli.run(f"grpo {RL} --steps 1")
    before = tree(cli.path / "run")
    write_reward(cli, "[0] * len(completions)")
    said = cli.error(f"{GRPO} --steps 3 --save-every 1 --output run --overwrite")
    assert "no step has had a gradient" in said and ("is untouched" in said) == overwrites
    assert tree(cli.path / "run") == before if overwrites else checkpoints() == [3]
