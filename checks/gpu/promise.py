"""Check the engine's gradient under several cuts, against stock transformers run one sequence at a time."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import formulas
import tiny
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from checks.gpu.report import Result
from checks.gpu.setting import DTYPES, Check, Setting, Skip, reference
from isograd import Engine, Example, LanguageModel, Notice, Sampler, Sampling, losses
from isograd.parallel.placement import whole


def checks(setting: Setting) -> Iterator[Check]:
    """Yield the checks. Their models cover shared key heads, a window, soft caps, LoRA, checkpointing and experts."""
    for name, dtype in DTYPES.items():
        for family in ("qwen3", "gemma2", "mixtral"):
            yield f"{family} in {name}", partial(cuts_agree, setting, family, dtype)
    yield "compiled", partial(compiled_agrees, setting)
    yield "out of memory", partial(retry_agrees, setting, shard=False)


def cuts_agree(setting: Setting, family: str, dtype: torch.dtype) -> Iterator[Result]:
    """Check the gradient of one micro-batch with shared prefixes, and of every sequence alone, over two calls."""
    # In bfloat16 every token takes every expert, since rounding would change a few routes.
    changes = {"num_experts_per_tok": 4} if family == "mixtral" and dtype == torch.bfloat16 else {}
    stock, batch = setting.model(family, **changes), setting.batch()
    if family == "gemma2":
        stock = tiny.with_lora(stock, ["q_proj", "v_proj", "down_proj"])
    right, limit = gradient_and_limit(stock.to(setting.device), batch, dtype)
    if family == "mixtral":
        stock.set_experts_implementation("grouped_mm")

    model = LanguageModel(stock, dtype=dtype, activation_checkpointing=family == "gemma2")
    wants_flex = setting.on_gpu and dtype == torch.bfloat16
    yield Result("takes the fast path", "pass" if model.abilities.fast_path and model._flex == wants_flex else "FAIL")
    cuts = {"packed": ([batch], 8192), "one by one": ([batch[:1], batch[1:]], 1)}
    for name, (calls, budget) in cuts.items():
        seen = engine_gradient(model, calls, micro_batch_tokens=budget)
        yield Result.at_most(f"gradient's error, {name}", formulas.distance(seen, right), limit)


def compiled_agrees(setting: Setting) -> Iterator[Result]:
    """Check the training pass and the decoding step under torch.compile, in the device's default dtype."""
    setting.needs_gpu()
    stock, batch = setting.model("qwen3").to(setting.device), setting.batch()
    right, limit = gradient_and_limit(stock, batch, torch.bfloat16)
    prompts = [example.input_ids for example in batch[:3]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        model = LanguageModel(stock, compile=True)
        seen = engine_gradient(model, [batch])
        samples = Sampler(model).sample(prompts, range(3), Sampling(4, stop_tokens=()))
    yield Result("compiles", "FAIL" if any("eagerly" in str(x.message) for x in caught) else "pass")
    yield Result.at_most("gradient's error", formulas.distance(seen, right), limit)
    for prompt, sample in zip(prompts, samples, strict=True):
        own = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens)).detach().cpu()
        gap = (torch.tensor(sample.logprobs) - own).abs().mean()
        yield Result.at_most("sampled log-probabilities' error", float(gap), 0.1)


def retry_agrees(setting: Setting, shard: bool) -> Iterator[Result]:
    """Check the gradient after a retry: the last rank runs out of memory once, late in its backward pass."""
    if shard and not hasattr(FSDPModule, "reset_iter_state"):
        raise Skip("needs a torch whose FSDP can leave a failed pass")
    batch, stock = setting.batch(), setting.model("qwen3")
    right, limit = gradient_and_limit(setting.model("qwen3").to(setting.device), batch, torch.float32)
    if shard:
        model = LanguageModel(stock, dtype=torch.float32, shard_to=setting.device)
    else:
        model = LanguageModel(stock.to(setting.device), dtype=torch.float32)

    def run_out_once(*_: Any) -> None:
        hook.remove()
        if model.ranks.rank == model.ranks.size - 1:
            torch.empty(2**50, dtype=torch.uint8, device=setting.device)

    hook = stock.model.layers[0].mlp.register_full_backward_hook(run_out_once)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        seen = engine_gradient(model, [batch])
    was_retried = any("The batch is run again" in str(notice.message) for notice in caught)
    yield Result("the batch is retried", "pass" if was_retried else "FAIL")
    yield Result.at_most("gradient's error", formulas.distance(seen, right), limit)


def gradient_and_limit(stock: Any, batch: list[Example], dtype: torch.dtype) -> tuple[Tensor, float]:
    """Return the float32 reference gradient and the error allowed, which in bfloat16 is twice transformers' own."""
    _, right = reference(stock, batch)
    if dtype == torch.float32:
        return right, 1e-5
    return right, 2 * formulas.distance(reference(stock, batch, dtype)[1], right)


class _KeepGradient(torch.optim.Optimizer):
    """Records the gradient that it is given, and changes no weight."""

    def step(self) -> None:
        weights = self.param_groups[0]["params"]
        self.gradient = torch.cat([whole(weight.grad).flatten() for weight in weights]).double().cpu()


def engine_gradient(model: LanguageModel, calls: list[list[Example]], **options: Any) -> Tensor:
    """Return the gradient that the optimiser gets after one `forward_backward` for each of the `calls`."""
    optimizer = _KeepGradient(formulas.trainable(model), {})
    engine = Engine(model, optimizer, **options)
    for batch in calls:
        engine.forward_backward(batch, losses.named("sft"))
    engine.optim_step()
    return optimizer.gradient
