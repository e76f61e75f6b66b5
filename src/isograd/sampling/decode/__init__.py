"""Compute the next token's logits for every running request. Most models use the decoder in `cached.py`."""
