"""The offline audit, which calls a step function on small batches that are built to expose faults."""
