"""Run an unmodified ("stock") transformers model on packed examples, and check at load that the result is exact."""
