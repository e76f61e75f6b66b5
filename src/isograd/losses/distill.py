"""Distillation, from the teacher's log-probability of the sampled token or from its whole distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import require, require_known
from isograd.core.metrics import Mean, Metric
from isograd.core.tokens import Tokens, widen
from isograd.losses.base import check_positive, clamp_size
from isograd.losses.kl import KL
from isograd.losses.surrogates import PPO, Surrogate


@dataclass(frozen=True)
class Divergence:
    """Between the student's and the teacher's distribution at `temperature`, with no T^2 factor.

    mix: the teacher's share in `mixed_kl` and `jsd`. For `jsd`, 0 means forward KL and 1 reverse KL.
    student_logprob_floor: for `forward_kl`, bounds what one rare token can cost.
    """

    kind: str = "reverse_kl"
    temperature: float = 1.0
    mix: float | None = None
    student_logprob_floor: float | None = None

    def __post_init__(self) -> None:
        require_known("divergence", self.kind, ("reverse_kl", "forward_kl", "mixed_kl", "jsd"))
        check_positive(self, "temperature")
        if self.mix is not None:
            require(self.kind in ("mixed_kl", "jsd"), f"mix does not apply to divergence {self.kind}")
            require(0 <= self.mix <= 1, "mix must be between 0 and 1")
        applies = self.student_logprob_floor is None or self.kind == "forward_kl"
        require(applies, f"student_logprob_floor does not apply to divergence {self.kind}")

    def __call__(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """[tokens, vocabulary] twice -> [tokens]"""
        require(
            logits.shape == teacher_logits.shape,
            f"teacher_logits has shape {tuple(teacher_logits.shape)} and the student's {tuple(logits.shape)}: "
            "they need the same tokens and vocabulary",
        )
        student = (widen(logits) / self.temperature).log_softmax(-1)
        teacher = (widen(teacher_logits.detach()) / self.temperature).log_softmax(-1)
        mix = 0.5 if self.mix is None else self.mix
        if self.kind == "reverse_kl" or (self.kind, mix) == ("jsd", 1):
            return _kl(student, teacher)
        if self.kind == "forward_kl" or (self.kind, mix) == ("jsd", 0):
            floor = self.student_logprob_floor
            return _kl(teacher, student if floor is None else student.clamp(min=floor))
        if self.kind == "mixed_kl":
            return mix * _kl(teacher, student) + (1 - mix) * _kl(student, teacher)
        middle = torch.logaddexp(teacher + math.log(mix), student + math.log1p(-mix))
        return mix * _kl(teacher, middle) + (1 - mix) * _kl(student, middle)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    # A token that p rules out adds nothing, where 0 * inf would add NaN.
    return (log_p.exp() * torch.where(log_p.isneginf(), 0, log_p - log_q)).sum(-1)


@dataclass(frozen=True)
class Distill(Surrogate):
    """The distance D from the teacher: a `KL` estimate on `teacher_logprobs`, or a full `Divergence`.

    The loss is D itself or, with `as_advantage`, that surrogate with advantage -D.
    """

    source: KL | Divergence
    loss_clamp: float | None = None
    as_advantage: PPO | None = None
    term = "distill_loss"
    needs_advantage = False

    def __post_init__(self) -> None:
        check_positive(self, "loss_clamp")
        if isinstance(self.source, KL) and not self.as_advantage:
            self.source.warn_if_blind("teacher")

    def _distance(self, tokens: Tokens) -> Tensor:
        return self.source(tokens, "teacher_logprobs") if isinstance(self.source, KL) else tokens["divergences"]

    def _with_advantages(self, tokens: Tokens) -> Tokens:
        return tokens.with_inputs(advantages=-clamp_size(self._distance(tokens), self.loss_clamp))

    def __call__(self, tokens: Tokens) -> Tensor:
        if self.as_advantage:
            return self.as_advantage(self._with_advantages(tokens))
        return clamp_size(self._distance(tokens), self.loss_clamp)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        ratios = self.as_advantage.metrics(self._with_advantages(tokens)) if self.as_advantage else {}
        return {"divergence": Mean(self._distance(tokens), tokens), **ratios}
