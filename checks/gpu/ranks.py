"""Check the gradient on two ranks. Both of them run this module."""

import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial

import formulas
import torch
import torch.distributed as dist

from checks.gpu.promise import engine_gradient, gradient_and_limit, retry_agrees
from checks.gpu.report import Result
from checks.gpu.setting import DTYPES, Check, Setting, Skip
from isograd import LanguageModel
from isograd.core.ranks import Ranks

# Each way to use two ranks is (whether FSDP shards the weights, how many ranks share a sequence).
_WAYS = {"replicated": (False, 1), "sharded": (True, 1), "sharded with context parallelism": (True, 2)}


def checks(setting: Setting) -> Iterator[Check]:
    """Join the other rank, unless the caller has already, and yield the checks."""
    if not dist.is_initialized():
        setting = _join(setting)
    for name, dtype in DTYPES.items():
        for way, (shard, context_size) in _WAYS.items():
            yield f"{way} in {name}", partial(ranks_agree, setting, dtype, shard, context_size)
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


def command_runs(setting: Setting) -> Iterator[Result]:
    """Check that `isograd grpo` samples from sharded weights, saves a checkpoint and exports."""
    from checks.gpu import commands  # they need packages that the checks above do not

    if dist.get_rank() == 0:
        commands.write_inputs(setting)
    Ranks.world().gather(None)  # the second rank waits for the files
    yield from commands.trains(setting, "grpo", f"{commands.TRAINING['grpo']} --save-every 1")
