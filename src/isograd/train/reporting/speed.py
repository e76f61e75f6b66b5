"""Measure how fast a step ran. Unlike its metrics, this depends on how the batch is cut, so it has its own log."""

import resource
import sys

import torch

from isograd.engine.engine import Engine


def _peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib


def speed_metrics(row: dict[str, float], update_time: float, engine: Engine) -> dict[str, float]:
    """Return a row of speed.jsonl. `other_time` covers the rewards and the passes of the reference or old policy."""
    ranks = engine.ranks
    shares = ranks.gather((*engine.take_token_counts(), _peak_mib(engine.model.device)))
    asked, computed, peaks = zip(*shares, strict=True)
    sample_time = row.get("sample_time", 0.0)
    return {
        "step": row["step"],
        "tokens_per_second": row["tokens"] / row["step_time"],
        "sample_time": sample_time,
        "update_time": update_time,
        "other_time": row["step_time"] - sample_time - update_time,
        "computed_tokens": sum(computed) // ranks.context_size,
        "prefix_saved_frac": 1 - sum(computed) / sum(asked) if sum(asked) else 0.0,
        "peak_memory_mib": max(peaks),
    }
