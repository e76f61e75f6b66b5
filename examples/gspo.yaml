# GSPO: one ratio for each sequence, with a tight clip.
# python examples/sums.py && isograd grpo --config examples/gspo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
reward: examples/rewards.py:closeness
max_new_tokens: 8
steps: 40
lr: 1e-5
objective: gspo
steps_per_rollout: 2
clip_low: 3.0e-4
clip_high: 4.0e-4
