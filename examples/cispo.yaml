# CISPO: the ratio is a clamped weight, so every token keeps its gradient.
# python examples/sums.py && isograd grpo --config examples/cispo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
reward: examples/rewards.py:closeness
max_new_tokens: 8
steps: 40
lr: 1e-5
objective: cispo
steps_per_rollout: 2
ratio_max: 4
