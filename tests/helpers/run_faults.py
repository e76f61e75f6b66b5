"""Training runs that meet a file fault and are started again. Each must end as an undisturbed run does."""

import json
import os
import pickle
import re
import shutil
from contextlib import chdir, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import runs
import tiny
from command_lines import with_overrides
from file_faults import Fault, Operation, Watched

from isograd.cli import main

STEPS = 3
EXPORTS = ("model", "merged")
_SFT = "sft --data d.jsonl --batch-size 2 --lr 1e-2"
_LORA = f"{_SFT} --lora-rank 2 --lora-targets q_proj --merge-lora --save-every 2"
_GRPO = "grpo --data prompts.jsonl --reward rewards.py:trl_style --max-new-tokens 3 --batch-size 1 --group-size 3"
_GRPO += " --lr 1e-2 --steps-per-rollout 2 --save-every 1 --eval-data prompts.jsonl --eval-every 3"
_READ_BY_SAFETENSORS = [
    Operation("open to read", path) for path in ("model/adapter_model.safetensors", ".isograd-model.draft/part-0.draft")
]
_USERS_FILE = Path("run/model/notes.txt")


@dataclass(frozen=True)
class Scenario:
    """The command that meets the fault, with `flag`, in a folder where `earlier` has run.

    earlier_killed_at: the path at whose first write the earlier run was killed, if it was.
    """

    line: str
    flag: str = ""
    earlier: str | None = None
    earlier_killed_at: str | None = None


SCENARIOS = {
    "sft": Scenario(_SFT),
    "lora": Scenario(_LORA),
    "grpo": Scenario(_GRPO),
    "overwrite": Scenario(f"{_SFT} --seed 2 --save-every 2", "--overwrite", f"{_LORA} --steps {STEPS} --seed 1"),
    "resume after a kill": Scenario(_GRPO, "--resume", f"{_GRPO} --steps {STEPS}", ".isograd-model.draft/isograd.json"),
    "resume for longer": Scenario(_LORA, "--resume", f"{_LORA} --steps 1"),
}


class RunTrials:
    """One scenario, in a folder of its own. `operations` are those of its undisturbed run."""

    def __init__(self, name, folder):
        self._scenario, self._folder = SCENARIOS[name], Path(folder)
        self._line = f"{self._scenario.line} --steps {STEPS}"
        with chdir(self._folder):
            _write_inputs()
            # A run that fails exports the model of its last step. These runs also warm up the process that forks.
            self._whole_exports = []
            for steps in range(1, STEPS + 1):
                self._expected = _run_here(f"{self._scenario.line} --steps {steps}")
                self._whole_exports += [self._expected.get(export) for export in EXPORTS]
            self._prepare_earlier_run()
            self.operations = self._attempt(None).operations
            assert _results() == self._expected

    def _prepare_earlier_run(self):
        scenario = self._scenario
        if scenario.earlier is None:
            return
        self._earlier = _run_here(scenario.earlier)
        self._whole_exports += [self._earlier.get(export) for export in EXPORTS]
        if scenario.earlier_killed_at:
            shutil.rmtree("run")
            undisturbed = _start(scenario.earlier)
            undisturbed.wait()
            paths = [operation.path if operation.name == "write" else None for operation in undisturbed.operations]
            shutil.rmtree("run")
            _start(scenario.earlier, Fault("kill", paths.index(scenario.earlier_killed_at))).wait()
        else:
            _USERS_FILE.write_text("mine")
        shutil.move("run", "earlier")

    def trial(self, fault):
        """Returns whether the fault ended the run."""
        with chdir(self._folder):
            process = self._attempt(fault)
            assert process.struck, "the run ended before the fault"
            with process.explaining_failures():
                self._check_the_end(process, fault)
                self._check_what_is_left()
                if process.code:
                    self._restart()
                self._check_results()
            return process.code != 0

    def _attempt(self, fault):
        shutil.rmtree("run", ignore_errors=True)
        if self._scenario.earlier:
            shutil.copytree("earlier", "run")
        self._first_step = _newest_checkpoint() if self._scenario.flag == "--resume" else 0
        self._newest = [_newest_checkpoint()]
        line = f"{self._line} {self._scenario.flag}"
        process = _start(line, fault, lambda _: self._newest.append(_newest_checkpoint()))
        process.wait()
        self._newest.append(_newest_checkpoint())
        return process

    def _check_the_end(self, process, fault):
        newest = self._newest
        if self._scenario.flag == "--overwrite":
            newest = newest[newest.index(0) :] if 0 in newest else []  # the earlier run's checkpoint is meant to go
        assert newest == sorted(newest), "a finished checkpoint was lost"
        if fault.kills:
            return
        assert "Traceback" not in process.output, "a traceback"
        if process.code:
            assert process.code == 2, f"exit code {process.code}"
            # safetensors gives one reason for every file that it cannot open.
            reason = "No such file" if process.struck in _READ_BY_SAFETENSORS else fault.reason
            assert re.search(f"isograd: error: .*run.*({reason}|{fault.reason})", process.output), "no clear message"
            assert "damaged" not in process.output, "a sound file was called damaged"
        if process.code and fault.kind != "full":
            taken = _steps_taken(process)
            kept = _newest_checkpoint() == self._first_step + taken or _export("model") == self._expected["model"]
            assert kept or not taken, "a step was lost, though there was room for it"

    def _check_what_is_left(self):
        for checkpoint in Path("run").glob("checkpoints/step-*"):
            assert _is_whole(checkpoint), f"{checkpoint} is not whole"
        for export in EXPORTS:
            assert not _export(export) or _export(export) in self._whole_exports, f"{export} is not whole"

    def _restart(self):
        saved = _newest_checkpoint()
        process = _start(f"{self._line} --resume")
        if process.wait() and self._scenario.flag == "--overwrite" and "cannot resume" in process.output:
            assert _export("model") == self._earlier["model"], "a resume was refused, though the earlier run had gone"
            saved, process = 0, _start(f"{self._line} --overwrite")
            process.wait()
        assert process.code == 0, f"the restart failed: {process.output}"
        assert _steps_taken(process) <= STEPS - saved, "the resume did not use the checkpoint"

    def _check_results(self):
        results = _results()
        differing = [name for name in results | self._expected if results.get(name) != self._expected.get(name)]
        assert not differing, f"{differing} differ from those of an undisturbed run"
        if self._scenario.earlier and not self._scenario.earlier_killed_at:
            assert _USERS_FILE.exists(), "the user's file is gone"
        timed = [json.loads(line)["step"] for line in _lines("speed.jsonl")]
        assert timed == sorted(set(timed)), "speed.jsonl has a step twice"
        leftovers = [str(path) for path in Path("run").rglob("*") if "draft" in path.name or ".tmp" in path.name]
        assert not leftovers, f"{leftovers} are left over"
        assert len(list(Path("run").glob("checkpoints/*"))) <= 1, "an older checkpoint is left over"


def _write_inputs():
    with redirect_stderr(StringIO()):
        tiny.save("base", num_hidden_layers=1)
    Path("rewards.py").write_text(runs.REWARDS)
    for name, rows in {"prompts.jsonl": runs.PROMPTS, "d.jsonl": runs.rows_of(tiny.ragged(weights=False))}.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def _command(line):
    return main(with_overrides([*line.split(), "--model", "base", "--output", "run"]))


def _run_here(line):
    shutil.rmtree("run", ignore_errors=True)
    with redirect_stderr(StringIO()) as output:
        assert _command(line) == 0, output.getvalue()
    return _results()


def _start(line, fault=None, before_each=None):
    return Watched(lambda: _command(line), "run", fault, before_each)


def _steps_taken(process):
    """The first thing that a run does after a step is to open losses.jsonl, if it has one, or else speed.jsonl."""
    opened = [x.path for x in process.operations if x.name in ("create", "open to write")]
    return max(opened.count("losses.jsonl"), opened.count("speed.jsonl"))


def _newest_checkpoint():
    names = os.listdir("run/checkpoints") if os.path.isdir("run/checkpoints") else []
    return max((int(name.removeprefix("step-")) for name in names if name.startswith("step-")), default=0)


def _is_whole(checkpoint):
    try:
        json.loads((checkpoint / "state.json").read_text())
        parts = pickle.loads((checkpoint / ".metadata").read_bytes()).storage_data.values()
        return all((checkpoint / part.relative_path).stat().st_size >= part.offset + part.length for part in parts)
    except (OSError, ValueError, EOFError, pickle.UnpicklingError):
        return False


def _export(name):
    return {file: content for file, content in runs.tree(Path("run", name)).items() if file != _USERS_FILE.name}


def _lines(log):
    return Path("run", log).read_text().splitlines() if Path("run", log).exists() else []


def _results():
    """All of the run folder that does not depend on the clock."""
    results = {name: _export(name) for name in EXPORTS}
    results["metrics.jsonl"] = runs.untimed(map(json.loads, _lines("metrics.jsonl")))
    return results | {name: _lines(name) for name in ("samples.jsonl", "config.yaml")}
