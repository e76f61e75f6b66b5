"""A step through the server against the same step in process, on the sft workload; and memory over many steps."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ |= {"TINKER_BASE_URL": "http://127.0.0.1:1", "TINKER_TELEMETRY": "0"}
os.environ |= dict.fromkeys(("TINKER_API_KEY", "ISOGRAD_API_KEY"), f"tml-{secrets.token_hex(32)}")

import harness
import psutil
import tinker
import torch
import workloads
from transformers import AutoModelForCausalLM, LlamaConfig

import isograd


@contextmanager
def running_server(model: str, device: str, launcher: Sequence[str] = ()) -> Iterator[tuple[str, psutil.Process, Path]]:
    """Its address, its process and its log."""
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-m", "isograd", "serve", "--model", model, "--state-dir", state, "--port", "0"]
        log = Path(state, "log")
        with log.open("w") as stderr:
            server = subprocess.Popen([*launcher, *command, "--device", device], stderr=stderr)
        try:
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)\n", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield found[1], psutil.Process(server.pid), log
        finally:
            server.terminate()
            server.wait()


@contextmanager
def served(model: str, device: str, rank: int) -> Iterator[tuple[Any, psutil.Process]]:
    with running_server(model, device) as (url, process, _):
        service = tinker.ServiceClient(base_url=url)
        client = service.create_lora_training_client(model, rank=rank, user_metadata={"normalization": "token_mean"})
        yield client.result(), process
        service.close("success").result()


def save_tiny_model(folder: str) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=128, **sizes)).save_pretrained(folder)


def remote_step(client: Any, rows: list[workloads.Row]) -> float:
    data = []
    for row in rows:
        inputs = {"target_tokens": row["input_ids"][1:], "weights": [float(label >= 0) for label in row["labels"][1:]]}
        data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(row["input_ids"][:-1]), loss_fn_inputs=inputs))
    outputs = client.forward_backward(data, "cross_entropy")
    update = client.optim_step(tinker.AdamParams(learning_rate=1e-5, grad_clip_norm=1.0))
    outputs.result()
    return update.result().metrics["grad_norm"]


def speed(args: Any) -> None:
    rows = workloads.records("sft", workloads.gsm8k(args.gsm8k), steps=1)
    model = AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32).to(args.device)
    engine = isograd.Engine(isograd.LanguageModel(model), torch.optim.AdamW(model.parameters(), 1e-5, fused=True))

    def local_step() -> float:
        engine.forward_backward([isograd.Example.from_labels(**row) for row in rows], isograd.losses.named("sft"))
        return engine.optim_step(1.0)["grad_norm"]

    with served(harness.MODEL, args.device, rank=0) as (client, _):
        harness.check_same("the gradient's norm", remote_step(client, rows), local_step(), args.device)
        seconds = harness.take_turns(
            {"in process": local_step, "server": lambda: remote_step(client, rows)}, args.repeats
        )
    for name, values in seconds.items():
        print(f"{name:10} {harness.spread(values)}")
    ratios = [served / local for local, served in zip(*seconds.values(), strict=True)]
    print(f"server / in process, turn by turn: {' '.join(f'{ratio:.3f}' for ratio in ratios)}")


def memory(args: Any) -> None:
    rows = [{"input_ids": list(range(n, 2 * n)), "labels": list(range(n, 2 * n))} for n in (5, 20, 60)]
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        with served(folder, args.device, rank=8) as (client, process):
            for step in range(1, 2001):
                remote_step(client, rows)
                if step % 10 == 0:
                    sampler = client.save_weights_and_get_sampling_client().result()
                    sampler.sample(tinker.ModelInput.from_ints([5]), 2, tinker.SamplingParams(max_tokens=4)).result()
                if step in (100, 500, 1000, 1500, 2000):
                    print(f"step {step}: the server holds {process.memory_info().rss / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    parser = harness.parser(__doc__, repeats=4)
    workloads.add_data_flag(parser)
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    print(harness.versions("tinker"))
    for part in (speed, memory):
        if arguments.only in (None, part.__name__):
            part(arguments)
