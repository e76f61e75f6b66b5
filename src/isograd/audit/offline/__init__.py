"""The offline audit calls a step function on small batches that are built to expose faults.

diagnosis       holds `audit()`, and decides which checks run and in what order
checks          compares two calls of the step that must give the same result
token_weights   recovers each token's weight, and matches the weights against `audit.schemes`
probe_runner    calls the step on a probe, through `workers` and `step_call`, and caches the result
probes          defines a probe, the input of one call: `rows` that are split into ranks and micro-batches
collate         turns a probe into tensors. `tiny_model` builds the model, and `reference` runs it in float64
"""
