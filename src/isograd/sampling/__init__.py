"""Sample text from a model, with the built-in sampler or from a vLLM server (`vllm/`).

Start at `scheduler.py`, which batches requests and repeats one step: a decoder (`decode/`) computes the next logits
over the KV cache (`cache/`), and `draw.py` picks the tokens. `sampler.py` and `generator.py` are the blocking and the
async way to call it.
"""
