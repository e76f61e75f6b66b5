"""Check `isograd serve`, driven by the Tinker SDK over loopback."""

import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from checks.gpu.report import Result
from checks.gpu.setting import Check, Setting, needs, reference, scalar_error
from isograd import Example

T = TypeVar("T")


def checks(setting: Setting) -> Iterator[Check]:
    """Yield the check, or skip it if the packages of the `server` extra are missing."""
    needs("fastapi", "uvicorn", "tinker")
    yield "LoRA and full training", partial(trains_and_samples, setting)


def trains_and_samples(setting: Setting) -> Iterator[Result]:
    """Check the server's gradient and its samples, in the default dtype."""
    model, batch = setting.saved_model("qwen3"), setting.batch()
    _, gradient = reference(setting.model("qwen3").to(setting.device), batch)
    key = f"tml-{secrets.token_hex(32)}"  # the server runs in this process, so no process list shows it
    arguments = ["--model", model, "--device", setting.device.type, "--state-dir", str(setting.folder / "state")]
    grad_norm, gap = _while_serving([*arguments, "--api-key", key], partial(_client, model, batch, key))
    dtype = "bfloat16" if setting.on_gpu else "float32"
    yield scalar_error("the gradient's norm", grad_norm, float(gradient.norm()), dtype)
    yield Result.at_most("mean gap between the sampler's and the trainer's log-probabilities", gap, 0.05)


def _client(model: str, batch: list[Example], key: str, url: str) -> tuple[float, float]:
    """Return the gradient's norm in full training, and the gap between sampler and trainer after one step of LoRA."""
    from serving import datum, step, tinker  # it switches the SDK's telemetry off

    service = tinker.ServiceClient(base_url=url, api_key=key)
    try:
        data = [datum(example, weights=1) for example in batch]
        options: dict[str, Any] = {"seed": 0, "user_metadata": {"normalization": "token_mean"}}
        full = service.create_lora_training_client(model, rank=0, **options).result()
        _, metrics = step(full, [data[:1], data[1:]], learning_rate=0)

        lora = service.create_lora_training_client(model, rank=2, **options).result()
        step(lora, [data], learning_rate=0.02, eps=1e-8)
        sampler, prompt = lora.save_weights_and_get_sampling_client().result(), data[0].model_input
        (sample,) = sampler.sample(prompt, 1, tinker.SamplingParams(max_tokens=4, seed=0)).result().sequences
        sampled = Example.from_completion(prompt.to_ints(), sample.tokens)
        (output,) = lora.forward([datum(sampled, weights=1)], "cross_entropy").result().loss_fn_outputs
        gaps = output["logprobs"].to_numpy()[sampled.positions] - np.array(sample.logprobs)
        return metrics["grad_norm"], float(np.abs(gaps).mean())
    finally:
        service.close("success").result(timeout=60)


def _while_serving(arguments: list[str], client: Callable[[str], T]) -> T:
    """Run the server on this thread, as the command line does, until `client` has finished on another thread."""
    import httpx

    from isograd import cli

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url, has_stopped = f"http://127.0.0.1:{port}", threading.Event()

    def drive() -> T:
        while not has_stopped.wait(0.1):
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/health", trust_env=False)
                break
        else:
            raise RuntimeError("the server stopped before it answered")
        try:
            return client(url)
        finally:
            # Keep interrupting the server, since Python loses an interrupt inside a finaliser or just before a wait.
            while not has_stopped.wait(0.5):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, signal.default_int_handler)  # on SIGINT the server would end the whole process
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(drive)
        try:
            cli.main(["serve", "--port", str(port), *arguments])
        finally:
            has_stopped.set()
        return outcome.result()
