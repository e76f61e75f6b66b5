# The keywords of the Python calls, for editors and type checkers. `make generated` writes this file.
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from isograd.api.arguments import Data, Function, Model, Path, Tokenizer
from isograd.train.callbacks import Callback

class _Training(TypedDict, total=False):
    model: Model
    revision: str | None
    trust_remote_code: bool
    tokenizer: Tokenizer | None
    chat_template: Path | None
    template_options: Mapping[str, Any] | None
    image_options: Mapping[str, Any] | None
    data: Data
    columns: Mapping[str, str] | None
    ignore_keys: str | Sequence[str] | None
    data_encoding: str | None
    image_root: str | None
    max_length: int | None
    overlong: Literal['split', 'drop', 'cut']
    limit: int | None
    system: str | None
    eval_data: Data | None
    device: str | torch.device | None
    dtype: Literal['float32', 'bfloat16', 'float64'] | torch.dtype | None
    micro_batch_tokens: int | None
    share_prefixes: bool
    activation_checkpointing: bool | None
    compile: bool | None
    rank_timeout: float
    quantize: Literal['nf4', 'int8', 'none'] | None
    quantize_others: bool
    metrics_by: str | None
    data_weights: Sequence[float] | None
    eval_split: float | None
    eval_every: int | None
    keep_best: str | None
    output: Path | None
    overwrite: bool
    dry_run: bool
    save_every: int | None
    keep_checkpoints: int
    save_dtype: Literal['published', 'float32', 'bfloat16', 'float16'] | None
    resume: bool
    shard: bool | None
    expert_parallel: int | None
    replicas: int | None
    ranks: int | None
    gpu_gib: float | None
    context_parallel: int
    bitwise: bool
    threads: int | None
    steps: int | None
    epochs: float | None
    batch_size: int
    shuffle: bool
    seed: int
    trackers: Literal['tensorboard', 'wandb'] | Sequence[Literal['tensorboard', 'wandb']] | None
    log_tokens: bool
    optimizer: Literal['adamw', 'adamw8bit', 'muon', 'sgd']
    lr: float | None
    warmup_steps: int
    warmup_ratio: float | None
    lr_decay: Literal['constant', 'linear', 'cosine']
    min_lr: float | None
    weight_decay: float
    adam_betas: tuple[float, float] | None
    adam_eps: float | None
    momentum: float | None
    max_grad_norm: float
    train_tower: Literal['projector', 'all'] | None
    lora_rank: int
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None
    lora_tokens: str | Sequence[str] | None
    lora_whole: str | Sequence[str] | None
    lora_dropout: float | None
    merge_lora: bool
    loss: Function | None
    aggregation: Literal['token_mean', 'token_sum', 'token_const', 'seq_mean_token_mean', 'seq_mean_token_sum', 'seq_mean_token_const', 'group_mean_token_mean', 'pair_mean'] | None
    aggregation_length: float | None
    aggregation_denominator: float | None
    count_empty: bool
    moe_aux_coef: float | None
    config: Path | None
    callbacks: Callback | Sequence[Callback] | None

class _Sampling(_Training, total=False):
    reference: Model | None
    entropy_coef: float | None
    entropy_aggregation: Literal['token_mean', 'token_sum', 'token_const', 'seq_mean_token_mean', 'seq_mean_token_sum', 'seq_mean_token_const', 'group_mean_token_mean', 'pair_mean'] | None
    z_coef: float | None
    clip_low: float | None
    clip_high: float | None
    dual_clip: float | None
    gspo_grad: Literal['pooled', 'local'] | None
    ratio_min: float | None
    ratio_max: float | None
    tau_pos: float | None
    tau_neg: float | None
    dro_beta: float | None
    k_pos: float | None
    lambda_pos: float | None
    k_neg: float | None
    lambda_neg: float | None
    kl_coef: float | None
    kl_estimator: Literal['k1', 'k2', 'k3', 'abs'] | None
    kl_weight: Literal['ratio', 'seq_ratio', 'sampler_ratio', 'score'] | None
    kl_input_clamp: float | None
    kl_output_clamp: float | None
    kl_grad: Literal['k2'] | None
    ratio_keep: tuple[float | None, float | None] | None
    negative_drift_limit: float | None
    track_mismatch: bool
    correction: Literal['token', 'seq_sum', 'seq_mean', 'none'] | None
    correction_clip: tuple[float | None, float | None] | None
    correction_keep: tuple[float | None, float | None] | None
    correction_keep_level: Literal['token', 'seq_sum', 'seq_mean'] | None
    correction_normalize: bool
    correction_numerator: Literal['old', 'current'] | None
    reject_bounds: tuple[float | None, float | None] | None
    reject_stat: Literal['k1', 'k2', 'k3'] | None
    reject_pool: Literal['token', 'sum', 'mean', 'max'] | None
    group_size: int
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    replay_support: bool
    replay_routes: bool | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    sampler_int8: bool
    sampler_url: str | Sequence[str] | None
    start_vllm: str | None
    sampler_timeout: float | None
    sampler_rows: int
    sampler_cache_gib: float | None
    train_on_truncated: bool
    steps_per_rollout: int
    rollout_epochs: int
    on_policy: bool
    lag: int

class SFT(_Training, total=False):
    entropy_coef: float | None
    entropy_aggregation: Literal['token_mean', 'token_sum', 'token_const', 'seq_mean_token_mean', 'seq_mean_token_sum', 'seq_mean_token_const', 'group_mean_token_mean', 'pair_mean'] | None
    z_coef: float | None
    reward: Function | Path | Sequence[Function | Path] | None
    reward_weights: Sequence[float] | None
    reward_timeout: float | None
    missing_reward: float | None
    pass_reward: float | None
    judge: str | None
    judge_model: str | None
    judge_prompt: Path | None
    judge_concurrency: int | None
    eval_samples: int | None
    eval_temperature: float | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None

class DPO(_Training, total=False):
    reference: Model | None
    beta: float | None
    variant: Literal['sigmoid', 'robust', 'hinge', 'ipo'] | None
    label_smoothing: float | None
    margin_shift: float | None
    reference_free: bool
    length_normalize: bool
    sft_coef: float | None
    sft_length_normalize: bool
    reward: Function | Path | Sequence[Function | Path] | None
    reward_weights: Sequence[float] | None
    reward_timeout: float | None
    missing_reward: float | None
    pass_reward: float | None
    judge: str | None
    judge_model: str | None
    judge_prompt: Path | None
    judge_concurrency: int | None
    eval_samples: int | None
    eval_temperature: float | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None

class KTO(_Training, total=False):
    reference: Model | None
    beta: float | None
    desirable_weight: float | None
    undesirable_weight: float | None

class RewardModel(_Training, total=False):
    center_coef: float | None
    value_lr: float | None

class GRPO(_Sampling, total=False):
    reward: Function | Path | Sequence[Function | Path] | None
    reward_weights: Sequence[float] | None
    reward_timeout: float | None
    missing_reward: float | None
    pass_reward: float | None
    judge: str | None
    judge_model: str | None
    judge_prompt: Path | None
    judge_concurrency: int | None
    tools: Function | Sequence[Function] | None
    mcp: str | Sequence[str] | None
    env: Function | Mapping[str, Function] | None
    agent: Function | None
    max_turns: int | None
    episode_timeout: float | None
    response_template: Path | None
    eval_samples: int | None
    eval_temperature: float | None
    objective: Literal['ppo', 'gspo', 'cispo', 'sapo', 'dro', 'gmpo', 'vespo', 'reinforce', 'importance_sampling'] | None
    kl_reward_coef: float | None
    track_kl: bool
    overlong_buffer: int | None
    overlong_penalty: float | None
    whiten: bool
    gamma: float | None
    advantage: Literal['group', 'return']
    baseline: Literal['mean', 'leave_one_out'] | None
    scale: Literal['group_std', 'leave_one_out_std', 'batch_std', 'none'] | None
    scale_eps: float | None
    scale_ddof: int | None
    skip_zero_std: bool
    singleton: Literal['zero', 'raw'] | None
    dynamic_sampling: bool
    dynamic_sampling_tries: int | None

class PPO(_Sampling, total=False):
    reward: Function | Path | Sequence[Function | Path] | None
    reward_weights: Sequence[float] | None
    reward_timeout: float | None
    missing_reward: float | None
    pass_reward: float | None
    judge: str | None
    judge_model: str | None
    judge_prompt: Path | None
    judge_concurrency: int | None
    tools: Function | Sequence[Function] | None
    mcp: str | Sequence[str] | None
    env: Function | Mapping[str, Function] | None
    agent: Function | None
    max_turns: int | None
    episode_timeout: float | None
    response_template: Path | None
    eval_samples: int | None
    eval_temperature: float | None
    objective: Literal['ppo', 'gspo', 'cispo', 'sapo', 'dro', 'gmpo', 'vespo', 'reinforce', 'importance_sampling'] | None
    kl_reward_coef: float | None
    track_kl: bool
    overlong_buffer: int | None
    overlong_penalty: float | None
    whiten: bool
    gamma: float | None
    lam: float
    lam_returns: float | None
    value_coef: float
    value_clip: float | None
    value_lr: float | None

class Distill(_Sampling, total=False):
    divergence: Literal['reverse_kl', 'forward_kl', 'mixed_kl', 'jsd'] | None
    mix: float | None
    divergence_temperature: float | None
    student_logprob_floor: float | None
    loss_clamp: float | None
    as_advantage: bool
    teacher: Model
    objective: Literal['distill_full', 'distill_sampled'] | None

class Eval(TypedDict, total=False):
    model: Model
    revision: str | None
    trust_remote_code: bool
    tokenizer: Tokenizer | None
    chat_template: Path | None
    template_options: Mapping[str, Any] | None
    image_options: Mapping[str, Any] | None
    data: Data
    columns: Mapping[str, str] | None
    ignore_keys: str | Sequence[str] | None
    data_encoding: str | None
    image_root: str | None
    max_length: int | None
    overlong: Literal['split', 'drop', 'cut']
    limit: int | None
    system: str | None
    device: str | torch.device | None
    dtype: Literal['float32', 'bfloat16', 'float64'] | torch.dtype | None
    micro_batch_tokens: int | None
    share_prefixes: bool
    activation_checkpointing: bool
    compile: bool | None
    rank_timeout: float
    quantize: Literal['nf4', 'int8', 'none'] | None
    quantize_others: bool
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    stop: str | Sequence[str] | None
    seed: int
    metrics_by: str | None
    reward: Function | Path | Sequence[Function | Path] | None
    reward_weights: Sequence[float] | None
    reward_timeout: float | None
    missing_reward: float | None
    pass_reward: float | None
    judge: str | None
    judge_model: str | None
    judge_prompt: Path | None
    judge_concurrency: int | None
    tools: Function | Sequence[Function] | None
    mcp: str | Sequence[str] | None
    env: Function | Mapping[str, Function] | None
    agent: Function | None
    max_turns: int | None
    episode_timeout: float | None
    response_template: Path | None
    output: Path | None
    samples: int | None
    method: Literal['sft', 'dpo', 'kto', 'reward'] | None
    reference: Model | None
    beta: float | None
    config: Path | None

class Export(TypedDict, total=False):
    model: Model
    revision: str | None
    trust_remote_code: bool
    quantize: Literal['nf4', 'int8', 'none'] | None
    output: Path | None
    push: str | None
    public: bool
    dtype: Literal['published', 'float32', 'bfloat16', 'float16'] | torch.dtype
    config: Path | None

class Chat(TypedDict, total=False):
    model: Model
    revision: str | None
    trust_remote_code: bool
    tokenizer: Tokenizer | None
    chat_template: Path | None
    template_options: Mapping[str, Any] | None
    image_options: Mapping[str, Any] | None
    device: str | torch.device | None
    dtype: Literal['float32', 'bfloat16', 'float64'] | torch.dtype | None
    micro_batch_tokens: int | None
    share_prefixes: bool
    activation_checkpointing: bool
    compile: bool | None
    rank_timeout: float
    quantize: Literal['nf4', 'int8', 'none'] | None
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    stop: str | Sequence[str] | None
    seed: int
    system: str | None
    config: Path | None
