"""Sample from vLLM servers over HTTP. Start at `client.py`. `docs/scaling.md` describes how to use them."""

from isograd.sampling.vllm.client import VLLMSampler

__all__ = ["VLLMSampler"]
