"""Build the model that a step is run on: a randomly initialised one with one layer, or the user's own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from isograd.core.errors import require
from isograd.runtime.user_code import UserFunction, name_of

Family = str | Callable[[], nn.Module]  # a name, or the user's factory
VOCAB_SIZE = 64
PAD_ID, BOS_ID, EOS_ID = 0, 1, 2
FIRST_ORDINARY_ID = 3
_INIT_STD = 0.25
_MAX_WEIGHTS = 2 * 10**6  # each token's gradient is held whole, in float64


@cache
def tiny_model(family: Family) -> Any:
    """Return the family's model, with the same weights in every process. It is shared, so copy it to train it."""
    if callable(family):
        return _from_factory(family)
    settings: dict[str, Any] = {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": VOCAB_SIZE,
        "pad_token_id": PAD_ID,
        "bos_token_id": BOS_ID,
        "eos_token_id": EOS_ID,
        "initializer_range": _INIT_STD,
        "use_cache": False,
    }
    if family == "mixtral":
        settings |= {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    config = AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)  # torch.manual_seed would reseed the caller's GPUs too
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
        # The pad token's embedding starts at zero, which would hide a loss that is taken on padding.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=_INIT_STD)
    return model


def _from_factory(factory: Callable[[], nn.Module]) -> nn.Module:
    with UserFunction.of(factory, name_of(factory)).errors(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = factory()
        require(isinstance(model, nn.Module), f"it must return a torch module, not a {type(model).__name__}")
        count = sum(weight.numel() for weight in trained_weights(model))
        require(
            0 < count <= _MAX_WEIGHTS, f"its model has {count:,} weights to train, but may have 1 to {_MAX_WEIGHTS:,}"
        )
        require(all(weight.is_cpu for weight in model.parameters()), "its model must be on the CPU")
        with torch.no_grad():
            shape = logits_of(copy.deepcopy(model), (VOCAB_SIZE - 1, 3, 4)).shape
        require(
            len(shape) == 2 and shape[0] == 3 and shape[1] >= VOCAB_SIZE,
            f"its model must turn ids [rows, length] into logits [rows, length, {VOCAB_SIZE} or more], and return "
            "them alone, first in a tuple, or under the key logits",
        )
    return model


def trained_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters whose gradient is audited."""
    return [weight for weight in model.parameters() if weight.requires_grad]


def logits_of(model: nn.Module, ids: Sequence[int]) -> Tensor:
    """Return the model's logits on one sequence, of shape [len(ids), vocabulary]."""
    output = model(torch.tensor([ids]))
    if isinstance(output, Mapping):
        return output["logits"][0]
    logits = output[0] if isinstance(output, tuple) else output
    return logits[0]


@torch.no_grad()
def most_likely_next_token(ids: list[int]) -> int:
    """Return the llama model's greedy prediction after `ids`, leaving out special tokens."""
    logits = tiny_model("llama")(input_ids=torch.tensor([ids])).logits[0, -1]
    return FIRST_ORDINARY_ID + int(logits[FIRST_ORDINARY_ID:].argmax())
