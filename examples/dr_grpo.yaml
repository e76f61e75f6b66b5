# Dr. GRPO: no division by a reply's length, or by its group's deviation.
# python examples/sums.py && isograd grpo --config examples/dr_grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
reward: examples/rewards.py:closeness
max_new_tokens: 8
steps: 40
lr: 1e-5
aggregation: seq_mean_token_const
scale: none
