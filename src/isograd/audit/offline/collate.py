"""Turn a micro-batch of rows into the tensors that a step is given. docs/audit.md lists their keys."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from isograd.audit.offline.probes import MicroBatch, Probe
from isograd.audit.offline.reference import token_logprobs
from isograd.audit.offline.rows import Row
from isograd.audit.offline.tiny_model import PAD_ID, Family

Tensors = dict[str, Tensor]
IGNORE_INDEX = -100


def collate(rows: MicroBatch, probe: Probe, batch_kind: str, family: Family) -> Tensors:
    """Return the tensors of one of `probe`'s micro-batches, in the layout that `--batches` names."""
    if batch_kind == "packed":
        return _packed_batch(rows)
    if batch_kind == "policy":
        return _policy_batch(rows, probe, family)
    if batch_kind == "preference":
        return _preference_batch(rows, probe, family)
    return _padded_batch(rows, probe)


def _padded_batch(rows: MicroBatch, probe: Probe) -> Tensors:
    input_ids = _pad_right([torch.tensor(row.ids) for row in rows], PAD_ID, probe.extra_padding)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != PAD_ID).long(),
        "labels": _pad_right([_labels(row) for row in rows], IGNORE_INDEX, probe.extra_padding),
    }


def _packed_batch(rows: MicroBatch) -> Tensors:
    """Pack the rows into tensors of shape [1, total length]."""
    return {
        "input_ids": torch.cat([torch.tensor(row.ids) for row in rows]).unsqueeze(0),
        "labels": torch.cat([_labels(row) for row in rows]).unsqueeze(0),
        "position_ids": torch.cat([torch.arange(len(row.ids)) for row in rows]).unsqueeze(0),
    }


def _policy_batch(rows: MicroBatch, probe: Probe, family: Family) -> Tensors:
    batch = _padded_batch(rows, probe)
    mask = batch["labels"][:, 1:] != IGNORE_INDEX  # [rows, length - 1]

    def masked(logprobs: list[Tensor]) -> Tensor:
        return torch.where(mask, _pad_right(logprobs, 0, probe.extra_padding), probe.masked_value)

    return batch | {
        "mask": mask,
        "advantages": torch.tensor([row.advantage for row in rows]),
        "old_logprobs": masked([_old_logprobs(row, family) for row in rows]),
        "ref_logprobs": masked([_ref_logprobs(row, probe, family) for row in rows]),
    }


def _preference_batch(chosen: MicroBatch, probe: Probe, family: Family) -> Tensors:
    rejected = tuple(row.rejected() for row in chosen)
    batch = {}
    for side, rows in (("chosen", chosen), ("rejected", rejected)):
        for name, tensor in _padded_batch(rows, probe).items():
            batch[f"{side}_{name}"] = tensor
        batch[f"ref_{side}_logps"] = torch.stack([_ref_reply_logprob(row, probe, family) for row in rows])
    return batch


def _old_logprobs(row: Row, family: Family) -> Tensor:
    """Return the model's own log-probabilities, so that every importance ratio is 1 and none is clipped."""
    return token_logprobs(family, row.ids).detach().float()


def _ref_logprobs(row: Row, probe: Probe, family: Family) -> Tensor:
    """Return the model's own log-probabilities plus a fixed offset for each token, so that a KL term is not 0."""
    offsets = torch.cos(torch.tensor(row.ids[1:], dtype=torch.float32))
    return _old_logprobs(row, family) + (0.2 + probe.reference_shift) * offsets


def _ref_reply_logprob(row: Row, probe: Probe, family: Family) -> Tensor:
    shifted_positions = [position - 1 for position in row.scored]
    return _ref_logprobs(row, probe, family)[shifted_positions].sum()


def _labels(row: Row) -> Tensor:
    return torch.tensor([token if position in row.labelled else IGNORE_INDEX for position, token in enumerate(row.ids)])


def _pad_right(sequences: list[Tensor], value: float, extra: int) -> Tensor:
    """Stack the sequences into a tensor of shape [sequences, longest + extra]."""
    padded = pad_sequence(sequences, batch_first=True, padding_value=value)
    return pad(padded, (0, extra), value=value)
