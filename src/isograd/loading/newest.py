"""Making sure that the `model` of a run folder is that of the run's last step."""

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
    """Refuse a run folder whose `model` is from before the run's last steps."""
    run, model = Path(name).expanduser(), Path(model_in(name))
    if model != run / "model":
        return
    step, taken, checkpoint = record_of(name).step, steps_taken(run), latest_checkpoint(run)
    if step is not None:
        is_newest = step >= taken
    elif checkpoint and checkpoint.name == f"step-{taken}":  # a model of run format 1 does not know its step
        is_newest = _holds_weights_of(checkpoint, model)
    else:  # such a run could go on only from a checkpoint
        is_newest = not checkpoint or (run_options(run) or {}).get("steps") == taken
    newest = f", or give isograd export {checkpoint}" if checkpoint else ""
    require(
        is_newest,
        f"the run in {name} went on to step {taken} after it wrote its model. Finish it with --resume{newest}. For "
        f"the earlier weights, name {model}",
    )


def _holds_weights_of(checkpoint: Path, model: Path) -> bool:
    """Whether the checkpoint's smallest trained weight is in the model, whose files name their weights otherwise."""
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
