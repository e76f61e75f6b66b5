"""Distil from a teacher, by its log-probability of the sampled token or by its whole distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from isograd.core.errors import require, require_known
from isograd.core.metrics import Mean, Metric
from isograd.core.tokens import Tokens, upcast
from isograd.losses.base import check_positive, clamp_abs, saturate
from isograd.losses.kl import KL
from isograd.losses.surrogates import PPO, Surrogate


@dataclass(frozen=True)
class Divergence:
    """Measures how far the student's next-token distribution P is from the teacher's Q, over the whole vocabulary. Give
    it to `Distill`. Both distributions are taken at `temperature`, and `kind` chooses the formula.

        forward_kl   KL(Q || P)                                    Hinton et al., 2015, arXiv:1503.02531
        reverse_kl   KL(P || Q)                                    Gu et al., 2023, arXiv:2306.08543
        mixed_kl     mix * KL(Q || P) + (1 - mix) * KL(P || Q)     as in NeMo RL
        jsd          mix * KL(Q || M) + (1 - mix) * KL(P || M)     Agarwal et al., 2023, arXiv:2306.13649

    M = mix * Q + (1 - mix) * P. No factor of temperature^2 is applied.
    mix: the teacher's share, 0.5 by default. For `jsd`, 0 means forward KL and 1 means reverse KL.
    student_logprob_floor: for `forward_kl`, a floor under log P, which bounds what one rare token can cost.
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
        """Return the divergence at each token, given the student's and the teacher's logits, [tokens, vocabulary]."""
        require(
            logits.shape == teacher_logits.shape,
            f"teacher_logits has shape {tuple(teacher_logits.shape)} and the student's {tuple(logits.shape)}: "
            "they need the same tokens and vocabulary",
        )
        student = (upcast(logits) / self.temperature).log_softmax(-1)
        teacher = (upcast(teacher_logits.detach()) / self.temperature).log_softmax(-1)
        mix = 0.5 if self.mix is None else self.mix
        if self.kind == "reverse_kl" or (self.kind, mix) == ("jsd", 1):
            return _kl(student, teacher)
        if self.kind == "forward_kl" or (self.kind, mix) == ("jsd", 0):
            floor = self.student_logprob_floor
            return _kl(teacher, student if floor is None else student.clamp(min=floor))
        if self.kind == "mixed_kl":
            return mix * _kl(teacher, student) + (1 - mix) * _kl(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(mix), student + math.log1p(-mix))
        return mix * _kl(teacher, mixture) + (1 - mix) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    # A token that p rules out adds nothing, where 0 * inf would add NaN.
    return (log_p.exp() * torch.where(log_p.isneginf(), 0, log_p - log_q)).sum(-1)


@dataclass(frozen=True)
class Distill(Surrogate):
    """Gives the loss of distillation, as a surrogate for `PolicyLoss`: each token's distance D from a teacher. On the
    student's own samples this is on-policy distillation (Agarwal et al., 2023, arXiv:2306.13649).

    source: D is a `KL` estimate from the sampled token's `teacher_logprobs`, or a `Divergence` over the vocabulary.
    loss_clamp: clamp D to [-loss_clamp, loss_clamp].
    as_advantage: train on this surrogate instead, with -D as the advantage, like `use_policy_gradient` in verl and
        xorl.
    """

    source: KL | Divergence
    loss_clamp: float | None = None
    as_advantage: PPO | None = None
    term = "distill_loss"

    def __post_init__(self) -> None:
        check_positive(self, "loss_clamp")
        if isinstance(self.source, KL) and not self.as_advantage:
            self.source.warn_if_no_gradient("teacher")

    def _distance(self, tokens: Tokens) -> Tensor:
        if isinstance(self.source, KL):
            return self.source(tokens, "teacher_logprobs")
        return tokens["divergences"]

    def _with_advantages(self, tokens: Tokens) -> Tokens:
        return tokens.with_inputs(advantages=-clamp_abs(self._distance(tokens), self.loss_clamp))

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        if self.as_advantage:
            return self.as_advantage(self._with_advantages(tokens))
        if self.loss_clamp is not None:
            tokens = tokens.with_inactive(self._distance(tokens).abs() > self.loss_clamp)
        return clamp_abs(self._distance(tokens), self.loss_clamp)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        """Return the mean distance as `divergence` and, with `as_advantage`, that surrogate's metrics."""
        metrics: dict[str, Metric] = {"divergence": Mean(saturate(self._distance(tokens)), tokens)}
        if self.as_advantage:
            metrics |= self.as_advantage.metrics(self._with_advantages(tokens))
        return metrics
