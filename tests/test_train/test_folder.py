"""isograd deletes and overwrites only what it wrote, and never what the run reads."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from forking import on_ranks
from runs import RL, command, tree, wait_for_steps, write_files

SFT = "sft --data d.jsonl --batch-size 4 --lr 1e-2"


@pytest.fixture
def cli(cli):
    return write_files(cli)


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "line",
    [
        f"{SFT} --model run/model --lora-rank 2",
        f"{SFT} --model link",
        f"{SFT} --model links",
        pytest.param(f"{SFT} --model run/checkpoints/../model", marks=pytest.mark.slow),
        f"{SFT} --data run/samples.jsonl --ignore-keys reward advantage",
        pytest.param(f"{SFT} --eval-data run/*es.jsonl --ignore-keys reward advantage", marks=pytest.mark.slow),
        pytest.param("distill --data prompts.jsonl --teacher run/model", marks=pytest.mark.slow),
        "grpo --data prompts.jsonl --reward run/model/mine.py:trl_style",
    ],
)
def test_a_run_never_replaces_what_it_reads(cli, line):
    cli.run(f"grpo {RL} --save-every 1")
    shutil.copy("rewards.py", "run/model/mine.py")
    os.symlink("run/model", "link")
    shutil.copytree("run/model", "links", copy_function=lambda file, link: os.symlink(Path(file).absolute(), link))
    before = tree(cli.path / "run")
    assert "this run would replace" in cli.error(f"{line} --output run --overwrite")
    assert tree(cli.path / "run") == before


@pytest.mark.parametrize("flag", ["", "--resume", "--overwrite"])
@pytest.mark.parametrize("file", ["checkpoints/epoch1/a", "merged/a", "model/config.json", "speed.jsonl"])
def test_a_folder_that_is_not_a_runs_is_refused(cli, file, flag):
    put(f"run/{file}")
    error = cli.error(f"{SFT} --output run {flag}")
    assert "did not write" in error and "--resume" not in error
    assert list(tree(cli.path / "run")) == [file]


def test_a_copied_config_does_not_make_a_folder_a_runs(cli):
    cli.run(SFT)
    shutil.copytree("run/model", "other/model")
    shutil.copy("run/config.yaml", "other")
    assert "did not write" in cli.error(f"{SFT} --output other --overwrite")
    put("third/config.yaml", "lr: 1")
    assert "did not write" in cli.error(f"{SFT} --output third --overwrite")


def test_resume_starts_a_run_in_a_new_or_empty_folder(cli):
    os.mkdir("empty")
    assert len(cli.run(f"{SFT} --resume", "empty")) == len(cli.run(f"{SFT} --resume", "new")) == 3


@pytest.mark.parametrize("manifest", [True, False], ids=["with a manifest", "as released"])
def test_the_users_files_in_a_run_folder_stay(cli, manifest):
    cli.run(f"{SFT} --steps 2 --save-every 2")
    if not manifest:
        Path("run/.isograd.json").unlink(missing_ok=True)
    shutil.copytree("run/checkpoints/step-2", "run/checkpoints/step-2-best")
    mine = ["model/README.md", "model/gguf/config.json", "merged/config.json", "samples.jsonl", "tensorboard/a"]
    for file in mine:
        put(f"run/{file}")
    best = tree(cli.path / "run/checkpoints/step-2-best")

    cli.run(f"{SFT} --steps 3 --save-every 2 --resume")
    assert sorted(os.listdir("run/checkpoints")) == ["step-2-best", "step-3"]
    assert "merged, which isograd did not write" in cli.error(
        f"{SFT} --output run --overwrite --lora-rank 2 --merge-lora"
    )
    cli.run(f"{SFT} --overwrite --seed 1")
    assert os.listdir("run/checkpoints") == ["step-2-best"]
    assert tree(cli.path / "run/checkpoints/step-2-best") == best
    assert [Path("run", file).read_text() for file in mine] == ["mine"] * len(mine)
    assert Path("run/model/model.safetensors").exists()


def test_overwriting_leaves_nothing_of_the_earlier_run(cli):
    cli.run(f"grpo {RL} --save-every 1 --lora-rank 2 --merge-lora")
    cli.run(f"{SFT} --overwrite")
    cli.run(SFT, "fresh")
    assert tree(cli.path / "run").keys() == tree(cli.path / "fresh").keys()


def test_a_checkpoint_that_the_user_added_to_stays(cli):
    cli.run(f"{SFT} --steps 2 --save-every 2")
    put("run/checkpoints/step-2/notes.txt")
    cli.run(f"{SFT} --steps 3 --save-every 2 --resume")
    assert Path("run/checkpoints/step-2/notes.txt").exists()
    assert "step-2 holds files that isograd did not write" in cli.error(f"{SFT} --output run --overwrite")


def test_a_run_locks_its_folder_and_a_dead_ones_lock_does_not_block(cli):
    """Not even while a process that its reward forked lives on."""
    cli.write(
        "r.py",
        "import os, time\ndef f(completions, trainer_state):\n"
        "    if trainer_state.global_step == 1 and not os.path.exists('child'):\n"
        "        if not (pid := os.fork()):\n            time.sleep(60)\n            os._exit(0)\n"
        "        open('child', 'w').write(str(pid))\n        time.sleep(60)\n"
        "    return [len(text) for text in completions]",
    )
    line, refusals = "grpo --data prompts.jsonl --reward r.py:f --max-new-tokens 4 --steps 2 --save-every 1", []

    def second_run(processes):
        wait_for_steps(cli, "run", 1)
        while not (Path("child").exists() and Path("child").read_text()):
            time.sleep(0.01)
        refusals.extend(cli.error(f"{line} --output run {flag}") for flag in ("--resume", "--overwrite"))
        processes[0].kill()
        while processes[0].exitcode is None:
            time.sleep(0.01)

    try:
        command(cli, 1, line, "run", second_run)
        assert all(f"another run is using {cli.path}/run" in refusal for refusal in refusals)
        assert len(cli.run(f"{line} --resume")) == 2
    finally:
        os.kill(int(Path("child").read_text()), signal.SIGKILL)


def test_runs_that_start_in_one_second_get_a_folder_each(cli, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda pattern, *_: pattern.replace("%", ""))
    assert on_ranks(1, lambda _: [cli.call(f"{SFT} --steps {steps}") for steps in (1, 2)]) == [[0, 0]]
    assert cli.call("sft --data nowhere.jsonl") == 2
    assert [len(cli.rows(folder / "metrics.jsonl")) for folder in sorted(Path("runs").iterdir())] == [1, 2]
