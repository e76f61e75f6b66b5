"""What replaying the sampler's routes and supports removes from the mismatch, and what it adds to a GRPO step."""

import json
import statistics
from dataclasses import replace
from typing import Any

import harness
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isograd import Engine, Example, LanguageModel, Sampler, Sampling, losses
from isograd.models.moe.routing import recording_routes
from isograd.sequences.example import without_routes
from isograd.sequences.replay import settle_routes

PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS = 8, 4, 16, 32
# Random models of 8 layers, in which each token visits 8 of 64 experts.
SHAPE = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 8, "initializer_range": 0.08, "pad_token_id": 0}
SHAPE |= {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 8}
MIXTURES = {
    "qwen3_moe": {"num_experts": 64, "moe_intermediate_size": 32, "head_dim": 32, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 64, "head_dim": 32},
    "deepseek_v3": {"n_routed_experts": 64, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
}
LOSS = losses.named("ppo", on_policy=True, track_mismatch=True)


def mixture(family: str, dtype: torch.dtype, device: str) -> LanguageModel:
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | MIXTURES[family]))
    return LanguageModel(stock.to(device), dtype=dtype)


def rollout(model: LanguageModel, settings: Sampling, record_routes: bool, prompt_count: int) -> list[Example]:
    """Sample groups and turn them into examples, as a run does."""
    random = np.random.default_rng(0)
    prompts = list(random.integers(3, 512, (prompt_count, PROMPT_TOKENS)).repeat(GROUP, 0))
    samples = Sampler(model, record_routes=record_routes).sample(prompts, range(len(prompts)), settings)
    examples = [s.as_example(p).with_inputs(advantages=random.normal()) for s, p in zip(samples, prompts, strict=True)]
    if record_routes:
        settled = settle_routes([e.input_ids for e in examples], [e.routes for e in examples])
        examples = [replace(example, routes=routes) for example, routes in zip(examples, settled, strict=True)]
    return examples


@torch.no_grad()
def flipped_share(model: LanguageModel, scored: list[Example], sampled: list[Example]) -> float:
    """The share of scored tokens that reach other experts in the trainer than in the sampler, in any layer."""
    flips = []
    for example, as_sampled in zip(scored, sampled, strict=True):
        with recording_routes(model.experts) as by_layer:
            model([example])
        seen = np.sort(torch.stack(by_layer, 1).cpu().numpy())[example.positions]
        flips.append((seen != np.sort(as_sampled.routes)[example.positions]).any((1, 2)))
    return float(np.concatenate(flips).mean())


def mismatch(family: str, device: str) -> dict[str, float]:
    model = mixture(family, torch.bfloat16, device)
    sampled = rollout(model, Sampling(NEW_TOKENS, stop_tokens=()), True, PROMPTS)
    result = {}
    for name, examples in (("free", without_routes(sampled)), ("replayed", sampled)):
        result[f"flips {name}"] = flipped_share(model, examples, sampled)
        result[f"k3 {name}"] = Engine(model).evaluate(examples, LOSS)["mismatch_k3"]
    return result


def cost(model: LanguageModel, plain: Sampling, replayed: Sampling, prompt_count: int, repeats: int) -> list[float]:
    """The time of a step with replay over that of the step before it, which has none."""
    engine = Engine(model, torch.optim.AdamW(model.parameters(), lr=0.0, fused=True))

    def step(settings: Sampling, record_routes: bool) -> None:
        engine.forward_backward(rollout(model, settings, record_routes, prompt_count), LOSS)
        engine.optim_step()

    contenders = {"plain": lambda: step(plain, False), "replayed": lambda: step(replayed, bool(model.experts))}
    seconds = harness.take_turns(contenders, repeats + 1)
    return [ours / other for ours, other in zip(seconds["replayed"][1:], seconds["plain"][1:], strict=True)]


def main() -> None:
    args = harness.parser(__doc__, repeats=7).parse_args()
    print(harness.versions())
    results: dict[str, Any] = {}
    for family in MIXTURES:
        results[family] = found = mismatch(family, args.device)
        print(family, ", ".join(f"{name} {value:.2g}" for name, value in found.items()), flush=True)

    plain, ratios = Sampling(NEW_TOKENS, stop_tokens=()), {}
    for family in MIXTURES:
        ratios[family] = cost(mixture(family, torch.bfloat16, args.device), plain, plain, PROMPTS, args.repeats)
    dense = LanguageModel(AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32).to(args.device))
    for name, truncated in {"top-k 50": replace(plain, top_k=50), "top-p 0.95": replace(plain, top_p=0.95)}.items():
        replayed = replace(truncated, top_k=truncated.top_k or 1024, record_supports=True)
        ratios[name] = cost(dense, truncated, replayed, PROMPTS // 2, args.repeats)
    for name, values in ratios.items():
        print(f"{name}: a step takes {statistics.median(values):.3f}x ({min(values):.3f} to {max(values):.3f})")
    if args.json:
        print(json.dumps({"mismatch": results, "ratios": ratios}))


if __name__ == "__main__":
    main()
