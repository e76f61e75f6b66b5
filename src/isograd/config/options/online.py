"""Declare the options of the methods that train on the policy's own samples: GRPO, PPO and distillation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from typing_extensions import override

from isograd.config.base import EXAMPLE_MODEL, Names
from isograd.config.options.method import MethodConfig, ReferenceOptions, with_value_lr
from isograd.config.options.objectives import (
    CorrectionOptions,
    DistillParameters,
    PolicyParameters,
)
from isograd.config.options.rewards import HeldOutSampleOptions, PlayerOptions
from isograd.runtime.redaction import without_login

_CORRECTION_LIMIT = 2.0  # on a token's weight, in the default correction
_PLANNED_TURNS = 4  # for the memory plan, if max_turns sets no limit


class SamplingConfig(CorrectionOptions, PolicyParameters, ReferenceOptions, MethodConfig):
    """Holds the options of the methods that train on the policy's own samples."""

    batch_size: PositiveInt = 4
    """Prompts in one step, over all ranks."""
    group_size: PositiveInt = 4
    """Replies sampled for each prompt."""
    max_new_tokens: PositiveInt = 256
    """The longest reply, in tokens. In an episode, it limits each model call."""
    temperature: PositiveFloat = 1.0
    """The temperature of sampling, and of the policy that is trained."""
    top_k: PositiveInt | None = None
    """Sample only from the N likeliest tokens."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities sum to X, of at most --top-k or 1024 tokens."""
    replay_support: bool = True
    """With --top-k or --top-p, normalise log-probabilities over the tokens that the sampler kept, not over all."""
    replay_routes: bool | None = None
    """In a mixture of experts, train with the experts that the sampler chose. Default: if either is below float32."""
    stop: Names | None = None
    """Strings that end a reply."""
    stop_tokens: list[NonNegativeInt] | None = None
    """Token ids that end a reply, besides the model's own."""
    sampler_int8: bool = False
    """Sample with int8 weights, quantised afresh for each rollout."""
    sampler_url: Annotated[Names, Field(min_length=1)] | None = Field(None, repr=False)  # it may hold a password
    """Sample from the vLLM servers at these addresses. Each must see --output under the same path."""
    start_vllm: str | None = None
    """Start this vllm executable with the flags that the run needs, sample from it, and end it with the run."""
    sampler_timeout: PositiveFloat | None = None
    """Seconds that vLLM may stay silent or paused, or take to come back after a restart. Default: 600."""
    sampler_rows: PositiveInt = 128
    """Replies that are decoded at once."""
    sampler_cache_gib: PositiveFloat | None = None
    """Limit on the built-in sampler's cache. Default: a share of the free memory."""
    train_on_truncated: bool = True
    """Train on replies that hit the length limit. If off, as in DAPO, their rewards still enter the baseline."""
    steps_per_rollout: PositiveInt = 1
    """Sample for N steps at once, each with its own prompts and its own denominator."""
    rollout_epochs: PositiveInt = 1
    """Train on each sampled batch N times."""
    on_policy: bool = False
    """Hold the policy ratio at 1 even when a rollout feeds several steps."""
    lag: NonNegativeInt = 0
    """Sample from weights that are N steps old, so that sampling overlaps with training."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self.only_with(self.uses_vllm, "sampler_url or start_vllm", "sampler_timeout")
        builtin = ("sampler_int8", "sampler_cache_gib", "bitwise")
        yield from self.only_with(not self.uses_vllm, "the built-in sampler", *builtin)
        if self.sampler_url and self.start_vllm:
            yield "start_vllm starts a server of its own: remove either that or sampler_url"
        addresses = [without_login(url).rstrip("/").removesuffix("/v1") for url in self.sampler_url or ()]
        if not all(address.startswith(("http://", "https://")) for address in addresses):
            yield "sampler_url must start with http:// or https://"
        if any("?" in address for address in addresses):
            yield "sampler_url cannot have a query. Put the server's key in the variable VLLM_API_KEY"
        if len(set(addresses)) < len(addresses):
            yield "sampler_url names a server twice: remove one"
        if self.sampler_int8 and self.quantize:
            yield "with quantize the sampler runs on quantised weights already: remove sampler_int8"

    @property
    @override
    def batches_per_round(self) -> int:
        return self.steps_per_rollout  # a round is one rollout

    @property
    @override
    def passes_per_round(self) -> int:
        return self.rollout_epochs

    @property
    @override
    def steps_behind(self) -> int:
        return self.lag

    @property
    def trains(self) -> bool:
        """Return false for the options that `isograd eval` makes up, in order to run only an evaluation."""
        return bool(self.data or self.steps)

    @property
    def held_out_sampling(self) -> tuple[int, float]:
        """Return how many episodes an evaluation plays for each prompt, and at which temperature."""
        return 1, self.temperature

    @property
    def uses_vllm(self) -> bool:
        """Return whether samples come from vLLM, and not from the built-in sampler."""
        return bool(self.sampler_url or self.start_vllm)

    @property
    def samples_with_other_numbers(self) -> bool:
        """Return whether the sampler rounds in another way than the trainer, even where both hold the same weights."""
        return self.uses_vllm or self.sampler_int8

    @property
    def scores_drawn_tokens(self) -> bool:
        """Return whether the loss depends on which token was drawn. Comparing whole distributions does not."""
        return bool(self.loss) or self.objective_name != "distill_full"

    @property
    def replays_support(self) -> bool:
        """Return whether training normalises over the tokens that top-k and top-p kept.

        Distillation never does. A student must hear that the teacher prefers a token outside the student's support.
        """
        truncates = self.top_k is not None or self.top_p < 1
        return truncates and self.replay_support and self.method != "distill" and self.rules.follows_the_sampler

    @property
    def ratio_is_one(self) -> bool:
        """Return true if a rollout feeds a single step. The correction, not the ratio, accounts for a lag."""
        return self.on_policy or self.steps_per_rollout * self.rollout_epochs == 1

    @property
    @override
    def longest_reply(self) -> int | None:
        return self.max_new_tokens

    @property
    def episode_tokens(self) -> int:
        """Return how many tokens the memory plan allows for after a prompt."""
        return self.max_new_tokens

    @override
    def loss_parameters(self) -> dict[str, Any]:
        return self.stated(*PolicyParameters.model_fields) | self.correction_parameters()

    @property
    @override
    def default_correction(self) -> dict[str, Any]:
        has_mismatch = self.lag or (self.samples_with_other_numbers and self.rules.follows_the_sampler)
        applies = has_mismatch and not self.loss and self.scores_drawn_tokens
        return {"level": "token", "clip": (None, _CORRECTION_LIMIT)} if applies else {}

    @override
    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"sampler_timeout": 600.0}


class RLConfig(HeldOutSampleOptions, PlayerOptions, SamplingConfig):
    """Holds the options of the methods that learn from a reward."""

    default_objective = "ppo"

    data: Names = Field([])
    """JSONL, JSON, Parquet, CSV or TSV files, folders or patterns; or Hub data sets, as OWNER/NAME[:SUBSET[:SPLIT]].
    Required, unless --env makes its own tasks."""
    objective: (
        Literal["ppo", "gspo", "cispo", "sapo", "dro", "gmpo", "vespo", "reinforce", "importance_sampling"] | None
    ) = None
    """The policy loss. Default: ppo, the clipped loss."""
    kl_reward_coef: NonNegativeFloat | None = None
    """Subtract X times log(policy / reference) from the rewards."""
    track_kl: bool = False
    """Report reference_kl even with no KL term. It costs a pass of the policy and one of the reference."""
    overlong_buffer: PositiveInt | None = None
    """As in DAPO, penalise a reply more and more over the last N tokens of --max-new-tokens."""
    overlong_penalty: PositiveFloat | None = None
    """The largest overlong penalty. Default: 1."""
    whiten: bool = False
    """Normalise the step's advantages to mean 0 and variance 1 over its tokens."""
    gamma: float | None = Field(None, ge=0, le=1)
    """The discount for each token. Default: 1."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        if not self.has_reward:
            yield "reward is required, unless env or agent gives one: add --reward"
        if not self.data and not self.env:
            yield "--data is required, unless an environment makes its own tasks"
        elif not self.data and not self.steps:
            yield "with no data there are no epochs: add --steps"
        if not self.data and (self.eval_split or 1) < 1:
            yield "with no data, eval_split is the number of held-out tasks: give a whole number"
        if self.bitwise and self.has_turns:
            yield "bitwise does not cover tools, env or agent, whose timing decides which calls share a matmul"
        yield from self.only_with(self.overlong_buffer, "overlong_buffer", "overlong_penalty")
        if (self.overlong_buffer or 0) > self.max_new_tokens:
            yield "overlong_buffer cannot be longer than max_new_tokens"

    @property
    @override
    def has_held_out(self) -> bool:
        return super().has_held_out or bool(self.env and not self.data and (self.eval_every or self.keep_best))

    @property
    @override
    def held_out_sampling(self) -> tuple[int, float]:
        samples = self.eval_samples or 1
        default = self.temperature if samples > 1 else 0.0
        return samples, default if self.eval_temperature is None else self.eval_temperature

    @property
    @override
    def longest_reply(self) -> int | None:
        turns = self.max_turns if self.has_turns else 1
        return turns * self.max_new_tokens if turns else None

    @property
    def episode_tokens(self) -> int:
        """Return an episode's planned length, assuming that each reply but the last gets an equally long answer."""
        turns = self.max_turns or (_PLANNED_TURNS if self.has_turns else 1)
        return (2 * turns - 1) * self.max_new_tokens

    @override
    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"gamma": 1.0, "overlong_penalty": 1.0}


class GRPOConfig(RLConfig):
    """Train a model by RL without a critic (GRPO, Dr. GRPO, DAPO, GSPO, CISPO, RLOO, REINFORCE++)."""

    method = "grpo"
    common_options = "model data reward output steps batch_size group_size max_new_tokens lr lora_rank"
    help_example = f"""
        echo '{{"question": "What is 2 + 2? Give only the number.", "answer": "4"}}' > example.jsonl
        isograd grpo --model {EXAMPLE_MODEL} --data example.jsonl --reward exact_match --max-new-tokens 16
    """

    group_size: PositiveInt = 8
    """Replies sampled for each prompt."""
    advantage: Literal["group", "return"] = "group"
    """Compare a reward with its group's, or use the discounted return (REINFORCE++)."""
    baseline: Literal["mean", "leave_one_out"] | None = None
    """The baseline that is subtracted from a reward. Default: its group's mean."""
    scale: Literal["group_std", "leave_one_out_std", "batch_std", "none"] | None = None
    """The standard deviation that divides the advantage. Default: group_std."""
    scale_eps: NonNegativeFloat | None = None
    """Add X to the standard deviation. Default: 1e-6."""
    scale_ddof: int | None = Field(None, ge=0, le=1)
    """1, the default, for the sample standard deviation; 0 for the population's."""
    skip_zero_std: bool = False
    """Do not divide where the standard deviation is 0."""
    singleton: Literal["zero", "raw"] | None = None
    """The advantage in a group of one reply. Default: zero."""
    dynamic_sampling: bool = False
    """As in DAPO, replace each group whose rewards are all equal with another prompt's group."""
    dynamic_sampling_tries: PositiveInt | None = None
    """The most extra batches that --dynamic-sampling draws in a step. Default: 4."""

    @property
    @override
    def spare_batches(self) -> int:
        return self.dynamic_sampling_tries or 0

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        by_group = self.advantage == "group"
        yield from self.only_with(by_group, "advantage group", "baseline", "scale", "singleton")
        is_scaled = by_group and self.scale != "none"
        yield from self.only_with(is_scaled, "a scale", "scale_eps", "scale_ddof", "skip_zero_std")
        yield from self.only_with(not by_group, "advantage return", "gamma")
        yield from self.only_with(self.group_size == 1, "group_size 1", "singleton")
        yield from self.only_with(self.group_size > 1, "a group_size above 1", "dynamic_sampling")
        yield from self.only_with(self.dynamic_sampling, "dynamic_sampling", "dynamic_sampling_tries")
        if by_group and self.group_size == 1 and self.singleton != "raw":
            yield "with group_size 1 every advantage is 0: raise it, or use singleton raw"

    @override
    def defaults(self) -> dict[str, Any]:
        scaling = {"scale": "group_std", "scale_eps": 1e-6, "scale_ddof": 1}
        tries = {"dynamic_sampling_tries": 4} if self.dynamic_sampling else {}
        return super().defaults() | scaling | tries | {"baseline": "mean", "singleton": "zero"}


class PPOConfig(RLConfig):
    """Train a model by RL with a value head and generalised advantage estimation (PPO)."""

    method = "ppo"
    common_options = "model data reward output steps batch_size max_new_tokens lr lora_rank"
    help_example = f"""
        echo '{{"question": "What is 2 + 2? Give only the number.", "answer": "4"}}' > example.jsonl
        isograd ppo --model {EXAMPLE_MODEL} --data example.jsonl --reward exact_match --max-new-tokens 16
    """

    batch_size: PositiveInt = 16
    """Prompts in one step, over all ranks."""
    group_size: PositiveInt = 1
    """Replies sampled for each prompt."""
    whiten: bool = True
    """Normalise the step's advantages to mean 0 and variance 1 over its tokens."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    lam_returns: float | None = Field(None, ge=0, le=1)
    """A separate lambda for the value head's targets."""
    value_coef: NonNegativeFloat = 0.1
    """The weight of the value loss, which also trains the layers that the policy uses."""
    value_clip: PositiveFloat | None = None
    """Clip the value to within X of its value at the rollout."""
    value_lr: NonNegativeFloat | None = None
    """Learning rate of the score or value head, which starts at zero. Default: 10 times --lr."""

    @override
    def defaults(self) -> dict[str, Any]:
        return with_value_lr(super().defaults(), self.lr)


class DistillConfig(DistillParameters, SamplingConfig):
    """Train a student to match a teacher on the student's own replies (on-policy distillation)."""

    method = "distill"
    default_objective = "distill_full"
    common_options = "model teacher data output steps batch_size max_new_tokens lr lora_rank"
    help_example = f"""
        echo '{{"prompt": "The sea is"}}' > example.jsonl
        isograd distill --model {EXAMPLE_MODEL} --data example.jsonl --teacher HuggingFaceTB/SmolLM2-360M-Instruct
    """

    teacher: str
    """The teacher model. It needs the student's vocabulary."""
    objective: Literal["distill_full", "distill_sampled"] | None = None
    """Compare whole distributions (the default), or only the sampled tokens, under the --kl-* options."""
    group_size: PositiveInt = 1
    """Replies sampled for each prompt."""

    @override
    def loss_parameters(self) -> dict[str, Any]:
        return super().loss_parameters() | self.stated(*DistillParameters.model_fields)
