"""The options of each training method."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from isograd.config.base import Names, Options
from isograd.config.options.objectives import (
    LOSS_DEFAULTS,
    CorrectionOptions,
    DistillParameters,
    KTOParameters,
    LossOptions,
    PolicyParameters,
    PreferenceParameters,
    TokenParameters,
)
from isograd.config.options.rewards import RewardOptions
from isograd.config.options.training import TrainConfig
from isograd.runtime.redaction import without_login

_SUPERVISED_LR = (1e-5, 1e-4)
_LAG_WEIGHT_LIMIT = 2.0
_PLANNED_TURNS = 4  # for the memory plan, if max_turns sets no limit
_SEQUENCE_OBJECTIVES = ("gspo", "sapo", "gmpo", "kto")


class MethodConfig(LossOptions, TrainConfig):
    """What the training loop asks of any method's options."""

    method: ClassVar[str]
    """The command's name."""
    default_objective: ClassVar[str]
    """The loss, by its name in `losses.named`."""
    default_lr: ClassVar[tuple[float, float]] = (1e-6, 1e-5)
    """The learning rate for all weights, and that for an adapter."""

    @property
    def objective_name(self) -> str:
        """The loss that is in effect, unless --loss replaces it."""
        return getattr(self, "objective", None) or self.default_objective

    @property
    def batches_per_round(self) -> int:
        """How many batches are collected at once, before a step is taken on any of them."""
        return 1

    @property
    def passes_per_round(self) -> int:
        """How many steps each of those batches feeds."""
        return 1

    @property
    def steps_behind(self) -> int:
        """How many steps before its round a round's batches are begun, by the policy as it is then."""
        return 0

    @property
    def versions_kept(self) -> int:
        """How many copies of the trained weights that takes at most."""
        rounds_behind = math.ceil(self.steps_behind / (self.batches_per_round * self.passes_per_round))
        return rounds_behind + 1 if rounds_behind else 0

    @property
    def ratio_is_one(self) -> bool:
        """Whether the policy that is trained stands in for the one that sampled."""
        return False

    @property
    def longest_reply(self) -> int | None:
        """In tokens, if the method limits it."""
        return None

    @property
    def spare_batches(self) -> int:
        """How many more batches of records a step may draw, to replace those that turn out to teach nothing."""
        return 0

    def code_specs(self, option: str) -> list[str]:
        """What one of `CODE_OPTIONS` names. Nothing, if it is not set or the method lacks it."""
        value = getattr(self, option, None) or []
        return [value] if isinstance(value, str) else value

    def loss_parameters(self) -> dict[str, Any]:
        """The keywords of `losses.named` that the user set."""
        return {}

    def loss_defaults(self) -> dict[str, Any]:
        """What the loss takes each of its options to be if it is not stated."""
        clip = 0.4 if self.objective_name == "gmpo" else 0.2
        defaults = LOSS_DEFAULTS | {"objective": self.default_objective, "clip_low": clip, "clip_high": clip}
        defaults["entropy_aggregation"] = self.aggregation
        defaults["correction_keep_level"] = getattr(self, "correction", None)
        defaults["lam_returns"] = getattr(self, "lam", None)
        return defaults

    def all_defaults(self) -> dict[str, Any]:
        """What each of this command's options stands for if it is not stated, whether or not it applies to this run."""
        defaults = self.defaults() if self.loss else self.resolved().loss_defaults() | self.defaults()
        return {name: value for name, value in defaults.items() if name in type(self).model_fields}

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        for_all_weights, for_an_adapter = self.default_lr
        defaults = super().defaults() | {"lr": for_an_adapter if self.lora_rank else for_all_weights}
        if self.loss:
            return defaults
        aggregation = "token_mean"
        if self.objective_name in ("dpo", "bradley_terry"):
            aggregation = "pair_mean"
        elif self.objective_name in _SEQUENCE_OBJECTIVES:
            aggregation = "seq_mean_token_mean"
        return defaults | {"aggregation": aggregation}


class ReferenceOptions(Options):
    """For the methods that can keep the policy close to another model."""

    reference: str | None = None
    """The model that DPO, KTO or a KL term measures from. Default: --model, as the run found it."""


class SFTConfig(TokenParameters, MethodConfig):
    """Supervised fine-tuning on chats, prompts with completions, text, or token ids."""

    method = "sft"
    default_objective = "sft"
    default_lr = _SUPERVISED_LR

    def loss_parameters(self) -> dict[str, Any]:
        """See `MethodConfig.loss_parameters`."""
        return self.stated(*TokenParameters.model_fields)


class DPOConfig(PreferenceParameters, ReferenceOptions, MethodConfig):
    """Preference tuning on pairs of a chosen and a rejected reply."""

    method = "dpo"
    default_objective = "dpo"

    def loss_parameters(self) -> dict[str, Any]:
        """See `MethodConfig.loss_parameters`."""
        return self.stated(*PreferenceParameters.model_fields)


class KTOConfig(KTOParameters, ReferenceOptions, MethodConfig):
    """Preference tuning on single replies, each with a label that says whether it is desirable."""

    method = "kto"
    default_objective = "kto"

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        if self.batch_size == 1:
            yield "KTO's reference point pairs each prompt with another record's reply: raise batch_size"

    def loss_parameters(self) -> dict[str, Any]:
        """See `MethodConfig.loss_parameters`."""
        return self.stated(*KTOParameters.model_fields)


class RewardModelConfig(MethodConfig):
    """Train a reward model on pairs of a chosen and a rejected reply. --reward takes the result."""

    method = "reward"
    default_objective = "bradley_terry"
    default_lr = _SUPERVISED_LR

    center_coef: NonNegativeFloat | None = None
    """Add the square of the sum of a pair's two scores, times this, which keeps the scores near 0."""
    value_lr: NonNegativeFloat | None = None
    """Learning rate of the score's head, which starts at zero. Default: 10 times --lr."""

    def loss_parameters(self) -> dict[str, Any]:
        """See `MethodConfig.loss_parameters`."""
        return self.stated("center_coef")

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return _with_value_lr(super().defaults(), self.lr)


def _with_value_lr(defaults: dict[str, Any], lr: float | None) -> dict[str, Any]:
    return defaults | {"value_lr": 10 * (defaults["lr"] if lr is None else lr)}


class SamplingConfig(CorrectionOptions, PolicyParameters, ReferenceOptions, MethodConfig):
    """For the methods that train on the policy's own samples."""

    batch_size: PositiveInt = 4
    """Prompts in one step."""
    group_size: PositiveInt = 4
    """Samples for each prompt."""
    max_new_tokens: PositiveInt = 256
    """Longest reply. In an episode, that of each model call."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of the policy that is trained."""
    top_k: PositiveInt | None = None
    """Sample from this many likeliest tokens only. Training uses the whole softmax."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this. Training uses the whole softmax."""
    stop: Names | None = None
    """Strings that end a reply."""
    stop_tokens: list[NonNegativeInt] | None = None
    """Token ids that end a reply, beside the model's own."""
    sampler_int8: bool = False
    """Sample with int8 weights, quantised afresh for each rollout."""
    sampler_url: str | None = Field(None, repr=False)  # it may hold a password
    """Sample from the vLLM server at this address. It must see --output under the same path."""
    sampler_timeout: PositiveFloat | None = None
    """Seconds for which it may send nothing at all, while it loads weights or samples. Default: 600."""
    sampler_rows: PositiveInt = 128
    """Samples that grow at once. Changes speed and memory only."""
    sampler_cache_gib: PositiveFloat | None = None
    """Bound on the built-in sampler's cache. Changes speed and memory only. Default: a share of what is free."""
    train_on_truncated: bool = True
    """Train on replies that hit the length limit. Off is DAPO's overlong filter. Their rewards stay in the baseline."""
    steps_per_rollout: PositiveInt = 1
    """Sample for this many steps at once, each with its own prompts and its own denominator."""
    rollout_epochs: PositiveInt = 1
    """Take each of those steps this many times."""
    on_policy: bool = False
    """Hold the policy ratio at 1 even when a rollout feeds several steps."""
    lag: NonNegativeInt = 0
    """Sample from weights that are this many steps old, so that rollouts overlap with training. 0: do not overlap."""

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        yield from self.only_with(self.sampler_url, "sampler_url", "sampler_timeout")
        builtin = ("sampler_int8", "sampler_cache_gib", "bitwise")
        yield from self.only_with(not self.sampler_url, "the built-in sampler", *builtin)
        if self.sampler_url and not self.sampler_url.startswith(("http://", "https://")):
            yield "sampler_url must start with http:// or https://"
        if self.sampler_url and "?" in without_login(self.sampler_url):
            yield "sampler_url cannot have a query. Put the server's key in the variable VLLM_API_KEY"
        if self.sampler_int8 and self.quantize:
            yield "with quantize the sampler runs on quantised weights already: remove sampler_int8"

    @property
    def batches_per_round(self) -> int:
        """A round is one rollout."""
        return self.steps_per_rollout

    @property
    def passes_per_round(self) -> int:
        """A round is one rollout."""
        return self.rollout_epochs

    @property
    def steps_behind(self) -> int:
        """The lag."""
        return self.lag

    @property
    def ratio_is_one(self) -> bool:
        """So it is whenever a rollout feeds a single step. A lag is for the correction to deal with."""
        return self.on_policy or self.steps_per_rollout * self.rollout_epochs == 1

    @property
    def longest_reply(self) -> int | None:
        """In tokens."""
        return self.max_new_tokens

    @property
    def episode_tokens(self) -> int:
        """What the memory plan allows for after a prompt."""
        return self.max_new_tokens

    def loss_parameters(self) -> dict[str, Any]:
        """See `MethodConfig.loss_parameters`."""
        return self.stated(*PolicyParameters.model_fields) | self.correction_parameters()

    def correction_parameters(self) -> dict[str, Any]:
        """A lag brings a correction of its own, unless the loss is the user's or ignores which token was drawn."""
        parameters = super().correction_parameters()
        if self.lag and not self.loss and self.objective_name != "distill_full":
            parameters.setdefault("correction", {"level": "token", "clip": (None, _LAG_WEIGHT_LIMIT)})
        return parameters

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return super().defaults() | {"sampler_timeout": 600.0}


class RewardConfig(RewardOptions, SamplingConfig):
    """For the methods that learn from a reward."""

    default_objective = "ppo"

    objective: (
        Literal["ppo", "gspo", "cispo", "sapo", "dro", "gmpo", "vespo", "reinforce", "importance_sampling"] | None
    ) = None
    """The policy loss. Default: ppo, the clipped one."""
    kl_reward_coef: NonNegativeFloat | None = None
    """Subtract log(policy / reference) from the rewards, times this."""
    track_kl: bool = False
    """Report reference_kl even with no KL term. That takes a pass of the policy and one of the reference."""
    overlong_buffer: PositiveInt | None = None
    """As in DAPO: over the last so many tokens of --max-new-tokens, a penalty on the reward grows from 0."""
    overlong_penalty: PositiveFloat | None = None
    """What that penalty grows to. Default: 1."""
    whiten: bool = False
    """Bring the advantages to mean 0 and variance 1 over the step's scored tokens."""
    gamma: float | None = Field(None, ge=0, le=1)
    """Discount for each token. Default: 1."""

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        if not self.has_reward:
            yield "reward is required, unless env or agent gives one: add --reward"
        if self.bitwise and self.has_turns:
            yield "bitwise does not cover tools, env or agent, whose timing decides which calls share a matmul"
        yield from self.only_with(self.overlong_buffer, "overlong_buffer", "overlong_penalty")
        if (self.overlong_buffer or 0) > self.max_new_tokens:
            yield "overlong_buffer cannot be longer than max_new_tokens"

    @property
    def longest_reply(self) -> int | None:
        """All that the model may write in an episode, unless only the length limit bounds that."""
        turns = self.max_turns if self.has_turns else 1
        return turns * self.max_new_tokens if turns else None

    @property
    def episode_tokens(self) -> int:
        """Each reply but the last is taken to get an answer as long as itself."""
        turns = self.max_turns or (_PLANNED_TURNS if self.has_turns else 1)
        return (2 * turns - 1) * self.max_new_tokens

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return super().defaults() | {"gamma": 1.0, "overlong_penalty": 1.0}


class GRPOConfig(RewardConfig):
    """Reinforcement learning without a critic: GRPO, Dr. GRPO, DAPO, GSPO, CISPO, RLOO, REINFORCE++."""

    method = "grpo"

    group_size: PositiveInt = 8
    """Samples for each prompt."""
    advantage: Literal["group", "return"] = "group"
    """Compare a reward with its group's, or use the discounted return (REINFORCE++)."""
    baseline: Literal["mean", "leave_one_out"] | None = None
    """What is subtracted from a reward. Default: its group's mean."""
    scale: Literal["group_std", "leave_one_out_std", "batch_std", "none"] | None = None
    """What the result is divided by. Default: group_std."""
    scale_eps: NonNegativeFloat | None = None
    """Added to that deviation. Default: 1e-6."""
    scale_ddof: int | None = Field(None, ge=0, le=1)
    """1, the default, for the sample deviation; 0 for the population's."""
    skip_zero_std: bool = False
    """Do not divide where the deviation is 0."""
    singleton: Literal["zero", "raw"] | None = None
    """The advantage of a group of one. Default: zero."""
    dynamic_sampling: bool = False
    """As in DAPO: replace each group whose rewards are all equal by the group of another prompt."""
    dynamic_sampling_tries: PositiveInt | None = None
    """The most batches of other prompts that a step samples for that. Default: 4."""

    @property
    def spare_batches(self) -> int:
        """Those of dynamic sampling."""
        return self.dynamic_sampling_tries or 0

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        by_group = self.advantage == "group"
        yield from self.only_with(by_group, "advantage group", "baseline", "scale", "singleton")
        yield from self.only_with(
            by_group and self.scale != "none", "a scale", "scale_eps", "scale_ddof", "skip_zero_std"
        )
        yield from self.only_with(not by_group, "advantage return", "gamma")
        yield from self.only_with(self.group_size == 1, "group_size 1", "singleton")
        yield from self.only_with(self.group_size > 1, "a group_size above 1", "dynamic_sampling")
        yield from self.only_with(self.dynamic_sampling, "dynamic_sampling", "dynamic_sampling_tries")
        if by_group and self.group_size == 1 and self.singleton != "raw":
            yield "with group_size 1 every advantage is 0: raise it, or use singleton raw"

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        scaling = {"scale": "group_std", "scale_eps": 1e-6, "scale_ddof": 1}
        tries = {"dynamic_sampling_tries": 4} if self.dynamic_sampling else {}
        return super().defaults() | scaling | tries | {"baseline": "mean", "singleton": "zero"}


class PPOConfig(RewardConfig):
    """Reinforcement learning with a value head and generalised advantage estimation."""

    method = "ppo"

    batch_size: PositiveInt = 16
    """Prompts in one step."""
    group_size: PositiveInt = 1
    """Samples for each prompt."""
    whiten: bool = True
    """Bring the advantages to mean 0 and variance 1 over the step's scored tokens."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    lam_returns: float | None = Field(None, ge=0, le=1)
    """Another lambda for the value head's targets."""
    value_coef: NonNegativeFloat = 0.1
    """The weight of the value loss, which also trains the layers that the policy uses."""
    value_clip: PositiveFloat | None = None
    """Clip the value's move from the rollout's value to this."""
    value_lr: NonNegativeFloat | None = None
    """Learning rate of the value head, which starts at zero. Default: 10 times --lr."""

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return _with_value_lr(super().defaults(), self.lr)


class DistillConfig(DistillParameters, SamplingConfig):
    """On-policy distillation: the student samples, and moves towards the teacher on its own replies."""

    method = "distill"
    default_objective = "distill_full"

    teacher: str
    """A model with the student's vocabulary."""
    objective: Literal["distill_full", "distill_sampled"] | None = None
    """Compare whole distributions (the default), or the sampled token's probability, with the --kl-* options."""
    group_size: PositiveInt = 1
    """Samples for each prompt."""

    def loss_parameters(self) -> dict[str, Any]:
        """See `MethodConfig.loss_parameters`."""
        return super().loss_parameters() | self.stated(*DistillParameters.model_fields)


METHODS: dict[str, type[MethodConfig]] = {
    kind.method: kind
    for kind in (SFTConfig, DPOConfig, KTOConfig, RewardModelConfig, GRPOConfig, PPOConfig, DistillConfig)
}
