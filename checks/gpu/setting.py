"""Provide what all groups of checks share: the device, the models, the batch and the reference gradient."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import formulas
import numpy as np
import tiny
import torch
from torch import Tensor

from checks.gpu.report import Result
from isograd import Example

# A check is a name, and a function that yields its results.
Check = tuple[str, Callable[[], Iterator[Result]]]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# The largest relative error allowed in a loss or a gradient's norm.
SCALAR_LIMITS = {"float32": 1e-5, "bfloat16": 2e-2}


class Skip(Exception):
    """Signals that a check does not apply on this machine."""


def needs(*modules: str) -> None:
    """Skip the check if an optional package is missing."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise Skip(f"needs {', '.join(missing)}")


@dataclass(frozen=True)
class Setting:
    """Holds a group's device and its folder for files. `tiny` asks for the smallest sizes that take every code path."""

    device: torch.device
    tiny: bool
    folder: Path

    @property
    def on_gpu(self) -> bool:
        """Return whether the device is a GPU."""
        return self.device.type == "cuda"

    def needs_gpu(self) -> None:
        """Skip the check on a CPU."""
        if not self.on_gpu:
            raise Skip("needs a GPU")

    def model(self, family: str, **changes: Any) -> Any:
        """Build a random model on the CPU. All families have the same heads, so that they share compiled kernels."""
        sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
        if self.tiny:
            sizes = {"num_hidden_layers": 1, "initializer_range": 0.1}
        elif family == "gemma2":
            sizes |= {"sliding_window": 200, "query_pre_attn_scalar": 64, "attn_logit_softcapping": 2.0}
        return tiny.model(family, **sizes | {"max_position_embeddings": 8192} | changes)

    def saved_model(self, family: str) -> str:
        """Save a random model and a tokenizer, and return their folder."""
        folder = self.folder / family
        self.model(family).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return str(folder)

    def batch(self) -> list[Example]:
        """Return a batch of very uneven sequences, of which some share a prompt."""
        random = np.random.default_rng(0)
        prompt_length, lengths = (6, [1, 9, 3]) if self.tiny else (300, [1, 700, 45, 130, 1100, 7])

        def ids(count: int) -> np.ndarray:
            return random.integers(3, tiny.VOCABULARY, count)

        shared = ids(prompt_length)
        return [
            Example.from_completion(ids(2) if index % 3 == 2 else shared, ids(n)) for index, n in enumerate(lengths)
        ]


def reference(stock: Any, batch: list[Example], dtype: torch.dtype = torch.float32) -> tuple[float, Tensor]:
    """Return the SFT loss and its gradient as stock transformers computes them, one sequence at a time."""
    with torch.autocast(stock.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        loss = formulas.aggregate([-formulas.logprobs(stock, example) for example in batch], batch)
    return float(loss.detach()), formulas.gradient(loss, stock).cpu()


def scalar_error(name: str, seen: float, right: float, dtype: str) -> Result:
    """Compare a loss or a gradient's norm with its reference, under the limit for that dtype."""
    return Result.at_most(f"error of {name}", abs(seen / right - 1), SCALAR_LIMITS[dtype])


def extra_bytes(work: Callable[[], Any]) -> int:
    """Return the GPU's peak memory during `work`, above what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
