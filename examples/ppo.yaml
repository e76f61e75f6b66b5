# PPO with a value head and GAE.
# python examples/sums.py && isograd ppo --config examples/ppo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
reward: examples/rewards.py:closeness
max_new_tokens: 8
steps: 40
lr: 1e-5
batch_size: 8
group_size: 4
lam: 0.95
value_coef: 0.1
