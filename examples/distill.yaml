# On-policy distillation over the whole vocabulary.
# python examples/sums.py && isograd distill --config examples/distill.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data: runs/sums/train.jsonl
eval_data: runs/sums/held_out.jsonl
max_new_tokens: 8
steps: 20
lr: 1e-5
batch_size: 8
objective: distill_full
divergence: reverse_kl
