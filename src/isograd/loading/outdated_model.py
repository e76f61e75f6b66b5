"""Check that the `model` in a run folder is from the run's last step."""

import pickle
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from isograd.core.errors import require
from isograd.runs.reader import latest_checkpoint, model_in, run_options, steps_taken
from isograd.runs.result_record import record_of
from isograd.weight_formats.distributed_checkpoint import CheckpointReader


def require_newest(name: str) -> None:
    """Raise an error if `name` is a run folder whose `model` was written before the run's last step."""
    run, model = Path(name).expanduser(), Path(model_in(name))
    if model != run / "model":
        return
    step, taken, checkpoint = record_of(name).step, steps_taken(run), latest_checkpoint(run)
    if step is not None:
        is_newest = step >= taken
    elif checkpoint and checkpoint.name == f"step-{taken}":  # an old model does not record its step
        is_newest = _holds_weights_of(checkpoint, model)
    else:  # an old run could continue only from a checkpoint
        is_newest = not checkpoint or (run_options(run) or {}).get("steps") == taken
    other_fix = f", or give isograd export {checkpoint}" if checkpoint else ""
    require(
        is_newest,
        f"the run in {name} went on to step {taken} after it wrote its model. Finish it with --resume{other_fix}. "
        f"For the earlier weights, name {model}",
    )


def _holds_weights_of(checkpoint: Path, model: Path) -> bool:
    """Return whether the model holds the checkpoint's smallest trained weight. Names differ, so values are compared."""
    try:
        reader = CheckpointReader(checkpoint)
        trained = {key: entry for key, entry in reader.tensors.items() if key.startswith("weights/")}
        key = min(trained, key=lambda key: ("value_head" in key, trained[key].numel()))
        weights = {key: torch.empty_like(trained[key], device="cpu")}
        with warnings.catch_warnings(action="ignore"):  # that torch.distributed is not in use
            dcp.load(weights, storage_reader=reader, no_dist=True)
    except (OSError, ValueError, pickle.UnpicklingError, dcp.CheckpointException):
        return False
    stored = (tensor for file in model.glob("*.safetensors") for tensor in load_file(file).values())
    weight = weights[key]
    return any(tensor.shape == weight.shape and torch.equal(tensor, weight.to(tensor.dtype)) for tensor in stored)
