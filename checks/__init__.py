"""Hold the heavy checks: `zoo` on every model family, `gpu` and `vllm` on the real ones."""
