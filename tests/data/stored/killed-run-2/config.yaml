format_version: 2
isograd_version: 0.1.0
method: sft
model: HERE/base
data:
- HERE/data.jsonl
dtype: float32
share_prefixes: true
rank_timeout: 1800.0
quantize_others: true
output: killed-run-2
keep_checkpoints: 1
shard: true
context_parallel: 1
bitwise: false
steps: 4
batch_size: 2
shuffle: true
seed: 0
optimizer: adamw
lr: 0.01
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
lora_alpha: 32.0
adam_betas:
- 0.9
- 0.999
adam_eps: 1.0e-08
left_to_defaults: [lora_alpha, adam_betas, adam_eps]
