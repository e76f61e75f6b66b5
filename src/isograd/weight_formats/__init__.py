"""The forms in which weights are stored: safetensors, 16-bit rounding, quantised layers and checkpoints."""
