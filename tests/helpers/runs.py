"""Small data sets for whole training runs, and reading what a run wrote."""

import hashlib
import time

import tiny
import torch
from forking import on_ranks
from safetensors.torch import load_file

REWARDS = """
def trl_style(prompts, completions, target, log_metric, **kwargs):
    log_metric("calls", 1)
    return [sum(c.count(letter) for letter in t) / 3 for c, t in zip(completions, target)]

def token_sum(completion_ids, **kwargs):
    return [sum(ids) / 100 for ids in completion_ids]

def verl_style(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": sum(solution_str.count(letter) for letter in ground_truth) / 3, "length": len(solution_str)}
"""


LETTERS = "abcdefghijklmnopqrstuvwxyz"


PROMPTS = [
    {"prompt": text, "target": LETTERS, "reward_model": {"ground_truth": LETTERS}}
    for text in ("Go:", "Go on, say more:", "X")
]


RL = "--data prompts.jsonl --reward rewards.py:trl_style --max-new-tokens 24 --no-shuffle --stop-tokens 60 61 62"


PAIRS = [{"prompt": "Say: " * n, "chosen": "yes " * (7 - 2 * n), "rejected": "no" * n} for n in (1, 2, 3)]


def rows_of(examples):
    rows = []
    for e in examples:
        labels = torch.full((len(e.input_ids),), -100)
        labels[e.positions + 1] = torch.tensor(e.targets)
        rows.append(
            {"input_ids": e.input_ids.tolist(), "labels": labels.tolist(), "weight": e.weight, "group_id": e.group}
        )
    return rows


TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def write_files(cli):
    cli.write("rewards.py", REWARDS)
    cli.write("prompts.jsonl", PROMPTS)
    cli.write("pairs.jsonl", PAIRS)
    cli.write("d.jsonl", rows_of(tiny.ragged()))
    return cli


def command(cli, size, line, output, meanwhile=None):
    """Each rank's exit code, or its message if that is 2."""
    return on_ranks(size, lambda _: cli.call(f"{line} --output {output}") and cli.stderr, meanwhile)


def untimed(rows):
    return [{name: value for name, value in row.items() if not name.endswith("_time")} for row in rows]


def without_logprobs(episodes):
    """The episodes without their log-probabilities, whose last digit depends on what was sampled beside them."""
    return [row | {"calls": [call | {"logprobs": None} for call in row["calls"]]} for row in episodes]


def saved(cli, output):
    """The exported weights, as one vector."""
    files = (cli.path / output / "model").glob("*.safetensors")
    weights = {name: weight for file in files for name, weight in load_file(file).items()}
    return torch.cat([weights[name].flatten().double() for name in sorted(weights)])


def digest(cli, output):
    return hashlib.sha256(
        b"".join(file.read_bytes() for file in sorted((cli.path / output / "model").iterdir()))
    ).hexdigest()


def wait_for_steps(cli, output, count):
    log, deadline = cli.path / output / "metrics.jsonl", time.monotonic() + 120
    while not (log.exists() and log.read_text().count("\n") >= count):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def tree(folder):
    """Every file under a folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
