# DPO: the right sum against a near miss.
# python examples/sums.py && isograd dpo --config examples/dpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train_pairs.jsonl
eval_data: runs/sums/held_out_pairs.jsonl
steps: 20
lr: 1e-5
batch_size: 8
beta: 0.5
