"""Compute per-token outputs from hidden states, without ever holding the logits of a whole micro-batch."""
