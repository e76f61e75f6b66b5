"""Read and write the formats of weights: safetensors, 16-bit rounding, quantised layers and checkpoints."""
