"""Describe a model's output layer as the operands of its matmuls, so that logits can be computed in chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from isograd.core.tokens import upcast

_EXCLUDED_LOGIT = -1e9  # finite, so that an entropy adds 0 for it and not 0 * inf
_VECTOR_TOKENS, _FEWEST_PADDED_TOKENS = 16, 64
AddMM = Callable[..., Tensor]  # has the signature of `Tensor.addmm_`

# The config keys by which model families scale their logits: 1 multiplies by the key's value, and -1 divides by it.
_SCALE_KEYS = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}
_OWN_SCALE_KEYS = {"hyperclovax": {"logits_scaling": 1}}  # model types that read a key differently


@dataclass(frozen=True)
class Projection:
    """Holds what is needed to compute logits = soft_cap(sum of features[k] @ weights[k].T), without computing them.

    A bias and a LoRA adapter are further (features, weight) pairs, and a logit scale is folded into the features.
    If there are no weights, the only feature is the logits themselves.
    """

    features: tuple[Tensor, ...]  # each [tokens, width]
    weights: tuple[Tensor, ...] = ()  # each [vocabulary, width]
    soft_cap: float | None = None

    @property
    def vocabulary(self) -> int:
        """Return the number of logits for each token."""
        return len(self.weights[0]) if self.weights else self.features[0].shape[1]

    def take(self, rows: slice | Tensor) -> Self:
        """Return the same head for the selected tokens only."""
        return replace(self, features=tuple(x[rows] for x in self.features))

    def without(self, ids: Sequence[int], tokens: Tensor) -> Self:
        """Return a head that gives these ids no probability, at the tokens that the mask `tokens` marks."""
        like = self.features[0]
        columns = like.new_zeros(self.vocabulary, 1)
        columns[list(ids)] = 1
        shift = tokens.to(like)[:, None] * _EXCLUDED_LOGIT
        if not self.weights:
            return replace(self, features=(like + shift * columns.T,))
        return replace(self, features=(*self.features, shift), weights=(*self.weights, columns))

    def cast(self, dtype: torch.dtype | None) -> Self:
        """Return the same head with its operands in `dtype`. None stands for the dtype of the first weight."""
        if not self.weights:
            return self
        dtype = dtype or self.weights[0].dtype
        return replace(
            self,
            features=tuple(x.to(dtype) for x in self.features),
            weights=tuple(w.to(dtype) for w in self.weights),
        )

    def raw_logits(
        self, rows: slice = slice(None), buffer: Tensor | None = None, addmm_: AddMM = Tensor.addmm_
    ) -> Tensor:
        """Return the logits at `rows` before the soft cap, without gradient. They are written to `buffer`, if given."""
        features = [x[rows].detach() for x in self.features]
        if not self.weights:
            return features[0]
        pairs = [(x, w.detach()) for x, w in zip(features, self.weights, strict=True)]
        if not features[0].is_cpu:
            return _sum_of_matmuls([(x, w.T) for x, w in pairs], buffer, addmm_)
        tokens = len(features[0])
        padding = (0, 0, 0, padded_on_cpu(tokens) - tokens)
        # On a CPU, W @ x.T is the faster order. It gives [vocabulary, padded tokens].
        transposed = _sum_of_matmuls([(w, pad(x, padding).T) for x, w in pairs], buffer, addmm_)
        return transposed.T[:tokens]

    def apply_soft_cap(self, raw_logits: Tensor) -> Tensor:
        """Bound the logits with tanh, if the model has a soft cap."""
        return raw_logits if self.soft_cap is None else self.soft_cap * torch.tanh(raw_logits / self.soft_cap)

    def logits(self, rows: slice = slice(None)) -> Tensor:
        """Return the logits at `rows` as the model would give them, in float32 or float64, without gradient."""
        return self.apply_soft_cap(upcast(self.raw_logits(rows)))


def padded_on_cpu(tokens: int) -> int:
    """Round a large token count up to whole SIMD vectors, which makes W @ x.T on a CPU up to 1.6 times as fast."""
    if tokens <= _FEWEST_PADDED_TOKENS:
        return tokens
    return math.ceil(tokens / _VECTOR_TOKENS) * _VECTOR_TOKENS


def projection_of(head: nn.Module, config: Any, hidden: Tensor) -> Projection:
    """Describe `head(hidden)`, with the model's logit scale and soft cap. `models/probe.py` checks the description."""
    layer: Any = getattr(head, "token_adapter", head)  # PEFT's wrapper for training the rows of single tokens
    trains_token_rows, has_lora = layer is not head, hasattr(layer, "lora_A")
    base = layer.get_base_layer() if trains_token_rows or has_lora else head
    if type(base) is not nn.Linear or getattr(head, "lora_variant", None):
        raise NotImplementedError(f"its head is a {type(head).__name__}, not a linear layer or plain LoRA")
    pairs: list[tuple[Tensor, Tensor]] = [(hidden, base.weight)]
    if base.bias is not None:
        pairs.append((hidden.new_ones(len(hidden), 1), base.bias[:, None]))
    if trains_token_rows:
        pairs += _token_pairs(layer, hidden)
    elif has_lora:
        pairs += _lora_pairs(head, hidden)
    features, weights = zip(*pairs, strict=True)

    scale_keys = _OWN_SCALE_KEYS.get(getattr(config, "model_type", ""), _SCALE_KEYS)
    scale = math.prod((getattr(config, key, None) or 1.0) ** power for key, power in scale_keys.items())
    if scale != 1:
        features = tuple(x * scale for x in features)
    return Projection(features, weights, getattr(config, "final_logit_softcapping", None))


def _lora_pairs(head: Any, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the (features, weight) pairs that the active adapters of a PEFT LoRA layer add to the logits."""
    if head.disable_adapters or head.merged:
        return []
    pairs = []
    for name in head.active_adapters:
        if name not in head.lora_A:
            continue
        down, up, scaling = head.lora_A[name], head.lora_B[name], head.scaling[name]
        dropped = head.lora_dropout[name](hidden).to(down.weight.dtype)
        pairs.append((down(dropped) * scaling, up.weight))
        if up.bias is not None:
            pairs.append((hidden.new_full((len(hidden), 1), scaling), up.bias[:, None]))
    return pairs


def _token_pairs(layer: Any, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return pairs of the change in the trained tokens' logits and a one-hot matrix that puts it in their columns."""
    if layer.disable_adapters or layer.merged:
        return []
    pairs = []
    for name in set(layer.active_adapters) & layer.trainable_tokens_delta.keys():
        rows, frozen = layer.trainable_tokens_delta[name], layer.get_base_layer().weight
        ids = torch.tensor(layer.token_indices[name], device=frozen.device)
        all_ids = torch.arange(len(frozen), device=frozen.device)
        one_hot = (all_ids[:, None] == ids).to(frozen.dtype)  # [vocabulary, trained tokens]
        logit_changes = hidden.to(rows.dtype) @ (rows - frozen[ids]).T  # [tokens, trained tokens]
        pairs.append((logit_changes, one_hot))
    return pairs


def _sum_of_matmuls(pairs: list[tuple[Tensor, Tensor]], buffer: Tensor | None, addmm_: AddMM) -> Tensor:
    left, right = pairs[0]
    rows, columns = left.shape[0], right.shape[1]
    total = left.new_empty(rows, columns) if buffer is None else buffer[: rows * columns].view(rows, columns)
    for index, (left, right) in enumerate(pairs):
        addmm_(total, left, right, beta=0 if index == 0 else 1)  # the first product overwrites `total`
    return total
