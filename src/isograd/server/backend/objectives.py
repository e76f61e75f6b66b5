"""Map the clients' loss names and options to our losses. All of them are normalised by the same code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from isograd import losses
from isograd.core.aggregation import Aggregation, quotient
from isograd.core.errors import require, require_known
from isograd.core.terms import Entries
from isograd.core.tokens import Tokens
from isograd.server.wire import ForwardRequest

NORMALIZATIONS = {"sum": Aggregation("token_sum"), "token_mean": Aggregation("token_mean")}
_ESTIMATORS = {"k1": "k1", "kl": "k1", "k2": "k2", "mse": "k2", "k3": "k3", "low_var_kl": "k3", "abs": "abs"}
_BOUNDS = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
# xorl's switches for speed and logging. They change no result there, and have nothing to switch here.
_XORL_TUNING = {"num_chunks": 0, "compute_kl_stats": False}

Objective = tuple[str, dict[str, Any]]  # a name and parameters for `losses.named`


def _estimator(name: Any) -> dict[str, Any]:
    require_known("KL estimator", name.removesuffix("+"), _ESTIMATORS)
    return {"kl_estimator": _ESTIMATORS[name.removesuffix("+")], "kl_grad": "k2" if name.endswith("+") else None}


def _clipped(clip_low_threshold: float, clip_high_threshold: float) -> Objective:
    in_order = clip_low_threshold <= 1 <= clip_high_threshold
    require(in_order, "the clip thresholds bound the ratio itself, so they must lie on either side of 1")
    return "ppo", {"clip_low": 1 - clip_low_threshold, "clip_high": clip_high_threshold - 1}


def _policy_loss(
    eps_clip: float,
    eps_clip_high: float,
    eps_clip_c: float | None,
    use_tis: bool,
    tis_clip_low: float,
    tis_clip_high: float,
    icepop_beta: float | None,
) -> Objective:
    require(icepop_beta is None or icepop_beta >= 1, "icepop_beta must be at least 1")
    return "ppo", {
        "clip_low": eps_clip,
        "clip_high": eps_clip_high,
        "dual_clip": eps_clip_c,
        "correction": {"clip": (tis_clip_low, tis_clip_high), "numerator": "current"} if use_tis else None,
        "ratio_keep": (1 / icepop_beta, icepop_beta) if icepop_beta else None,
    }


def _drgrpo(clip_low: float, clip_high: float, beta: float, kl_type: str, ratio_type: str) -> Objective:
    require_known("ratio_type", ratio_type, ("token", "sequence"))
    kl = _estimator(kl_type)
    parameters: dict[str, Any] = {"clip_low": clip_low, "clip_high": clip_high}
    if beta:
        parameters |= kl | {"kl_coef": beta}
        if kl["kl_estimator"] == "k3":
            parameters["kl_input_clamp"] = 10
    if ratio_type == "sequence":
        return "gspo", parameters | {"gspo_grad": "local"}
    return "ppo", parameters


def _dro(beta: float | None) -> Objective:
    require(beta is not None, "dro needs beta in its options")
    return "dro", {"dro_beta": beta}


def _stable_reinforce(kl_coeff: float) -> Objective:
    """Stand in for Tinker's unpublished loss: the policy gradient on policy, with a trust region off policy."""
    require(kl_coeff >= 0, "kl_coeff cannot be negative")
    return "ppo", {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": 3.0, "kl_coef": kl_coeff, "kl_estimator": "k2"}


def _opd(opd_loss_mode: str) -> Objective:
    if opd_loss_mode in ("reverse_kl_full", "forward_kl_full"):
        return "distill_full", {"divergence": opd_loss_mode.removesuffix("_full")}
    parameters = _estimator(opd_loss_mode)
    if parameters["kl_estimator"] == "k3":
        parameters |= {"kl_input_clamp": 20, "kl_output_clamp": 10}
    return "distill_sampled", parameters


def _cross_entropy(z_loss_coef: float) -> Objective:
    return "sft", {"z_coef": z_loss_coef or None}


def _cispo(clip_low_threshold: float, clip_high_threshold: float) -> Objective:
    return "cispo", {"ratio_min": clip_low_threshold, "ratio_max": clip_high_threshold}


# For each loss name, this gives the function that builds it, and its options with their defaults.
_LOSSES: dict[str, tuple[Callable[..., Objective], dict[str, Any]]] = {
    "cross_entropy": (_cross_entropy, {"z_loss_coef": 0.0}),
    "causallm_loss": (_cross_entropy, {"z_loss_coef": 0.0}),
    "importance_sampling": (lambda: ("importance_sampling", {}), {}),
    "ppo": (_clipped, _BOUNDS),
    "gspo": (_clipped, _BOUNDS),
    "cispo": (_cispo, {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
    "dro": (_dro, {"beta": None}),
    "stable_reinforce": (_stable_reinforce, {"kl_coeff": 0.01}),
    "policy_loss": (
        _policy_loss,
        {
            "eps_clip": 0.2,
            "eps_clip_high": 0.2,
            "eps_clip_c": None,
            "use_tis": False,
            "tis_clip_low": 0.1,
            "tis_clip_high": 2.0,
            "icepop_beta": None,
        },
    ),
    "drgrpo": (_drgrpo, {"clip_low": 0.2, "clip_high": 0.28, "beta": 0.0, "kl_type": "k3", "ratio_type": "token"}),
    "opd_loss": (_opd, {"opd_loss_mode": "reverse_kl_full"}),
}


@dataclass(frozen=True)
class ServedLoss(losses.Loss):
    """Applies one of our losses to the tokens that a datum marks as `counted`."""

    inner: losses.PolicyLoss
    normalization: str
    masked_sequence_ratio: bool  # the importance ratio is one for the sequence, as in Tinker's gspo
    penalizes_drift: bool  # the KL term is against the sampler, and covers every sampled token

    def __call__(self, tokens: Tokens) -> Entries:
        """Apply the inner loss to the counted tokens."""
        if self.masked_sequence_ratio:
            # Tinker's gspo is ppo with the ratio's value replaced by the geometric mean over a mask.
            logprobs, mask = tokens["logprobs"].detach(), tokens["sequence_ratio_mask"]
            mean = quotient(tokens.seq_sum(mask * (logprobs - tokens["old_logprobs"])), tokens.seq_sum(mask))
            tokens = tokens.with_inputs(old_logprobs=logprobs - tokens.spread(mean))
        if self.penalizes_drift:
            tokens = tokens.with_inputs(ref_logprobs=tokens["old_logprobs"])
        return self.inner(tokens.where(tokens["counted"] > 0, "counted"))

    @property
    def local(self) -> bool:
        """Return whether each token's term depends on that token alone. A sequence-level ratio ties tokens together."""
        return self.inner.local and not self.masked_sequence_ratio

    @property
    @override
    def divergence(self) -> losses.Divergence | None:
        return self.inner.divergence

    @property
    def inputs(self) -> list[str]:
        """Return the names of the inputs that each datum must supply."""
        inner = self.inner
        if isinstance(inner.surrogate, losses.Distill):
            return [] if self.divergence else ["teacher_logprobs"]
        if isinstance(inner.surrogate, losses.SFT):
            return []
        inputs = ["old_logprobs", "advantages"]
        if inner.correction:
            inputs.append("sampler_logprobs")
        if inner.kl_coef and not self.penalizes_drift:
            inputs.append("ref_logprobs")
        return inputs


def served_loss(call: ForwardRequest, normalization: str) -> ServedLoss:
    """Return the loss that a call names. The client's `normalization` applies unless the call sets its own."""
    require_known("loss_fn", call.loss_fn, _LOSSES)
    build, defaults = _LOSSES[call.loss_fn]
    if call.loss_fn == "opd_loss" and any("teacher_logprobs" in datum.arrays for datum in call.data):
        defaults = {"opd_loss_mode": "k3"}
    options = _checked_options(call, defaults | {"normalization": normalization} | _XORL_TUNING)
    require_known("normalization", options["normalization"], NORMALIZATIONS)
    objective, parameters = build(**{name: options[name] for name in defaults})
    inner = losses.named(objective, NORMALIZATIONS[options["normalization"]], **parameters)
    assert isinstance(inner, losses.PolicyLoss)
    return ServedLoss(
        inner,
        options["normalization"],
        masked_sequence_ratio=call.loss_fn == "gspo",
        penalizes_drift=call.loss_fn == "stable_reinforce",
    )


def _checked_options(call: ForwardRequest, defaults: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in call.options.items() if value is not None}
    divides_each_call = given.pop("normalize_loss_before_backward", False)
    require(
        not divides_each_call,
        "normalize_loss_before_backward divides each call by its own count, so the step would depend on the calls",
    )
    for name, value in given.items():
        require_known(f"option of {call.loss_fn}", name, defaults)
        if isinstance(defaults[name], str):
            require(isinstance(value, str), f"{name} must be text")
        else:
            require(isinstance(value, int | float) and abs(value) < math.inf, f"{name} must be a finite number")
    if given.keys() & {"tis_clip_low", "tis_clip_high"}:
        require("use_tis" in given, "the tis_clip options need use_tis")
    return defaults | given
