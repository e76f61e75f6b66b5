"""The keywords of the Python calls, for editors and type checkers. `make generated` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from isograd.api.arguments import Data, Function, Model, Path, Tokenizer
from isograd.train.callbacks import Callback


class _Call(TypedDict, total=False):
    config: Path | None
    """A YAML file of options. Keywords win."""


class _Training(_Call, total=False):
    callbacks: Callback | Sequence[Callback] | None
    """Called with a `Step` after each step."""


class _SourceOptions(TypedDict, total=False):
    model: Model
    """A Hub name, or the folder of a model, an adapter or a run."""
    trust_remote_code: bool
    """Run code that comes with a model or its tokenizer."""


class _TokenizerOptions(TypedDict, total=False):
    tokenizer: Tokenizer | None
    """A Hub name or a folder. Default: that of --model."""
    chat_template: Path | None
    """A Jinja file, in place of the tokenizer's chat template. The export gets it too."""
    template_options: Mapping[str, Any] | None
    """Keywords for the chat template, as in: enable_thinking=false reasoning_effort=low. Default: those of --model."""


class _RecordOptions(TypedDict, total=False):
    data: Data
    """Files, folders or patterns of JSONL, JSON, Parquet, CSV or TSV; or Hub sets, as OWNER/NAME[:SUBSET[:SPLIT]]."""
    columns: Mapping[str, str] | None
    """Which column holds what, as in: question=query answer=extra.reply."""
    ignore_keys: str | Sequence[str] | None
    """Train without these keys of a record, which would otherwise be refused."""
    data_encoding: str | None
    """Of text files, such as cp1252. Default: UTF-8, or UTF-16 or UTF-32 where a file shows it."""
    max_length: int | None
    """Longest sequence, in tokens. Default: the model's own limit."""


class _DataOptions(TypedDict, total=False):
    eval_data: Data | None
    """Held-out data, evaluated before the first step and after the last."""


class _ModelOptions(TypedDict, total=False):
    device: str | torch.device | None
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    dtype: Literal["float32", "bfloat16", "float64"] | torch.dtype | None
    """What the layers compute in. Gradients are float32 or wider. Default: bfloat16 on a GPU, else float32."""
    micro_batch_tokens: int | None
    """Tokens in one micro-batch. Changes speed and memory only. Default: what fits, up to 1024 (GPU: 8192)."""
    share_prefixes: bool
    """Compute a prefix that several sequences have in common only once. Changes speed and memory only."""
    activation_checkpointing: bool
    """Recompute layers in the backward pass: less memory, a third more time. Left out: if needed. Off: never."""
    compile: bool
    """Run the layers under torch.compile. Changes speed only. Left out: on a CPU, if a run is long enough to gain."""
    rank_timeout: float
    """Under torchrun: seconds that a rank waits for the others before it ends the job."""


class _QuantizeOptions(TypedDict, total=False):
    quantize: Literal["nf4", "int8", "none"] | None
    """Hold the frozen linear layers in 4 or 8 bits. Default: as the adapter in --model was trained."""


class _QuantizeOthersOptions(TypedDict, total=False):
    quantize_others: bool
    """--quantize also holds for a reference, a teacher and a reward model. Off if it was taken from --model."""


class _TrainConfig(TypedDict, total=False):
    data_weights: Sequence[float] | None
    """One for each entry of --data: its share of the records that are drawn. Default: each record equally often."""
    eval_split: float | None
    """Hold out this share of --data or, if 1 or more, so many records, in place of --eval-data."""
    eval_every: int | None
    """Also evaluate every so many steps. With --keep-best, the default is a tenth of the run."""
    keep_best: str | None
    """Also write best/, the model at the best value of this held-out metric: eval_loss, eval_reward, max:NAME, ..."""
    output: Path | None
    """The run folder. Default: runs/METHOD-DATE-TIME."""
    overwrite: bool
    """Replace the run that the folder already holds, once the new one has taken a step."""
    dry_run: bool
    """Check the data, print the memory plan, and stop. Loads no weights and writes nothing."""
    save_every: int | None
    """Save a checkpoint every so many steps, and keep one at the end. One is saved about every ten minutes anyway."""
    keep_checkpoints: int
    """Keep this many of the latest checkpoints."""
    save_dtype: Literal["published", "float32", "bfloat16", "float16"] | None
    """Of the whole models that are written. published is the type before any run. Default: float32, as trained."""
    resume: bool
    """Continue the run in --output from its checkpoint. Options default to that run's own."""
    shard: bool
    """Under torchrun: shard weights, gradients and optimiser with FSDP2. Otherwise each rank holds them whole."""
    context_parallel: int
    """Under torchrun: ranks that share each micro-batch's tokens."""
    bitwise: bool
    """The very same weights whatever --micro-batch-tokens and the number of ranks. Slower, and not sharded."""
    threads: int | None
    """CPU threads for each rank. Default: torch's own choice, or 1 with --bitwise, whose bits depend on it."""
    steps: int | None
    """Optimiser steps to take."""
    epochs: int | None
    """Passes over the data, in place of --steps. Default: 1."""
    batch_size: int
    """Records (examples, pairs or prompts) in one step."""
    shuffle: bool
    """Shuffle the data for each epoch."""
    seed: int
    """Decides the data order, LoRA's first weights and every sample."""
    trackers: Literal["tensorboard", "wandb"] | Sequence[Literal["tensorboard", "wandb"]] | None
    """Also send the metrics to these."""
    optimizer: Literal["adamw", "adamw8bit", "muon", "sgd"]
    """The optimiser. muon updates the layers' matrices, and leaves all else to adamw."""
    lr: float | None
    """Learning rate. Default: 1e-5 for sft and reward, 1e-6 for the others, and ten times that with LoRA."""
    warmup_steps: int
    """Steps over which the rate rises to --lr."""
    lr_decay: Literal["constant", "linear", "cosine"]
    """How the rate falls towards 0 after the warm-up."""
    weight_decay: float
    """Applied to matrices, not to norms and biases."""
    adam_betas: tuple[float, float] | None
    """Default: 0.9 0.999."""
    adam_eps: float | None
    """Default: 1e-8."""
    momentum: float | None
    """For sgd, by default none, and for muon, by default 0.95."""
    max_grad_norm: float
    """Clip the step's gradient to this norm, after the division. 0: never."""
    lora_rank: int
    """Train a LoRA adapter of this rank. 0: train all weights. An adapter as --model trains on unless 0 is given."""
    lora_alpha: float | None
    """The adapter is scaled by alpha / rank. Default: 32."""
    lora_targets: str | Sequence[str] | None
    """Names of the layers to adapt. Default: all-linear, which is every linear layer but the head, and any experts."""
    lora_tokens: str | Sequence[str] | None
    """Tokens whose embeddings train too. Default: the added tokens in the data that the base lacks or never trained."""
    lora_dropout: float | None
    """Dropout before the adapter. The gradient then ignores the cut on average only."""
    merge_lora: bool
    """Also write merged/, a whole model with the adapter folded in."""


class _LossOptions(TypedDict, total=False):
    loss: Function | None
    """Your own loss, as FILE.py:FUNCTION, in place of the method's."""
    aggregation: (
        Literal[
            "token_mean",
            "token_sum",
            "token_const",
            "seq_mean_token_mean",
            "seq_mean_token_sum",
            "seq_mean_token_const",
            "group_mean_token_mean",
            "pair_mean",
        ]
        | None
    )
    """What is averaged over what. Default: token_mean, but seq_mean_token_mean for gspo, sapo and gmpo."""
    aggregation_length: float | None
    """The constant of seq_mean_token_const. Default: --max-new-tokens (times --max-turns), or else the length limit."""
    aggregation_denominator: float | None
    """The constant of token_const."""
    count_empty: bool
    """Sequences with no scored token count in a mean over sequences."""
    moe_aux_coef: float | None
    """Add the load-balancing loss of a mixture-of-experts model, times this."""


class _TokenParameters(TypedDict, total=False):
    entropy_coef: float | None
    """Subtract the entropy, times this. 0 only reports it."""
    entropy_aggregation: (
        Literal[
            "token_mean",
            "token_sum",
            "token_const",
            "seq_mean_token_mean",
            "seq_mean_token_sum",
            "seq_mean_token_const",
            "group_mean_token_mean",
            "pair_mean",
        ]
        | None
    )
    """Another aggregation for the entropy alone."""
    z_coef: float | None
    """Add the squared log-sum-exp of the logits, times this."""


class _ReferenceOptions(TypedDict, total=False):
    reference: Model | None
    """The model that DPO, KTO or a KL term measures from. Default: --model, as the run found it."""


class _BetaParameter(TypedDict, total=False):
    beta: float | None
    """How closely to keep to the reference. Default: 0.1."""


class _PreferenceParameters(TypedDict, total=False):
    variant: Literal["sigmoid", "robust", "hinge", "ipo"] | None
    """The pair loss. Default: sigmoid."""
    label_smoothing: float | None
    """The share of pairs taken to be labelled the wrong way round."""
    margin_shift: float | None
    """Subtracted from the chosen reply's lead, before --beta."""
    reference_free: bool
    """Use no reference model."""
    length_normalize: bool
    """Compare the replies' mean log-probabilities, not their sums."""
    sft_coef: float | None
    """Add the chosen reply's negative log-likelihood, times this."""
    sft_length_normalize: bool
    """Divide that by the reply's length."""


class _KTOParameters(TypedDict, total=False):
    desirable_weight: float | None
    """Multiplies the loss of replies whose label is true. Default: 1."""
    undesirable_weight: float | None
    """Multiplies the loss of the others. Raise the weight of the rarer kind. Default: 1."""


class _RewardModelConfig(TypedDict, total=False):
    center_coef: float | None
    """Add the square of the sum of a pair's two scores, times this, which keeps the scores near 0."""
    value_lr: float | None
    """Learning rate of the score's head, which starts at zero. Default: 10 times --lr."""


class _PolicyParameters(TypedDict, total=False):
    clip_low: float | None
    """ppo and gspo clip the ratio at 1 - this. Default: 0.2. gmpo clips its logarithm, at 0.4 by default."""
    clip_high: float | None
    """Likewise, at 1 + this."""
    dual_clip: float | None
    """Cap the ratio at this where the advantage is negative."""
    gspo_grad: Literal["pooled", "local"] | None
    """Whether gspo differentiates the sequence's ratio (the default), or each token's own."""
    ratio_min: float | None
    """cispo's lower bound on the ratio itself."""
    ratio_max: float | None
    """cispo's upper bound on the ratio itself."""
    tau_pos: float | None
    """sapo's temperature for positive advantages. Default: 1."""
    tau_neg: float | None
    """sapo's temperature for the others. Default: 1.05."""
    dro_beta: float | None
    """The weight of dro's quadratic penalty."""
    k_pos: float | None
    """vespo's exponent for advantages of 0 and above. Default: 2."""
    lambda_pos: float | None
    """vespo's rate for those. Default: 3."""
    k_neg: float | None
    """vespo's exponent for negative advantages. Default: 3."""
    lambda_neg: float | None
    """vespo's rate for those. Default: 2."""
    kl_coef: float | None
    """Add the KL divergence from the reference, times this. Default: 0, and no reference is run."""
    kl_estimator: Literal["k1", "k2", "k3", "abs"] | None
    """Default: k3. As a loss term, k1 needs --kl-weight or --kl-grad."""
    kl_weight: Literal["ratio", "seq_ratio", "sampler_ratio", "score"] | None
    """Multiply the estimate by this ratio, with its gradient."""
    kl_input_clamp: float | None
    """Bound on the size of the log-ratio that enters the estimator."""
    kl_output_clamp: float | None
    """Bound on the size of the estimate."""
    kl_grad: Literal["k2"] | None
    """Keep the estimator's value, but take the gradient of k2."""
    ratio_keep: tuple[float | None, float | None] | None
    """Zero the loss of tokens whose policy ratio is outside LOW HIGH. Either may be null."""
    negative_drift_limit: float | None
    """Zero negative-advantage sequences whose mean log(sampler / policy) is above this."""
    track_mismatch: bool
    """Report the sampler mismatch metrics even with no correction."""


class _CorrectionOptions(TypedDict, total=False):
    correction: Literal["token", "seq_sum", "seq_mean"] | None
    """Weigh each token by trainer / sampler probability, at this level."""
    correction_clip: tuple[float | None, float | None] | None
    """Truncate the weights to LOW HIGH. Either may be null."""
    correction_keep: tuple[float | None, float | None] | None
    """Zero the weights outside LOW HIGH. The tokens still count."""
    correction_keep_level: Literal["token", "seq_sum", "seq_mean"] | None
    """Test --correction-keep on the weight of this level."""
    correction_normalize: bool
    """Divide the weights by their mean over the step."""
    correction_numerator: Literal["old", "current"] | None
    """The trainer's probability is from before the rollout's updates (the default), or from now."""
    reject_bounds: tuple[float | None, float | None] | None
    """Remove tokens whose mismatch statistic is outside LOW HIGH, from the counts too."""
    reject_stat: Literal["k1", "k2", "k3"] | None
    """That statistic. k1, the default, is tested as the ratio sampler / trainer."""
    reject_pool: Literal["token", "sum", "mean", "max"] | None
    """Test each token (the default), or its sequence's sum, mean or maximum."""


class _SamplingConfig(TypedDict, total=False):
    group_size: int
    """Samples for each prompt."""
    max_new_tokens: int
    """Longest reply. In an episode, that of each model call."""
    temperature: float
    """Of sampling, and of the policy that is trained."""
    top_k: int | None
    """Sample from this many likeliest tokens only. Training uses the whole softmax."""
    top_p: float
    """Sample from the likeliest tokens that add up to this. Training uses the whole softmax."""
    stop: str | Sequence[str] | None
    """Strings that end a reply."""
    stop_tokens: Sequence[int] | None
    """Token ids that end a reply, beside the model's own."""
    sampler_int8: bool
    """Sample with int8 weights, quantised afresh for each rollout."""
    sampler_url: str | None
    """Sample from the vLLM server at this address. It must see --output under the same path."""
    sampler_timeout: float | None
    """Seconds for which it may send nothing at all, while it loads weights or samples. Default: 600."""
    sampler_rows: int
    """Samples that grow at once. Changes speed and memory only."""
    sampler_cache_gib: float | None
    """Bound on the built-in sampler's cache. Changes speed and memory only. Default: a share of what is free."""
    train_on_truncated: bool
    """Train on replies that hit the length limit. Off is DAPO's overlong filter. Their rewards stay in the baseline."""
    steps_per_rollout: int
    """Sample for this many steps at once, each with its own prompts and its own denominator."""
    rollout_epochs: int
    """Take each of those steps this many times."""
    on_policy: bool
    """Hold the policy ratio at 1 even when a rollout feeds several steps."""
    lag: int
    """Sample from weights that are this many steps old, so that rollouts overlap with training. 0: do not overlap."""


class _RewardOptions(TypedDict, total=False):
    reward: Function | Path | Sequence[Function | Path] | None
    """exact_match, math, a reward model, or FILE.py:FUNCTION as for TRL or verl. Summed, with --env's or --agent's."""
    reward_weights: Sequence[float] | None
    """One weight for each reward. Default: all 1."""
    reward_timeout: float | None
    """Seconds in which a reward function must score a batch, or the run saves and ends. Default: no limit."""
    missing_reward: float | None
    """What an episode with no reward counts as, as when an agent runs out of turns. Default: 0, if that is low."""
    tools: Function | Sequence[Function] | None
    """Functions that the model may call, each as FILE.py:FUNCTION. As TRL's tools."""
    env: Function | None
    """FILE.py:CLASS, whose public methods are tools, beside reset and get_reward. As TRL's environment_factory."""
    agent: Function | None
    """FILE.py:FUNCTION, called as f(record, base_url, api_key). It plays one episode, and returns its reward."""
    max_turns: int | None
    """Model calls in an episode. Default: as many as the length limit allows."""
    episode_timeout: float | None
    """Seconds that an episode may spend outside the model's calls, or it fails. Default: 600."""
    response_template: Path | None
    """A JSON file that tells transformers how to parse a reply's tool calls, in place of the tokenizer's."""


class _RewardConfig(TypedDict, total=False):
    objective: (
        Literal["ppo", "gspo", "cispo", "sapo", "dro", "gmpo", "vespo", "reinforce", "importance_sampling"] | None
    )
    """The policy loss. Default: ppo, the clipped one."""
    kl_reward_coef: float | None
    """Subtract log(policy / reference) from the rewards, times this."""
    track_kl: bool
    """Report reference_kl even with no KL term. That takes a pass of the policy and one of the reference."""
    overlong_buffer: int | None
    """As in DAPO: over the last so many tokens of --max-new-tokens, a penalty on the reward grows from 0."""
    overlong_penalty: float | None
    """What that penalty grows to. Default: 1."""
    whiten: bool
    """Bring the advantages to mean 0 and variance 1 over the step's scored tokens."""
    gamma: float | None
    """Discount for each token. Default: 1."""


class _GRPOConfig(TypedDict, total=False):
    advantage: Literal["group", "return"]
    """Compare a reward with its group's, or use the discounted return (REINFORCE++)."""
    baseline: Literal["mean", "leave_one_out"] | None
    """What is subtracted from a reward. Default: its group's mean."""
    scale: Literal["group_std", "leave_one_out_std", "batch_std", "none"] | None
    """What the result is divided by. Default: group_std."""
    scale_eps: float | None
    """Added to that deviation. Default: 1e-6."""
    scale_ddof: int | None
    """1, the default, for the sample deviation; 0 for the population's."""
    skip_zero_std: bool
    """Do not divide where the deviation is 0."""
    singleton: Literal["zero", "raw"] | None
    """The advantage of a group of one. Default: zero."""
    dynamic_sampling: bool
    """As in DAPO: replace each group whose rewards are all equal by the group of another prompt."""
    dynamic_sampling_tries: int | None
    """The most batches of other prompts that a step samples for that. Default: 4."""


class _PPOConfig(TypedDict, total=False):
    lam: float
    """GAE's lambda."""
    lam_returns: float | None
    """Another lambda for the value head's targets."""
    value_coef: float
    """The weight of the value loss, which also trains the layers that the policy uses."""
    value_clip: float | None
    """Clip the value's move from the rollout's value to this."""
    value_lr: float | None
    """Learning rate of the value head, which starts at zero. Default: 10 times --lr."""


class _DistillParameters(TypedDict, total=False):
    divergence: Literal["reverse_kl", "forward_kl", "mixed_kl", "jsd"] | None
    """For distill_full. Default: reverse_kl."""
    mix: float | None
    """The teacher's share in mixed_kl and jsd. Default: 0.5."""
    divergence_temperature: float | None
    """Both distributions are compared at this temperature. Default: 1."""
    student_logprob_floor: float | None
    """For forward_kl: the student's log-probabilities count as at least this."""
    loss_clamp: float | None
    """Bound on the size of each token's distance from the teacher."""
    as_advantage: bool
    """Use minus that distance as the advantage of a ppo loss, rather than differentiating it."""


class _DistillConfig(TypedDict, total=False):
    teacher: Model
    """A model with the student's vocabulary."""
    objective: Literal["distill_full", "distill_sampled"] | None
    """Compare whole distributions (the default), or the sampled token's probability, with the --kl-* options."""


class _DrawOptions(TypedDict, total=False):
    max_new_tokens: int | None
    """Longest reply. In an episode, that of each model call. Default: 256."""
    temperature: float | None
    """0 is greedy. Default: 0, but 1 for several --samples."""
    top_k: int | None
    """Sample from this many likeliest tokens only."""
    top_p: float | None
    """Sample from the likeliest tokens that add up to this."""
    stop: str | Sequence[str] | None
    """Strings that end a reply."""
    seed: int
    """Decides every sample."""


class _EvalConfig(TypedDict, total=False):
    samples: int | None
    """Replies to each prompt, from which pass@k is estimated for k up to this. Default: 1."""
    pass_reward: float | None
    """A reply passes if its reward is at least this. Default: 1."""
    method: Literal["sft", "dpo", "kto", "reward"] | None
    """Whose loss to give. Default: reward for a reward model, dpo with --reference, and otherwise sft."""
    reference: Model | None
    """The model that the loss of dpo or kto measures from."""
    beta: float | None
    """Of that loss. Default: 0.1."""


class _ExportConfig(TypedDict, total=False):
    output: Path | None
    """A folder that is new or empty."""
    dtype: Literal["published", "float32", "bfloat16", "float16"]
    """Of the weights. published is the type that the model had before any run."""


class _ChatConfig(TypedDict, total=False):
    system: str | None
    """A system message."""


class SFTKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _TokenParameters,
    _Training,
):
    """Of `isograd.sft`."""


class DPOKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _ReferenceOptions,
    _BetaParameter,
    _PreferenceParameters,
    _Training,
):
    """Of `isograd.dpo`."""


class KTOKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _ReferenceOptions,
    _BetaParameter,
    _KTOParameters,
    _Training,
):
    """Of `isograd.kto`."""


class RewardModelKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _RewardModelConfig,
    _Training,
):
    """Of `isograd.reward`."""


class GRPOKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _ReferenceOptions,
    _TokenParameters,
    _PolicyParameters,
    _CorrectionOptions,
    _SamplingConfig,
    _RewardOptions,
    _RewardConfig,
    _GRPOConfig,
    _Training,
):
    """Of `isograd.grpo`."""


class PPOKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _ReferenceOptions,
    _TokenParameters,
    _PolicyParameters,
    _CorrectionOptions,
    _SamplingConfig,
    _RewardOptions,
    _RewardConfig,
    _PPOConfig,
    _Training,
):
    """Of `isograd.ppo`."""


class DistillKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _DataOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _TrainConfig,
    _LossOptions,
    _ReferenceOptions,
    _TokenParameters,
    _PolicyParameters,
    _CorrectionOptions,
    _SamplingConfig,
    _DistillParameters,
    _DistillConfig,
    _Training,
):
    """Of `isograd.distill`."""


class EvalKeywords(
    _SourceOptions,
    _TokenizerOptions,
    _RecordOptions,
    _ModelOptions,
    _QuantizeOptions,
    _QuantizeOthersOptions,
    _DrawOptions,
    _RewardOptions,
    _EvalConfig,
    _Call,
):
    """Of `isograd.eval`."""


class ExportKeywords(_SourceOptions, _QuantizeOptions, _ExportConfig, _Call):
    """Of `isograd.export`."""


class ChatKeywords(
    _SourceOptions, _TokenizerOptions, _ModelOptions, _QuantizeOptions, _DrawOptions, _ChatConfig, _Call
):
    """Of `isograd.chat`."""
