"""Time the GRPO loss through a trainable head beside Liger's, and the sampler's decoding beside `generate`."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import harness
import torch
from head import SCORED, Workload

from checks.gpu.report import Result
from checks.gpu.setting import Check, Setting, needs
from isograd import LanguageModel, Sampler, Sampling

_LIGER_CHUNK_SIZES = (2, 8)  # in sequences
_QWEN3 = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
_QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.02}


def checks(setting: Setting) -> Iterator[Check]:
    """Yield the timings. The workload is that of benchmarks/head.py, with the head of Qwen3-1.7B."""
    vocabulary, scored, width = (64, [3, 1], 16) if setting.tiny else (151_936, 4 * SCORED, 2048)
    work, repeats = Workload(setting.device.type, vocabulary, scored, width), 1 if setting.tiny else 9
    yield f"head, {sum(scored):,} tokens", partial(alone, work, repeats)
    yield "beside Liger", partial(beside_liger, work, repeats)
    yield "decoding", partial(decoding, setting)
    yield "after a capture that fails", partial(failed_capture, setting)


def alone(work: Workload, repeats: int) -> Iterator[Result]:
    """Time isograd's head, and compare it with the three matmuls that every head needs."""
    seconds = _median_seconds({"isograd": work.isograd, "matmuls": work.floor()}, repeats)
    yield Result("milliseconds", "measured", 1e3 * seconds["isograd"])
    yield Result("time over that of its three matmuls", "measured", seconds["isograd"] / seconds["matmuls"])


def beside_liger(work: Workload, repeats: int) -> Iterator[Result]:
    """Compare isograd's head with Liger's, at the better of Liger's two chunk sizes."""
    needs("liger_kernel")
    ligers = {str(size): partial(work.liger, size) for size in _LIGER_CHUNK_SIZES}
    seconds = _median_seconds({"isograd": work.isograd, **ligers}, repeats)
    ours = seconds.pop("isograd")
    yield Result("Liger's time over isograd's", "measured", min(seconds.values()) / ours)
    yield Result.at_most("difference of the losses", abs(work.isograd() / work.liger(_LIGER_CHUNK_SIZES[0]) - 1), 5e-2)


def decoding(setting: Setting) -> Iterator[Result]:
    """Time greedy decoding on the layers of Qwen3-1.7B. On a GPU, a notice would say that CUDA graphs are off."""
    rows, tokens = (2, 4) if setting.tiny else (16, 128)
    stock = setting.model("qwen3", **({} if setting.tiny else _QWEN3)).requires_grad_(False).to(setting.device)
    sampler, prompts = Sampler(LanguageModel(stock)), torch.randint(3, 90, (rows, 8), device=setting.device)
    settings = Sampling(tokens, temperature=0, stop_tokens=())

    def generate() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=setting.on_gpu):
            stock.generate(prompts, max_new_tokens=tokens, do_sample=False, eos_token_id=None)

    weights = torch.cat([weight.flatten() for weight in stock.parameters() if weight.ndim > 1])
    contenders = {
        "isograd": lambda: sampler.sample(prompts.tolist(), range(rows), settings),
        "generate": generate,
        "reading the weights once for each token": lambda: [weights.sum() for _ in range(tokens)],
    }
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        seconds = _median_seconds(contenders, 1 if setting.tiny else 3)
    yield Result.at_most("refusals of CUDA graphs", sum("CUDA graphs" in str(x.message) for x in notices), 0)
    for name, own in seconds.items():
        yield Result(f"tokens per second: {name}", "measured", rows * tokens / own)


def failed_capture(setting: Setting) -> Iterator[Result]:
    """Check that a model which waits for the GPU in its layers samples eagerly, and leaves the GPU usable."""
    setting.needs_gpu()
    stock = setting.model("qwen3").to(setting.device)
    model, settings = LanguageModel(stock), Sampling(6, temperature=0, stop_tokens=())
    (right,) = Sampler(model).sample([[3, 4, 5]], [0], settings)
    stock.model.norm.register_forward_hook(lambda _, __, output: output + 0 * output.sum().item())
    with warnings.catch_warnings(action="ignore"):
        (seen,) = Sampler(model).sample([[3, 4, 5]], [0], settings)
    torch.rand(1, device=setting.device).item()
    yield Result.at_most("other tokens", int(seen.tokens != right.tokens), 0)


def _median_seconds(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    harness.take_turns(contenders, 1)  # compiles
    return harness.medians(harness.take_turns(contenders, repeats))
