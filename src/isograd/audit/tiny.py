"""The model that a step is run on."""

from functools import cache
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 64


@cache
def tiny_model(family: str) -> Any:
    sizes: dict[str, Any] = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    if family == "mixtral":
        sizes |= {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(
        family, num_hidden_layers=1, initializer_range=0.25, use_cache=False, **sizes, **tokens
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.25)  # padding too must give real logits
    return model


@torch.no_grad()
def likeliest_after(ids: list[int]) -> int:
    """Among the ordinary tokens."""
    return 3 + int(tiny_model("llama")(input_ids=torch.tensor([ids])).logits[0, -1, 3:].argmax())
