"""Check the peak memory that the planner predicts against the real peak."""

import gc
from collections.abc import Iterator
from functools import partial

import formulas
import numpy as np
import torch

from checks.gpu.report import Result
from checks.gpu.setting import Check, Setting
from isograd import Engine, Example, LanguageModel, losses
from isograd.engine.memory.footprint import Workload
from isograd.lora.adapter import add_lora

_TOKENS = 8192
# Four of Qwen3-0.6B's layers, under a smaller vocabulary. There is no tiny size: a prediction ignores small tensors.
_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32_768,
}
# A plan leaves a tenth of the memory spare. A prediction that is too high only costs speed.
_MOST_REAL_OVER_PREDICTED = 1.1
_MOST_PREDICTED_OVER_REAL = 1.5


def checks(setting: Setting) -> Iterator[Check]:
    """Yield the checks. They are skipped on a CPU, which has no counter of its peak memory."""
    setting.needs_gpu()
    for training in ("full", "LoRA"):
        yield training, partial(peak, setting, training == "LoRA", checkpointing=False)
        yield f"{training} with checkpointing", partial(peak, setting, training == "LoRA", checkpointing=True)


def peak(setting: Setting, lora: bool, checkpointing: bool) -> Iterator[Result]:
    """Compare the peaks of a second step, when the optimiser has its state, with two full micro-batches."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    stock = setting.model("qwen3", **_SIZES)
    if lora:
        stock = add_lora(stock, rank=16, alpha=32, targets=None)
    model = LanguageModel(stock.to(setting.device))
    optimizer = torch.optim.AdamW(formulas.trainable(model), fused=True)
    engine = Engine(model, optimizer, micro_batch_tokens=_TOKENS, activation_checkpointing=checkpointing)
    sequences = np.random.default_rng(0).integers(model.vocabulary, size=(2, _TOKENS))
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        engine.forward_backward([Example.from_labels(ids, ids) for ids in sequences], losses.named("sft"))
        engine.optim_step()

    real = torch.cuda.max_memory_allocated() - before
    predicted = Workload.of(model, optimizer).footprint(_TOKENS, model.activation_checkpointing).total
    yield Result("real peak in GiB", "measured", real / 2**30)
    yield Result.at_most("real over predicted", real / predicted, _MOST_REAL_OVER_PREDICTED)
    yield Result.at_most("predicted over real", predicted / real, _MOST_PREDICTED_OVER_REAL)
