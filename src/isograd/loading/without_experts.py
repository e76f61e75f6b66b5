"""Load a mixture of experts with placeholders for its experts, which each rank then reads as far as it needs them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from isograd.models.moe.experts import find_experts, splittable_count
from isograd.models.moe.unread import mark_unread, placeholder
from isograd.models.towers import name_of
from isograd.weight_formats.stored_experts import StoredExperts


def can_leave_unread(skeleton: Any, files: Sequence[Path]) -> bool:
    """Return whether the model has experts, and they can be read one by one."""
    are_safetensors = bool(files) and all(file.suffix == ".safetensors" and file.exists() for file in files)
    return are_safetensors and splittable_count(find_experts(skeleton)) > 0


def load_without_experts(
    skeleton: Any, files: Sequence[Path], config: Any, dtype: torch.dtype, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the model and transformers' report on loading it. `options` go to `from_pretrained`."""
    modules = {name_of(skeleton, module): module for module in find_experts(skeleton)}
    stored = StoredExperts(skeleton, list(modules), files, options.get("quantization_config"))
    weights = [named for name, module in modules.items() for named in module.named_parameters(prefix=name)]
    tensors = stored.others | {name: placeholder(weight.shape, dtype) for name, weight in weights}
    model, report = type(skeleton).from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, **options
    )
    for name in modules:
        mark_unread(model.get_submodule(name), partial(stored.read, name, dtype))
    stored.read(next(iter(modules)), dtype, range(1))
    if hasattr(model, "_weight_conversions"):  # so that an export has the form of these files
        model._weight_conversions += [x for x in stored.used_conversions if x not in model._weight_conversions]
    return model, report
