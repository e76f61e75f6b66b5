"""Hold the checks that are too long for CI, or need a GPU: `make zoo` and `make gpu-check` run them."""
