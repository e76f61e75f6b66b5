"""Per-token outputs from hidden states, without ever holding a whole micro-batch of logits."""
