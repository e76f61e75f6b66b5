"""A run or a server meets a file fault, and is started again. benchmarks/faults.py draws many more."""

import os
import random

import pytest
import run_faults
import server_faults
from file_faults import SUPPORTED, Fault, Operation, Watched, possible_faults
from run_faults import RunTrials
from server_faults import ServerTrials

from isograd.runtime import files as atomic
from isograd.train.saving import checkpoints

pytestmark = pytest.mark.skipif(not SUPPORTED, reason="faults are injected through Linux's seccomp")

# Moments that are easy to get wrong: the kind of fault, and the last operation with this name and path.
DELICATE = {
    "sft": [("enospc", "create", ".isograd.lock"), ("kill", "write", ".isograd.draft")],
    "lora": [("kill", "rmdir", "checkpoints/.isograd-step.draft"), ("eio", "open to read", "checkpoints/step-2")],
    "overwrite": [
        ("kill", "write", ".isograd-config.yaml.draft"),
        ("kill", "rename", "model"),
        ("eio", "rmdir", ".isograd-merged.draft"),
    ],
    "resume after a kill": [("eio", "open to read", ".isograd.json"), ("eio", "open to read", "metrics.jsonl")],
    "resume for longer": [("eio", "open to read", "checkpoints/step-1/.metadata")],
    "serve an adapter": [
        ("kill", "rename", "checkpoints/client/external_weights/c.files"),
        ("kill", "rename", "checkpoints/client/external_weights/c.safetensors"),
        ("kill", "rename", "checkpoints/client/external_weights/d.safetensors"),
    ],
}


def at_last(trials, kind, name, path):
    return Fault(kind, max(at for at, x in enumerate(trials.operations) if x == Operation(name, path)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*run_faults.SCENARIOS, *server_faults.SCENARIOS])
def test_a_restart_ends_as_if_undisturbed(tmp_path, name):
    trials = (RunTrials if name in run_faults.SCENARIOS else ServerTrials)(name, tmp_path)
    drawn = random.Random(name).sample(possible_faults(trials.operations), 3)
    for fault in [*drawn, *(at_last(trials, *moment) for moment in DELICATE.get(name, ()))]:
        trials.trial(fault)


def test_the_trials_catch_a_checkpoint_that_is_not_synced(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "sync", lambda _: None)
    trials = RunTrials("lora", tmp_path)
    with pytest.raises(AssertionError, match="step-2 is not whole"):
        trials.trial(at_last(trials, "power", "write", "metrics.jsonl"))


@pytest.mark.slow
def test_the_trials_catch_a_checkpoint_that_is_written_in_place(tmp_path, monkeypatch):
    trials = RunTrials("lora", tmp_path)
    monkeypatch.setattr(checkpoints, "DRAFT", "step-2")
    with pytest.raises(AssertionError, match="step-2 is not whole"):
        trials.trial(
            Fault("kill", trials.operations.index(Operation("write", "checkpoints/.isograd-step.draft/__0_0.distcp")))
        )


@pytest.mark.parametrize(
    ("kind", "code", "left"),
    [
        ("kill", -9, "synced later ha"),
        ("power", -9, "synced "),
        ("full", 2, "synced later ha"),
        ("enospc", 1, "synced later last"),
        ("eio", 1, "synced later last"),
    ],
)
def test_each_kind_of_fault(tmp_path, kind, code, left):
    def write():
        failures = 0
        with open(tmp_path / "file", "wb", buffering=0) as file:
            file.write(b"synced ")
            os.fsync(file)
            for text in (b"later ", b"half", b"last"):
                try:
                    file.write(text)
                except OSError:
                    failures += 1
        return failures

    assert Watched(write, tmp_path, Fault(kind, 4)).wait() == code
    assert (tmp_path / "file").read_text() == left
