format_version: 3
isograd_version: 0.1.0
method: grpo
model: HERE/base
data:
- HERE/data.jsonl
dtype: float32
share_prefixes: true
rank_timeout: 1800.0
quantize_others: true
output: supports-run-3
keep_checkpoints: 1
shard: true
context_parallel: 1
bitwise: false
steps: 3
batch_size: 1
shuffle: true
seed: 0
optimizer: adamw
lr: 0.05
warmup_steps: 0
lr_decay: constant
weight_decay: 0.0
max_grad_norm: 1.0
lora_rank: 2
lora_targets:
- q_proj
merge_lora: false
aggregation: token_mean
count_empty: true
track_mismatch: false
correction_normalize: false
group_size: 3
max_new_tokens: 5
temperature: 1.0
top_k: 4
top_p: 1.0
replay_support: true
sampler_int8: false
sampler_rows: 128
train_on_truncated: true
steps_per_rollout: 3
rollout_epochs: 1
on_policy: false
lag: 0
reward:
- HERE/reward.py:token_sum
track_kl: false
whiten: false
advantage: group
skip_zero_std: false
dynamic_sampling: false
objective: ppo
clip_low: 0.2
clip_high: 0.2
lora_alpha: 32.0
adam_betas:
- 0.9
- 0.999
adam_eps: 1.0e-08
reward_weights:
- 1.0
scale: group_std
scale_eps: 1.0e-06
scale_ddof: 1
baseline: mean
left_to_defaults: [objective, clip_low, clip_high, lora_alpha, adam_betas, adam_eps,
  reward_weights, scale, scale_eps, scale_ddof, baseline]
