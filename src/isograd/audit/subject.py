"""The tensors that a step is given, and the float64 reference."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isograd.audit.probes import Piece, Probe, Row, Unit
from isograd.audit.tiny import tiny_model

Tensors = dict[str, Tensor]


@cache
def _exact_model(family: str) -> Any:
    return copy.deepcopy(tiny_model(family)).double()


@cache
@torch.enable_grad()
def _logprobs(family: str, ids: tuple[int, ...]) -> Tensor:
    """Of each token after the first: the stock model, in float64, on this sequence alone."""
    logits = _exact_model(family)(input_ids=torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


@cache
@torch.enable_grad()
def cross_entropy(family: str, unit: Unit) -> tuple[float, Tensor]:
    """One token's loss and its gradient."""
    row, place = unit
    loss = -_logprobs(family, row.ids)[place - 1]
    grads = torch.autograd.grad(
        loss, list(_exact_model(family).parameters()), retain_graph=True, materialize_grads=True
    )
    return loss.item(), torch.cat([grad.flatten() for grad in grads])


def micro_batch(piece: Piece, probe: Probe, kind: str, family: str) -> Tensors:
    if kind == "packed":
        return _packed(piece)
    if kind == "preference":
        batch: Tensors = {}
        for side, rows in (("chosen", piece), ("rejected", tuple(row.rejected() for row in piece))):
            batch |= {f"{side}_{name}": x for name, x in _padded(rows, probe.padding).items()}
            sums = [_reference(row, probe, family)[[place - 1 for place in row.targets]].sum() for row in rows]
            batch[f"ref_{side}_logps"] = torch.stack(sums)
        return batch
    batch = _padded(piece, probe.padding)
    if kind == "policy":
        mask = batch["mask"] = batch["labels"][:, 1:] != -100
        batch["advantages"] = torch.tensor([row.advantage for row in piece])
        old = [_logprobs(family, row.ids).detach().float() for row in piece]
        for name, rows in (("old_logprobs", old), ("ref_logprobs", [_reference(row, probe, family) for row in piece])):  # type: ignore[assignment]
            batch[name] = torch.where(mask, _pad(rows, 0, probe.padding), probe.under_mask)
    return batch


def _reference(row: Row, probe: Probe, family: str) -> Tensor:
    offsets = torch.cos(torch.tensor(row.ids[1:], dtype=torch.float32))
    return _logprobs(family, row.ids).detach().float() + (0.2 + probe.reference_shift) * offsets


def _labels(row: Row) -> Tensor:
    return torch.tensor([token if place in row.labelled else -100 for place, token in enumerate(row.ids)])


def _pad(rows: Any, value: float, more: int) -> Tensor:
    return torch.nn.functional.pad(pad_sequence(rows, batch_first=True, padding_value=value), (0, more), value=value)


def _padded(rows: Piece, more: int) -> Tensors:
    input_ids = _pad([torch.tensor(row.ids) for row in rows], 0, more)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != 0).long(),
        "labels": _pad(list(map(_labels, rows)), -100, more),
    }


def _packed(rows: Piece) -> Tensors:
    return {
        "input_ids": torch.tensor([[token for row in rows for token in row.ids]]),
        "labels": torch.cat(list(map(_labels, rows)))[None],
        "position_ids": torch.cat([torch.arange(len(row.ids)) for row in rows])[None],
    }
