"""A client for vLLM's HTTP server. `docs/vllm.md` describes its use."""

from isograd.sampling.vllm.client import VLLMSampler

__all__ = ["VLLMSampler"]
