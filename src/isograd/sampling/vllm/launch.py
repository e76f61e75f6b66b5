"""Start a vLLM server with the flags that a run needs, for --start-vllm, and end it with the run."""

import asyncio
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from isograd.core.errors import InputError, require
from isograd.runs.layout import ADAPTER_CONFIG
from isograd.runtime.files import write_errors
from isograd.runtime.redaction import redact
from isograd.sampling.vllm.connection import Connection
from isograd.sampling.vllm.limits import AdapterShape, Needs
from isograd.sampling.vllm.publisher import PublishedWeights
from isograd.weight_formats.rounding import dtype_name

_LAUNCHED = Path(__file__).with_name("launched")
_POLL_SECONDS = 0.25
_LOG_TAIL_BYTES = 2**16
_LINES_OF_AN_ERROR = 12
# Of a shared GPU's memory: what is left for fragmentation, and the least that is worth starting a server with.
_SPARE_SHARE = 0.05
# vLLM would take these for the description of its own ranks.
_TORCHRUN_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "GROUP_",
    "ROLE_",
    "TORCHELASTIC_",
)


class Placement(NamedTuple):
    """Says where the server runs.

    gpu: its value of CUDA_VISIBLE_DEVICES, or None beside a trainer that uses no GPU.
    memory_share: if the trainer uses that GPU too, the share of its memory that the server takes while it is awake.
    """

    gpu: str | None = None
    memory_share: float | None = None


def place_beside(device: torch.device, bytes_to_come: int) -> Placement:
    """Choose a visible GPU that no rank uses, or else share this one. The trainer will grow by `bytes_to_come`."""
    if device.type != "cuda":
        return Placement()
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    used = range(local_ranks) if local_ranks > 1 else [device.index]
    if spare := [index for index in range(count) if index not in used]:
        return Placement(names[spare[0]])

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = (free - bytes_to_come) / total - _SPARE_SHARE
    require(
        share > _SPARE_SHARE,
        "the trainer leaves no memory for vLLM on its GPU. Make another GPU visible, or train an adapter (--lora-rank)",
    )
    return Placement(names[device.index], round(share, 2))


def find_executable(name: str) -> str:
    """Return the absolute path of the program that --start-vllm names."""
    path = shutil.which(os.path.expanduser(name))
    if path is None:
        raise InputError(f"--start-vllm: {name} is no program that can be run. Give the path of vLLM's bin/vllm")
    return os.path.abspath(path)


def serve_arguments(
    needs: Needs, weights: PublishedWeights, dtype: torch.dtype, placement: Placement, remote_code: bool
) -> list[str]:
    """Return what must follow `vllm serve` for this run, apart from the address."""
    assert weights.folder is not None
    model, flags = str(weights.folder), []
    if weights.adapter_name:
        stored = json.loads((weights.folder / ADAPTER_CONFIG).read_bytes())
        model = stored["base_model_name_or_path"]
        if revision := stored.get("revision"):
            flags += ["--revision", revision, "--tokenizer-revision", revision]
        adapter = AdapterShape.read(weights.folder)
        flags += ["--enable-lora", "--max-lora-rank", str(adapter.max_lora_rank)]
        if "embed_tokens" in adapter.modules:
            flags += ["--lora-target-modules", *adapter.modules]
        if "experts" in adapter.modules:
            flags.append("--enable-mixed-moe-lora-format")
    if needs.settings.record_supports:
        flags.append("--return-sampling-mask")
    if weights.route_layers:
        flags.append("--enable-return-routed-experts")
    if placement.memory_share:
        flags += ["--enable-sleep-mode", "--gpu-memory-utilization", str(placement.memory_share)]
    if remote_code:
        flags.append("--trust-remote-code")
    length = max(needs.longest_sequence, len(weights.probe) + 1)
    flags += ["--dtype", dtype_name(dtype), "--max-model-len", str(length)]
    return [model, "--logprobs-mode", "processed_logprobs", "--generation-config", "vllm", *flags]


class VLLMProcess:
    """Runs a vLLM server on loopback, behind a key that only this run knows. Its output goes to `log`."""

    def __init__(self, executable: str, log: Path, timeout: float) -> None:
        self._executable, self._log, self._timeout = executable, log, timeout
        self._key, self._reservation = secrets.token_urlsafe(32), _reserved_port()
        self._port = self._reservation.getsockname()[1]
        self.connection = Connection(f"http://127.0.0.1:{self._port}", timeout, self._key)
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._log_start = 0  # what comes before is from earlier attempts

    def start(self, arguments: list[str], needs: Needs, gpu: str | None) -> None:
        """Start `vllm serve` with these arguments. It has a session of its own, so Ctrl-C lets it finish the step."""
        address = ["--host", "127.0.0.1", "--port", str(self._port), "--middleware", "isograd_key.RequireKey"]
        supervisor = [sys.executable, "-I", str(_LAUNCHED / "supervisor.py"), str(os.getpid())]
        with write_errors(self._log), self._log.open("ab") as log:
            self._log_start = log.tell()
            self._log.touch()  # its silence counts from now
            self._supervisor = subprocess.Popen(
                [*supervisor, self._executable, "serve", *arguments, *address],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=self._environment(needs, gpu),
                start_new_session=True,
            )

    def _environment(self, needs: Needs, gpu: str | None) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN_VARIABLES)}
        settings = needs.settings
        own = {
            "VLLM_API_KEY": self._key,
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if needs.lora_rank else "0",
            # An agent's requests may add stop strings of their own.
            "VLLM_MAX_STOP_STRINGS": str(len(settings.stop_strings) + 16),
            "VLLM_MAX_STOP_TOKEN_IDS": str(len(settings.stop_tokens or ()) + 128),
            # It listens on loopback alone, and sends no statistics to its makers.
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_LAUNCHED), inherited.get("PYTHONPATH")])),
        }
        return inherited | own | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})

    async def wait_until_ready(self, raise_if_hopeless: Callable[[], None]) -> None:
        """Wait until the server answers. A large model takes long to load, so only a silent log times out."""
        while not await self.connection.answers():
            raise_if_hopeless()
            require(
                time.time() - self._log.stat().st_mtime < self._timeout,
                f"vLLM has not started, and {self._log} has been silent for {self._timeout:g} s. Read it, or raise "
                "--sampler-timeout",
            )
            await asyncio.sleep(_POLL_SECONDS)

    def raise_if_dead(self) -> None:
        """If the server has ended, raise an error that quotes the cause from its log."""
        if self._supervisor is None or self._supervisor.poll() is None:
            return
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - _LOG_TAIL_BYTES, self._log_start))
            lines = log.read().decode(errors="replace").splitlines()
        # The engine's own error comes long before the end, which only says that the engine has failed.
        errors = [line for line in lines if "Error:" in line or "error:" in line]
        shown = "".join(f"\n  {line[:300]}" for line in (errors or lines)[-_LINES_OF_AN_ERROR:])
        code = self._supervisor.returncode
        output = f"{self._log} has all its output:{redact(shown)}" if shown else "It wrote nothing"
        raise InputError(f"vLLM has ended with the exit code {code}. {output}")

    def close(self) -> None:
        """End the server and its workers, and wait until they are gone."""
        if self._supervisor is not None:
            self._supervisor.terminate()
            self._supervisor.wait()
        self._reservation.close()


def _reserved_port() -> socket.socket:
    """Hold a free port without listening. The system gives it to no other program, but vLLM can still bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
