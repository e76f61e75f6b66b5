format_version: 1
method: reward
model: HERE/base
trust_remote_code: false
data:
- HERE/pairs.jsonl
max_length: 20
eval_data:
- HERE/held_out.jsonl
dtype: float32
share_prefixes: true
rank_timeout: 1800.0
output: reward-run-1
save_every: 2
keep_checkpoints: 1
shard: true
context_parallel: 1
bitwise: false
steps: 2
batch_size: 3
shuffle: true
seed: 0
optimizer: sgd
lr: 0.5
warmup_steps: 0
lr_decay: constant
weight_decay: 0.0
max_grad_norm: 1.0
lora_rank: 1
lora_targets:
- v_proj
merge_lora: false
aggregation: pair_mean
count_empty: true
