"""What a loss sees: the scored tokens of whole sequences, flat."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from isograd.core.errors import InputError, require

# Constants of the step. Left attached, `old_logprobs=logprobs` would cancel the policy gradient.
_CONSTANTS = {
    "advantages",
    "old_logprobs",
    "old_values",
    "ref_logprobs",
    "returns",
    "sampler_logprobs",
    "teacher_logprobs",
}


def widen(values: Tensor) -> Tensor:
    """At least float32: bfloat16 cannot count past 256."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def check_shape(name: str, values: Tensor, count: int, unit: str = "scored token") -> None:
    if not isinstance(values, Tensor) or values.shape != (count,):
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{name} needs one value per {unit}, shape ({count},), but got {found}")


class Tokens:
    """The scored tokens of some whole sequences. `tokens["logprobs"]` has one value per token.

    lengths: scored tokens in each sequence; 0 is allowed.
    seq_weights: per sequence; they enter numerators and denominators. Weight 0 counts nowhere.
    token_weights: per token; they enter numerators only.
    group_ids: per sequence, for `group_mean_token_mean`.
    paired: sequences 2j and 2j + 1 are the chosen and the rejected side of one example.
    routing: every token of the same sequences, prompts too, with `router_logits` [tokens, layers, experts].
    """

    def __init__(
        self,
        lengths: Sequence[int] | Tensor,
        *,
        seq_weights: Sequence[float] | Tensor | None = None,
        token_weights: Tensor | None = None,
        group_ids: Sequence[int] | Tensor | None = None,
        paired: bool = False,
        routing: "Tokens | None" = None,
        **inputs: Tensor,
    ) -> None:
        device = next((x.device for x in inputs.values() if isinstance(x, Tensor)), None)
        self.lengths = torch.as_tensor(lengths, dtype=torch.long, device=device)
        self.seq_index = torch.repeat_interleave(self.lengths)
        device, count = self.lengths.device, len(self.lengths)
        seq_weights = [1.0] * count if seq_weights is None else seq_weights
        self.seq_weights = torch.as_tensor(seq_weights, dtype=torch.float64, device=device)
        check_shape("seq_weights", self.seq_weights, count, "sequence")
        usable = self.seq_weights.isfinite() & (self.seq_weights >= 0)
        require(usable.all(), "seq_weights must be finite and not negative")
        self.group_ids = None if group_ids is None else torch.as_tensor(group_ids, device=device)
        if self.group_ids is not None:
            check_shape("group_ids", self.group_ids, count, "sequence")
        self.paired = paired
        if paired:
            same = torch.equal(self.seq_weights[0::2], self.seq_weights[1::2])
            require(same, "pairs need an even number of sequences, and the same weight on both sides")
        self.token_weights = None if token_weights is None else self._admit("token_weights", token_weights)
        self._inputs = {name: self._admit(name, values) for name, values in inputs.items()}
        # Terms over views of the same name share a denominator.
        self.name, self.masked = "scored", False
        self.scored = self.lengths[self.seq_weights > 0].sum()
        self._routing = routing and routing._view(name="routed", scored=self.scored)
        self.reads: set[str] = set()  # tells the engine which model outputs to compute

    def _admit(self, name: str, values: Tensor) -> Tensor:
        counted = self.spread(self.seq_weights > 0)
        if name == "router_logits":
            fits = values.ndim == 3 and len(values) == len(counted)
            require(fits, f"router_logits needs shape ({len(counted)}, layers, experts), not {values.shape}")
            counted = counted[:, None, None]
        else:
            check_shape(name, values, len(counted))
        # Select, never multiply: a NaN in a sequence of weight 0 must reach neither value nor gradient.
        return torch.where(counted, widen(values.detach() if name in _CONSTANTS else values), 0)

    def _view(self, **changes: object) -> Self:
        view = copy.copy(self)
        vars(view).update(changes)
        return view

    def __contains__(self, name: str) -> bool:
        return name in self._inputs

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._inputs:
            raise InputError(f"the loss needs the input {name!r}, but has only: {', '.join(self._inputs)}")
        self.reads.add(name)
        return self._inputs[name]

    @property
    def routing(self) -> "Tokens":
        if self._routing is None:
            raise InputError("the loss needs `router_logits`, which only a mixture-of-experts model gives")
        return self._routing

    def with_inputs(self, **inputs: Tensor) -> Self:
        return self._view(_inputs=self._inputs | {name: self._admit(name, x) for name, x in inputs.items()})

    def where(self, keep: Tensor, name: str) -> Self:
        """Only the tokens to `keep`. The rest leave the counts too, so the view needs a name of its own."""
        check_shape("keep", keep, len(self.seq_index))
        require(keep.dtype == torch.bool, "keep must be a boolean mask")
        seq_index = self.seq_index[keep]
        return self._view(
            name=f"{self.name}, {name}",
            masked=True,
            seq_index=seq_index,
            lengths=torch.bincount(seq_index, minlength=len(self.lengths)),
            token_weights=None if self.token_weights is None else self.token_weights[keep],
            _inputs={key: values[keep] for key, values in self._inputs.items()},
        )

    def spread(self, values: Tensor) -> Tensor:
        """[sequences] -> [tokens]"""
        check_shape("spread", values, len(self.lengths), "sequence")
        return values[self.seq_index]

    def seq_sum(self, values: Tensor) -> Tensor:
        """[tokens] -> [sequences], in float64, since losses take differences of these long sums."""
        check_shape("seq_sum", values, len(self.seq_index))
        return torch.zeros_like(self.seq_weights).index_add(0, self.seq_index, values.double())

    def seq_mean(self, values: Tensor) -> Tensor:
        """[tokens] -> [sequences]; 0 for an empty sequence."""
        return self.seq_sum(values) / self.lengths.clamp(min=1)
