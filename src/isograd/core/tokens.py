"""Define what a loss sees: the scored tokens of whole sequences, in flat tensors."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from isograd.core.errors import InputError, require

# Inputs that never carry gradient. Left attached, `old_logprobs=logprobs` would cancel the policy gradient.
CONSTANT_INPUTS = {
    "advantages",
    "old_logprobs",
    "old_values",
    "ref_logprobs",
    "returns",
    "sampler_logprobs",
    "teacher_logprobs",
}


def upcast(values: Tensor) -> Tensor:
    """Convert values to float32, unless they are float64. Sums need that: bfloat16 cannot count past 256."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def check_shape(name: str, values: Tensor, count: int, unit: str = "scored token") -> None:
    """Raise `InputError` unless `values` is a tensor of shape (count,)."""
    if not isinstance(values, Tensor) or values.shape != (count,):
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{name} needs one value per {unit}, shape ({count},), but got {found}")


def require_no_grad(name: str, values: object, fix: str = "Pass it detached") -> None:
    """Raise `InputError` if `values`, or an item of that list, carries a gradient that would be lost."""
    items = values if isinstance(values, list | tuple) else [values]
    if torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in items):
        raise InputError(f"{name} requires grad, but no gradient would reach it here. {fix}")


def _accelerator_of(*values: object) -> torch.device | None:
    """Return the device of the first tensor that is not on the CPU, if there is one."""
    return next((x.device for x in values if isinstance(x, Tensor) and not x.is_cpu), None)


class Tokens:
    """Holds the scored tokens of some whole sequences, for a loss. `tokens["logprobs"]` has one value per token.

    lengths: scored tokens in each sequence; 0 is allowed.
    seq_weights: per sequence; they enter numerators and denominators. Weight 0 counts nowhere.
    token_weights: per token; they enter numerators only.
    group_ids: per sequence, for `group_mean_token_mean`.
    group_weights: per sequence, and equal within a group: how many groups it counts as there. By default 1.
    paired: sequences 2j and 2j + 1 are the chosen and the rejected side of one example.
    routing: every token of the same sequences, prompts too, with `router_logits` [tokens, layers, experts].
    tags: per sequence, any names under which the ledger also reports the loss of those sequences alone, as `TAG/loss`.
    inputs: one value per token each. They keep their gradient, as `token_weights` do, except for the constants of a
        step: `advantages`, `returns`, `old_values`, and the old, ref, sampler and teacher `_logprobs`.
    """

    def __init__(
        self,
        lengths: Sequence[int] | Tensor,
        *,
        seq_weights: Sequence[float] | Tensor | None = None,
        token_weights: Tensor | None = None,
        group_ids: Sequence[int] | Tensor | None = None,
        group_weights: Sequence[float] | Tensor | None = None,
        paired: bool = False,
        routing: "Tokens | None" = None,
        tags: Sequence[Sequence[str]] = (),
        **inputs: Tensor,
    ) -> None:
        device = _accelerator_of(*inputs.values(), token_weights, lengths)
        self.lengths = torch.as_tensor(lengths, dtype=torch.long, device=device)
        self.seq_index = torch.repeat_interleave(self.lengths)  # for each token, the number of its sequence

        self.seq_weights = self._sequence_weights("seq_weights", seq_weights)
        self.group_weights = self._sequence_weights("group_weights", group_weights)
        self.group_ids = None if group_ids is None else self._per_sequence("group_ids", group_ids)
        require(not tags or len(tags) == len(self.lengths), "tags needs a list of names for each sequence")
        self.tags = tags if any(tags) else ()
        self.paired = paired
        if paired:
            same = torch.equal(self.seq_weights[0::2], self.seq_weights[1::2])
            require(same, "pairs need an even number of sequences, and the same weight on both sides")

        self.token_weights: Tensor | None = None
        # False where a token's own loss is multiplied by 0, so that a loss can mask it before an exp overflows.
        self.active = torch.ones_like(self.seq_index, dtype=torch.bool)
        if token_weights is not None:
            self._set_token_weights(token_weights)
        self._inputs = {name: self._per_token(name, values) for name, values in inputs.items()}

        self.name = "scored"  # terms over views of the same name share a denominator
        self.identity = object()  # shared by the views that hold these very tokens, on whichever device
        self.masked = False  # whether `where` made this view
        self.scored = self.lengths[self.seq_weights > 0].sum()  # logged as `tokens`
        self.reads: set[str] = set()  # the inputs read so far, which tells the engine which outputs to compute
        self._routing: Tokens | None = None
        if routing is not None:
            self._routing = routing.beside(self.lengths)._view(name="routed", scored=self.scored, tags=self.tags)

    def _sequence_weights(self, name: str, weights: Sequence[float] | Tensor | None) -> Tensor:
        if weights is None:
            return torch.ones_like(self.lengths, dtype=torch.float64)
        require_no_grad(name, weights, "They enter denominators: detach them, or use token_weights")
        weights = self._per_sequence(name, weights, torch.float64)
        require((weights.isfinite() & (weights >= 0)).all(), f"{name} must be finite and not negative")
        return weights

    def _per_sequence(self, name: str, values: Sequence[float] | Tensor, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.as_tensor(values, dtype=dtype, device=self.lengths.device)
        check_shape(name, values, len(self.lengths), "sequence")
        return values

    def _per_token(self, name: str, values: Tensor) -> Tensor:
        """Check an input's shape, upcast it, and zero it in sequences of weight 0."""
        counted = self.spread(self.seq_weights > 0)
        if name == "router_logits":
            fits = values.ndim == 3 and len(values) == len(counted)
            require(fits, f"router_logits needs shape ({len(counted)}, layers, experts), not {values.shape}")
            counted = counted[:, None, None]
        else:
            check_shape(name, values, len(counted))
        if name in CONSTANT_INPUTS:
            values = values.detach()
        # Select, never multiply: a NaN in a sequence of weight 0 must reach neither value nor gradient.
        return torch.where(counted, upcast(values).to(counted.device), 0)

    def _set_token_weights(self, token_weights: Tensor) -> None:
        self.token_weights = self._per_token("token_weights", token_weights)
        # A weight that is being learnt needs its token's true loss, even where it is 0.
        self.active = (self.token_weights != 0) | self.token_weights.requires_grad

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
        """Return every token of the same sequences, prompts included, with the experts' `router_logits`."""
        if self._routing is None:
            raise InputError("the loss needs `router_logits`, which only a mixture-of-experts model gives")
        return self._routing

    def beside(self, *values: object) -> Self:
        """Return the same tokens, moved to the GPU of these tensors if they are on one."""
        device = _accelerator_of(*values)
        if device is None or device == self.lengths.device:
            return self
        moved = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        inputs = {name: x.to(device) for name, x in self._inputs.items()}
        routing = None if self._routing is None else self._routing.beside(*values)
        return self._view(**moved, _inputs=inputs, _routing=routing)

    def with_inputs(self, **inputs: Tensor) -> Self:
        """Return the same tokens, with these per-token inputs added or replaced."""
        tokens = self.beside(*inputs.values())
        token_weights = inputs.pop("token_weights", None)
        added = {name: tokens._per_token(name, values) for name, values in inputs.items()}
        view = tokens._view(_inputs=tokens._inputs | added)
        if token_weights is not None:
            view._set_token_weights(token_weights)
        return view

    def with_inactive(self, inactive: Tensor) -> Self:
        """Return the same tokens, for a caller that will discard the loss or its gradient where `inactive`."""
        return self._view(active=self.active & ~inactive.to(self.active.device))

    def where(self, keep: Tensor, name: str) -> Self:
        """Return only the tokens to `keep`. The others leave the counts too, so the view needs a name of its own."""
        check_shape("keep", keep, len(self.seq_index))
        require(keep.dtype == torch.bool, "keep must be a boolean mask")
        keep = keep.to(self.seq_index.device)
        seq_index = self.seq_index[keep]
        return self._view(
            name=f"{self.name}, {name}",
            identity=object(),
            masked=True,
            seq_index=seq_index,
            active=self.active[keep],
            lengths=torch.bincount(seq_index, minlength=len(self.lengths)),
            token_weights=None if self.token_weights is None else self.token_weights[keep],
            _inputs={key: values[keep] for key, values in self._inputs.items()},
        )

    def spread(self, values: Tensor) -> Tensor:
        """Give each token its sequence's value: [sequences] -> [tokens]."""
        check_shape("spread", values, len(self.lengths), "sequence")
        return values[self.seq_index.to(values.device)]

    def seq_sum(self, values: Tensor) -> Tensor:
        """Return each sequence's sum: [tokens] -> [sequences]. It is float64, as losses subtract these long sums."""
        check_shape("seq_sum", values, len(self.seq_index))
        sums = values.new_zeros(len(self.lengths), dtype=torch.float64)
        return sums.index_add(0, self.seq_index.to(values.device), values.double())

    def seq_mean(self, values: Tensor) -> Tensor:
        """Return each sequence's mean, or 0 if it is empty: [tokens] -> [sequences]."""
        return self.seq_sum(values) / self.lengths.to(values.device).clamp(min=1)
