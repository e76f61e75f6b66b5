"""Check the gradient on two ranks. Both of them run this module."""

import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import formulas
import numpy as np
import torch
import torch.distributed as dist

from checks.gpu.promise import engine_gradient, gradient_and_limit, retry_agrees
from checks.gpu.report import Result
from checks.gpu.setting import DTYPES, SCALAR_LIMITS, Check, Setting, Skip
from isograd import LanguageModel
from isograd.core.ranks import Ranks
from isograd.lora.adapter import add_lora
from isograd.sampling.vllm.nccl import NCCLGroup
from isograd.weight_formats.rounding import dtype_name

# Each way to use two ranks is (whether FSDP shards the weights, how many ranks share a sequence).
_WAYS = {"replicated": (False, 1), "sharded": (True, 1), "sharded with context parallelism": (True, 2)}


def checks(setting: Setting) -> Iterator[Check]:
    """Join the other rank, unless the caller has already, and yield the checks."""
    if not dist.is_initialized():
        setting = _join(setting)
    for name, dtype in DTYPES.items():
        for way, (shard, context_size) in _WAYS.items():
            yield f"{way} in {name}", partial(ranks_agree, setting, dtype, shard, context_size)
        for lora in (False, True):
            name_of_check = f"split experts in {name}" + ", with LoRA" * lora
            yield name_of_check, partial(split_experts_agree, setting, dtype, lora)
    if setting.on_gpu and torch.cuda.device_count() > 1:  # the simulated device has no NCCL
        yield "the broadcast to vLLM's workers", partial(broadcast_arrives, setting)
    yield "sharded, out of memory on one rank", partial(retry_agrees, setting, shard=True)
    yield "isograd grpo", partial(command_runs, setting)


def _join(setting: Setting) -> Setting:
    rank = int(os.environ["RANK"])
    if setting.on_gpu:
        if torch.cuda.device_count() < 2:
            raise Skip("needs two GPUs")
        setting = replace(setting, device=torch.device("cuda", rank))
        torch.cuda.set_device(setting.device)
    backend, meeting_point = "nccl" if setting.on_gpu else "gloo", (setting.folder / "ranks").as_uri()
    dist.init_process_group(backend, meeting_point, timedelta(seconds=180), world_size=2, rank=rank)
    return setting


def ranks_agree(setting: Setting, dtype: torch.dtype, shard: bool, context_size: int) -> Iterator[Result]:
    """Check the gradient when the ranks get unequal numbers of tokens and of micro-batches."""
    batch = setting.batch()
    right, limit = gradient_and_limit(setting.model("qwen3").to(setting.device), batch, dtype)
    stock, ranks = setting.model("qwen3"), Ranks.world(context_size)
    if shard:
        model = LanguageModel(stock, dtype=dtype, ranks=ranks, shard_to=setting.device)
    else:
        model = LanguageModel(stock.to(setting.device), dtype=dtype, ranks=ranks)
    seen = engine_gradient(model, [batch], micro_batch_tokens=len(batch[0].input_ids))
    yield Result.at_most("gradient's error", formulas.distance(seen, right), limit)


def split_experts_agree(setting: Setting, dtype: torch.dtype, lora: bool) -> Iterator[Result]:
    """Check a mixture against one rank, on the same routes. One rank's experts get no row at all."""
    batch = [replace(x, routes=np.tile(np.int16([0, 2]), (len(x.input_ids), 1, 1))) for x in setting.batch()]

    def gradient(**options: Any) -> torch.Tensor:
        stock = setting.model("qwen3_moe", num_hidden_layers=1)
        stock = add_lora(stock, 8, 8, None) if lora else stock
        model = LanguageModel(stock if options.get("shard_to") else stock.to(setting.device), dtype=dtype, **options)
        return engine_gradient(model, [batch], micro_batch_tokens=len(batch[0].input_ids))

    error = formulas.distance(gradient(shard_to=setting.device, expert_parallel=2), gradient(ranks=Ranks()))
    yield Result.at_most("gradient's error", error, SCALAR_LIMITS[dtype_name(dtype)])


def broadcast_arrives(setting: Setting) -> Iterator[Result]:
    """Check isograd's own calls of NCCL. The second rank takes the place of a worker of vLLM."""
    ranks, group = Ranks.world(), NCCLGroup(setting.device)
    group.unique_id = ranks.from_first(group.unique_id)
    sent = torch.arange(2**20, device=setting.device).to(torch.bfloat16)
    arrived = sent.clone() * (ranks.rank == 0)
    group.join(2, ranks.rank)
    group.send([arrived])
    group.abort()
    yield Result.at_most("wrong values", sum(ranks.gather(int((arrived != sent).sum()))), 0)


def command_runs(setting: Setting) -> Iterator[Result]:
    """Check that `isograd grpo` samples from sharded weights, saves a checkpoint and exports."""
    from checks.gpu import commands  # they need packages that the checks above do not

    if dist.get_rank() == 0:
        commands.write_inputs(setting)
    Ranks.world().gather(None)  # the second rank waits for the files
    yield from commands.trains(setting, "grpo", f"{commands.TRAINING['grpo']} --save-every 1 --shard")
