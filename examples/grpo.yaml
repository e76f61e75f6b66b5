# GRPO as first published: a mean for each sequence, and a KL term.
# python examples/sums.py && isograd grpo --config examples/grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
reward: examples/rewards.py:closeness
max_new_tokens: 8
steps: 40
lr: 1e-5
aggregation: seq_mean_token_mean
kl_coef: 0.04
kl_estimator: k3
