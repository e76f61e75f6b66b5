"""Compute attention over a prefix tree: by PyTorch's own kernel, in tiles, or by flex attention."""
