"""Writing a whole model in the form in which it came: its class, all its tensors, and the files beside them."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isograd.core.errors import InputError, notify, require
from isograd.exporting.source_files import TOKENIZER_FILES
from isograd.loading.pretrained import Pretrained
from isograd.models.towers import find_towers, is_within
from isograd.weight_formats.rounding import dtype_name, narrowed
from isograd.weight_formats.safetensors_files import save_in_parts, update_json

Weights = dict[str, Tensor]


def save_as_published(
    stock: Any,
    parts: Iterable[Weights],
    source: Pretrained,
    folder: Path,
    dtype: torch.dtype | None = None,
    computed_in: str | None = None,
) -> None:
    """Write `stock` with the weights in `parts`, which it empties. Towers and unloaded tensors come from `source`.

    dtype: for the weights, but for those that transformers keeps in float32 whatever the type.
    computed_in: see `narrowed`.
    """
    towers = find_towers(stock)
    # An adapter that is switched off may still wrap some modules.
    own = {name.replace(".base_layer", ""): name for name in stock.state_dict() if not is_within(name, towers)}
    buffers = dict(stock.named_buffers())

    def cast(name: str, weight: Tensor) -> Tensor:
        if dtype is None or any(re.search(x, name) for x in getattr(stock, "_keep_in_fp32_modules_strict", None) or ()):
            return weight
        fits = dtype != torch.float16 or weight.abs().max() <= torch.finfo(dtype).max
        require(fits, f"{name} holds values that are too large for float16. Choose bfloat16")
        return narrowed(weight, dtype, computed_in)

    def with_buffers() -> Iterator[Weights]:
        state = {name: buffers[wrapped].cpu() for name, wrapped in own.items() if wrapped in buffers}
        for part in parts:
            state |= {name: cast(name, part.pop(name)) for name in list(part) if not is_within(name, towers)}
            if state:
                yield state
            state = {}

    try:
        others = source.other_tensors(stock, own.keys())
    except (OSError, InputError) as error:  # the trained weights are worth more than what can be copied later
        notify(f"the export lacks any towers and extra layers of {source.name}, which cannot be read: {error}")
        others = {}
    save_in_parts(stock, with_buffers(), others, folder)
    if dtype is not None:
        _declare_dtype(folder / "config.json", dtype)


def _declare_dtype(file: Path, dtype: torch.dtype) -> None:
    """transformers has written the type in which the model is held, also for the parts of a wrapper."""
    declared = {"dtype": dtype_name(dtype)}
    parts = {key: x for key, x in json.loads(file.read_bytes()).items() if isinstance(x, dict) and "dtype" in x}
    update_json(file, **declared, **{key: part | declared for key, part in parts.items()})


def copy_side_files(source: Pretrained, folder: Path, has_tokenizer: bool) -> None:
    """Add the source's other files, such as a processor's and the licence, to an export that is otherwise complete.

    has_tokenizer: its tokenizer has been saved, and any more of the source's tokenizer files would contradict it.
    """
    for file in source.side_files:
        is_outdated = has_tokenizer and any(map(file.match, TOKENIZER_FILES))
        if not is_outdated and not (folder / file.name).exists() and file.exists():
            shutil.copyfile(file, folder / file.name)
