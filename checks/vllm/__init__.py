"""Run vLLM's real server and engine on a CPU, for `make test-vllm`.

vLLM's wheel holds kernels for GPUs only. Its server, scheduler, prefix cache, model runner, weight loader, LoRA manager
and sampler all run here unchanged, with their Triton kernels in Triton's interpreter. `plain_worker.py` replaces the
few compiled kernels by plain torch. Sampling is slow, so this suits tiny models only.
"""
