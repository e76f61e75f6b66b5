# DAPO's loss: a token mean, a higher upper clip, and no training on replies that were cut off.
# python examples/sums.py && isograd grpo --config examples/dapo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
reward: examples/rewards.py:closeness
max_new_tokens: 8
steps: 40
lr: 1e-5
aggregation: token_mean
steps_per_rollout: 2
clip_low: 0.2
clip_high: 0.28
train_on_truncated: false
