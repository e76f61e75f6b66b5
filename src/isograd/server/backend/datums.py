"""Turn a client's datum into the engine's example, and the example's outputs into the client's log-probabilities."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from isograd.core.errors import InputError, require, require_known
from isograd.engine.scoring import Outputs
from isograd.sequences.example import UNSCORED, Example
from isograd.server.backend.objectives import ServedLoss
from isograd.server.wire import Datum

# For each input of our losses, these are the clients' names for it.
_INPUTS = {
    "old_logprobs": ("old_logprobs", "logprobs"),
    "advantages": ("advantages",),
    "sampler_logprobs": ("rollout_logprobs",),
    "ref_logprobs": ("ref_logprobs",),
    "teacher_logprobs": ("teacher_logprobs",),
}
_KEYS = ["target_tokens", "labels", "weights", "teacher_weights", "sequence_ratio_mask", *chain(*_INPUTS.values())]


@dataclass(frozen=True)
class PreparedDatum:
    """Holds a datum as the engine's example, with two masks over its targets."""

    example: Example
    in_loss: np.ndarray  # the targets that the loss reads
    watched: np.ndarray  # the other real targets, whose log-probabilities only go back to the client

    def logprobs(self, outputs: Outputs) -> np.ndarray:
        """Return the log-probability of every target, whether the loss reads it or not, and 0 where it is -100."""
        result = np.zeros(self.in_loss.shape, np.float32)
        for mask, name in ((self.in_loss, "logprobs"), (self.watched, "watched")):
            if mask.any():
                result[mask] = outputs[name].cpu().numpy()
        return result


def prepare_datum(datum: Datum, loss: ServedLoss, backward: bool) -> PreparedDatum:
    """Check a datum, decide which of its tokens count, and give it the inputs that this loss reads."""
    arrays = _aligned(datum)
    targets = arrays["target_tokens"]
    inputs = {name: _first_present(arrays, _INPUTS[name]) for name in loss.inputs}
    is_cross_entropy = not inputs and not loss.divergence
    require(targets.ndim == 1 or is_cross_entropy, "only cross_entropy takes several targets for a position")

    valid = targets != UNSCORED
    counted = valid
    if "weights" in arrays:
        counted = valid & (arrays["weights"] != 0)
    elif loss.penalizes_drift and datum.target_spans:
        counted = valid & _sampled_targets(datum, inputs["advantages"])
    elif "advantages" in inputs:
        # With no weights, nothing but its zero advantages marks an RL datum's prompt.
        counted = valid & (inputs["advantages"] != 0)
    inputs |= {"counted": counted, "token_weights": _token_weights(arrays, counted, loss, backward)}

    in_loss = counted
    if loss.masked_sequence_ratio:
        inputs["sequence_ratio_mask"] = valid & (arrays.get("sequence_ratio_mask", counted) != 0)
        if counted.any():
            in_loss = counted | inputs["sequence_ratio_mask"]

    tensors = {name: torch.from_numpy(values[in_loss].astype(np.float64)) for name, values in inputs.items()}
    for name, values in tensors.items():
        clients_name = next((key for key in _INPUTS.get(name, ()) if key in arrays), name)
        require(values.isfinite().all(), f"{clients_name} holds NaN or infinity")

    watched = valid & ~in_loss
    watched_example = Example(datum.input_ids, np.nonzero(watched)[0], targets[watched]) if watched.any() else None
    positions = np.nonzero(in_loss)[0]
    example = Example(datum.input_ids, positions, targets[in_loss], inputs=tensors, watched=watched_example)
    return PreparedDatum(example, in_loss, watched)


def _sampled_targets(datum: Datum, advantages: np.ndarray) -> np.ndarray:
    lengths, is_sampled = zip(*datum.target_spans, strict=True)
    covers_targets = min(lengths) >= 0 and sum(lengths) == len(advantages)
    require(covers_targets, f"the provenance spans cover {sum(lengths)} targets, and the datum has {len(advantages)}")
    sampled = np.repeat(is_sampled, lengths)
    require(not advantages[~sampled].any(), "a token that was not sampled has an advantage other than 0")
    return sampled


def _token_weights(arrays: dict[str, np.ndarray], counted: np.ndarray, loss: ServedLoss, backward: bool) -> np.ndarray:
    weights = arrays.get("weights", np.ones(counted.shape))
    if backward and loss.normalization == "token_mean":
        require(
            (weights[counted] == 1).all(),
            "weights other than 0 and 1 are scaled already, and token_mean would normalise them a second time. "
            "Send a 0/1 mask, or use the normalization 'sum'",
        )
    if "teacher_weights" in arrays:
        require(loss.inner.surrogate.term == "distill_loss", "teacher_weights applies to opd_loss only")
        weights = weights * arrays["teacher_weights"]
    return weights


def _first_present(arrays: dict[str, np.ndarray], keys: tuple[str, ...]) -> np.ndarray:
    for key in keys:
        if key in arrays:
            return arrays[key]
    raise InputError(f"this loss needs {keys[-1]} in loss_fn_inputs")


def _aligned(datum: Datum) -> dict[str, np.ndarray]:
    """Check a datum's arrays, and align them so that index t belongs to the prediction made at position t."""
    for name in datum.arrays:
        require_known("loss_fn_inputs key", name, _KEYS)
    require(datum.arrays.keys() & {"target_tokens", "labels"}, "this loss needs target_tokens in loss_fn_inputs")
    targets = _first_present(datum.arrays, ("target_tokens", "labels"))
    length = len(datum.input_ids)
    require(
        targets.ndim in (1, 2) and len(targets) == length,
        f"the targets have shape {targets.shape} for {length} input tokens",
    )
    for name, values in datum.arrays.items():
        require(values.shape == targets.shape, f"{name} has shape {values.shape}, and the targets {targets.shape}")
        if name in ("weights", "teacher_weights"):
            require(np.isfinite(values).all(), f"{name} holds NaN or infinity")
    # xorl-client sends a list as floats unless it knows the key.
    require((np.abs(targets) < 2**31).all() and (targets == np.round(targets)).all(), "the targets must be token ids")
    arrays = datum.arrays | {"target_tokens": targets.astype(np.int64)}
    if "target_tokens" in datum.arrays:
        return arrays
    # As in xorl, `labels` are unshifted, and so is all that comes with them.
    return {name: values[1:] for name, values in arrays.items()}
