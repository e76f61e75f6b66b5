"""Represent examples as token sequences, and pack them into micro-batches. Nothing here imports transformers."""
