"""Provide vLLM's CPU worker, with plain torch in place of its compiled kernels. vLLM itself imports this."""

import torch
from socket_group import Receiver
from torch.nn.functional import linear, silu
from vllm import _cpu_ops
from vllm.distributed.weight_transfer import nccl_engine
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]


def write_to_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """Store each token's key and value. A cache is [blocks, heads, block size, width], and slot -1 is padding."""
    is_real = slots >= 0
    block_size = key_cache.shape[2]
    blocks, places = slots[is_real] // block_size, slots[is_real] % block_size
    key_cache[blocks, :, places] = key[: len(slots)][is_real]
    value_cache[blocks, :, places] = value[: len(slots)][is_real]


def paged_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    """Let each sequence's new tokens attend to all its cached ones."""
    is_plain = options["causal"] and not options["softcap"] and options["sliding_window"] <= 0
    if not is_plain or options["s_aux"] is not None or options["alibi_slopes"] is not None:
        raise NotImplementedError("only plain causal attention is written out here")
    block_size = key_cache.shape[2]
    for index, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[index : index + 2].tolist())
        positions = torch.arange(length)
        blocks, places = block_table[index, positions // block_size].long(), positions % block_size
        heads_per_key = query.shape[1] // key_cache.shape[1]
        keys = key_cache[blocks, :, places].repeat_interleave(heads_per_key, 1).float()
        values = value_cache[blocks, :, places].repeat_interleave(heads_per_key, 1).float()

        scores = scale * torch.einsum("qhw,khw->hqk", query[rows].float(), keys)
        query_positions = positions[length - scores.shape[1] :]
        scores.masked_fill_(positions > query_positions[:, None], -torch.inf)
        output[rows] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), values)


def mix_experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, isa, unweighted):
    """Add up the outputs of each token's chosen experts, one expert at a time."""
    if activation != "silu" or gate_up_bias is not None or down_bias is not None or unweighted:
        raise NotImplementedError("only gated SiLU experts with no bias are written out here")
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        gate, up = linear(hidden[tokens], gate_up[expert]).chunk(2, -1)
        total.index_add_(0, tokens, linear(silu(gate) * up, down[expert]).float() * weights[tokens, ranks, None])
    output.copy_(total)


_cpu_ops.cpu_attn_reshape_and_cache = write_to_cache
_cpu_ops.cpu_attention_with_kv_cache = paged_attention
cpu_moe.cpu_fused_moe = mix_experts
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch

nccl_engine.worker_init_process_group = lambda info, _: Receiver(info.nccl_unique_id_bytes)
torch.accelerator.current_stream = torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None

# These only prepare the way for the compiled kernels.
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
torch.ops._C.init_cpu_memory_env = lambda nodes: None
utils.check_cpu_sgl_kernel = lambda *_: False
