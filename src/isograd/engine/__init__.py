"""Run a training step: cut the batch into micro-batches, add up their gradients, and update the weights.

Start with `engine.py`. `policy.py` adds saving and exporting to an engine, and `build.py` makes both from a run's
options.
"""
