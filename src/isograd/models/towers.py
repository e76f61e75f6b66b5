"""Find the encoders for images or sound ("towers") beside a text model that is published inside a multimodal wrapper.

A tower that does not train is hidden from torch, and an export copies it from the source. `vision.py` runs it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

Value = TypeVar("Value")
# Splits a stored key into its prefixes (the part of the state, `LanguageModel`'s, PEFT's) and the weight's own name.
_STORED_KEY = re.compile(r"((?:\w+/)?(?:module\.)?(?:base_model\.model\.)?)(.*)", re.DOTALL)


def is_wrapper(config: Any) -> bool:
    """Return whether transformers has a class for this model type that also takes images."""
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder


def find_towers(stock: Any) -> tuple[str, ...]:
    """Return the names of the modules and weights that text never reaches, hidden or not, including projectors."""
    if not is_wrapper(stock.config):
        return ()
    text_parts = [stock.get_decoder(), stock.get_input_embeddings(), stock.get_output_embeddings()]
    # Gemma 3n embeds the last ids of its vocabulary in modules beside the decoder.
    text_parts += [module for module in stock.modules() if hasattr(module, "vocab_offset")]
    return tuple(_parts_beside(text_parts, stock, prefix=""))


def _parts_beside(text_parts: Sequence[nn.Module], parent: nn.Module, prefix: str) -> Iterator[str]:
    """Yield the names of the largest parts of `parent` that hold weights but none of the `text_parts`."""
    if parent in text_parts:
        return
    parts = vars(parent) | parent._modules | parent._parameters  # a hidden tower is a plain attribute
    for name, part in parts.items():
        if isinstance(part, nn.Module) and any(module in text_parts for module in part.modules()):
            yield from _parts_beside(text_parts, part, f"{prefix}{name}.")
        elif isinstance(part, nn.Parameter) or (isinstance(part, nn.Module) and list(part.parameters())):
            yield prefix + name


def is_within(name: str, parts: Sequence[str]) -> bool:
    """Return whether `name` is one of these modules or weights, or lies inside one."""
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def hide_towers(stock: Any, but: Sequence[str] = ()) -> Any:
    """Make the towers plain attributes. The wrapper still finds them, but nothing moves, shards or trains them.

    A PEFT model stays as it is, since its adapter may lie in the towers too.

    but: the parts that will train. A tower that holds one is not hidden, and the rest of it is frozen.
    """
    if hasattr(stock, "peft_config"):
        return stock
    for name in find_towers(stock):
        if any(is_within(part, [name]) for part in but):
            for inner_name, weight in stock.named_parameters():
                if is_within(inner_name, [name]) and not is_within(inner_name, but):
                    weight.requires_grad_(False)
            continue
        parent_name, _, attribute = name.rpartition(".")
        parent = stock.get_submodule(parent_name)
        tower = getattr(parent, attribute)
        delattr(parent, attribute)
        vars(parent)[attribute] = tower
    return stock


def image_parts(stock: Any) -> dict[str, Any]:
    """Return the modules and loose weights that turn pixels into features, hidden or not, by name."""
    return {name: attrgetter(name)(stock) for name in find_towers(stock) if "audio" not in name}


def tower_modules(stock: Any) -> list[nn.Module]:
    """List the modules among the `image_parts`."""
    return [part for part in image_parts(stock).values() if isinstance(part, nn.Module)]


def tower_weights(stock: Any) -> list[nn.Parameter]:
    """List all weights of the `image_parts`."""
    parts = image_parts(stock).values()
    return [weight for part in parts for weight in (part.parameters() if isinstance(part, nn.Module) else [part])]


def projectors(stock: Any) -> list[str]:
    """Name the parts that map the image encoder's output to the text model's width. Qwen keeps them in the encoder."""
    names = []
    for name, part in image_parts(stock).items():
        inner = dict(part.named_modules(prefix=name)) if isinstance(part, nn.Module) else {}
        if any(isinstance(module, GradientCheckpointingLayer) for module in inner.values()):
            names += [path for path, module in inner.items() if type(module).__name__.endswith("Merger")]
        else:
            names.append(name)
    return names


def parts_to_train(stock: Any, train_tower: str | None) -> list[str]:
    """Name the parts that --train-tower means."""
    if train_tower is None:
        return []
    return projectors(stock) if train_tower == "projector" else list(image_parts(stock))


def name_of(stock: Any, module: nn.Module) -> str:
    """Return the dotted name of a module within a model."""
    return next(name for name, candidate in stock.named_modules() if candidate is module)


def moved_modules(stock: Any) -> dict[str, str]:
    """Return a map from each module's name in the family's text-only class to its name in this wrapper."""
    if not find_towers(stock):
        return {}
    decoder = stock.get_decoder()
    moved = {f"model.{child}": f"{name_of(stock, decoder)}.{child}" for child, _ in decoder.named_children()}
    return moved | {"lm_head": name_of(stock, stock.get_output_embeddings())}


def with_wrapper_names(stock: Any, stored: Mapping[str, Value]) -> dict[str, Value]:
    """Return a stored state with its keys renamed to this model's names, and without the towers' weights.

    Format 1 of runs and of the server may hold a wrapper under the names of its text-only class, or with its towers.
    """
    towers, moved = find_towers(stock), moved_modules(stock)
    renamed = {}
    for key, value in stored.items():
        prefix, name = _STORED_KEY.findall(key)[0]
        for old, new in moved.items():
            if is_within(name, [old]):
                name = new + name.removeprefix(old)
                break
        if not is_within(name, towers):
            renamed[prefix + name] = value
    return renamed
