# Supervised fine-tuning.
# python examples/sums.py && isograd sft --config examples/sft.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/sums/train_solved.jsonl
eval_data: runs/sums/held_out_solved.jsonl
steps: 20
