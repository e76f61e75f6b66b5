"""Turn ordinary padded tensors into the `Tokens` that a loss needs, for a training loop of your own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from isograd.core.errors import InputError, require, require_known
from isograd.core.tokens import Tokens, require_no_grad
from isograd.engine.scoring import Scorer
from isograd.head.options import SOFTMAX_OUTPUTS, HeadOptions
from isograd.models.language_model import LanguageModel
from isograd.sequences.example import Example


def score(
    model: LanguageModel,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    outputs: Sequence[str] = ("logprobs",),
    temperature: float = 1.0,
    seq_weights: Tensor | None = None,
    group_ids: Tensor | None = None,
    paired: bool = False,
    **inputs: Tensor,
) -> Tokens:
    """Run the model on a padded micro-batch, and return the `Tokens` that a loss needs, with their gradient.

    input_ids, labels, attention_mask: [rows, length], padded on either side. Labels are unshifted, -100
        where unscored, as in transformers.
    outputs: any of `logprobs`, `logsumexp`, `entropies` and `router_logits`.
    inputs: such as `advantages`. Each is [rows, length], aligned with `labels`, or [rows]. Values at
        unscored positions are never read. Inputs keep their gradient as they do in `Tokens`.
    """
    require(isinstance(model, LanguageModel), "wrap the model first, once: LanguageModel(model)")
    require(input_ids.ndim == 2 and len(input_ids), "input_ids needs shape (rows, length), with a row at least")
    for name in outputs:
        require_known("output", name, (*SOFTMAX_OUTPUTS, "router_logits"))
    if attention_mask is None:
        attention_mask = torch.ones_like(input_ids)
    padded, per_row = tuple(input_ids.shape), (len(input_ids),)
    _check_shapes({"labels": labels, "attention_mask": attention_mask}, padded)
    _check_shapes({"seq_weights": seq_weights, "group_ids": group_ids}, per_row)
    _check_shapes(inputs, padded, per_row)
    require_no_grad("seq_weights", seq_weights, "They enter denominators: detach them, or use token_weights")
    require(not paired or len(input_ids) % 2 == 0, "paired rows alternate chosen, rejected: their number is even")

    examples = []
    for row, is_real in enumerate(attention_mask.bool().cpu()):
        weight = 1.0 if seq_weights is None else float(seq_weights[row])
        group = None if group_ids is None else int(group_ids[row])
        example = Example.from_labels(input_ids[row].cpu()[is_real], labels[row].cpu()[is_real], weight, group)
        model.check(example)
        row_inputs = {name: _at_scored_tokens(values[row].cpu(), is_real, example) for name, values in inputs.items()}
        examples.append(replace(example, inputs=row_inputs))  # `with_inputs` would not keep their gradient
    unit_size = 2 if paired else 1
    units = [tuple(examples[start : start + unit_size]) for start in range(0, len(examples), unit_size)]

    names = tuple(name for name in outputs if name != "router_logits") or ("logprobs",)
    scorer = Scorer(model, HeadOptions(names, temperature, dtype=model.dtype), routing="router_logits" in outputs)
    if not any(len(ids) for unit in units for ids in scorer.ids_to_run(unit)):
        return scorer.placeholders(units)
    tokens, _ = scorer.run(units)
    return tokens


def _check_shapes(tensors: Mapping[str, Tensor | None], *allowed: tuple[int, ...]) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape not in allowed:
            raise InputError(f"{name} has shape {tuple(tensor.shape)}, not {' or '.join(map(str, allowed))}")


def _at_scored_tokens(values: Tensor, is_real: Tensor, example: Example) -> Tensor:
    """Return one value for each scored token, given one for the whole row or one for each padded position."""
    if values.ndim == 0:
        return values.expand(len(example.targets))
    return values[is_real][example.positions + 1]  # aligned with the labels, which are unshifted
