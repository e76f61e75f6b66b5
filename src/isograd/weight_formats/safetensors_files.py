"""Read and write the safetensors files of a transformers model."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from isograd.weight_formats.mxfp4_fp8 import weight_key

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def weight_files(folder: Path) -> list[Path]:
    """Return the files from which transformers loads the weights of the model in a folder."""
    for single, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        if (folder / single).exists():
            return [folder / single]
        if (folder / index).exists():
            names = json.loads((folder / index).read_bytes())["weight_map"].values()
            return [folder / name for name in sorted(set(names))]
    return []


def stored_tensor(folder: Path, key: str) -> Tensor | None:
    """Return one tensor of the model in a folder, or None if its safetensors files do not hold it."""
    for path in weight_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                if key in file.keys():  # noqa: SIM118
                    return file.get_tensor(key)
    return None


def is_loaded_exactly(model: Any, folder: Path, dtype: torch.dtype) -> bool:
    """Return whether casting this model to `dtype` gives the same values as loading its files in `dtype` would.

    transformers loads every weight in the dtype that config.json names, even one that is stored with more bits.
    """
    if model.dtype.itemsize >= dtype.itemsize:
        return model.dtype == dtype
    stored: Counter[torch.dtype] = Counter()
    for path in weight_files(folder):
        if path.suffix != ".safetensors":
            return False
        with safe_open(path, "pt") as file:
            for header in map(file.get_slice, file.keys()):
                if header.get_dtype() in _FLOATS:
                    stored[_FLOATS[header.get_dtype()]] += torch.Size(header.get_shape()).numel()
    held: Counter[torch.dtype] = Counter()
    for tensor in model.state_dict().values():
        held[tensor.dtype] += tensor.numel()
    return bool(stored) and all(held[kind] >= count for kind, count in stored.items() if kind != model.dtype)


def name_finder(model: Any, conversions: Sequence[Any], names: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that gives the weight among `names` into which a stored key is loaded, if there is one."""
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    known = dict.fromkeys(names, True)

    def name_of(key: str) -> str | None:
        """Look the key up as transformers does: first with the conversions, and then without."""
        attempts = product([key, weight_key(key)], [(renamings, converters), ([], [])])
        renamed = (rename_source_key(one, *rules, model.base_model_prefix, known)[0] for one, rules in attempts)
        return next((name for name in renamed if name in known), None)

    return name_of


def unloaded_tensors(model: Any, names: Collection[str], folder: Path) -> dict[str, Tensor]:
    """Return the stored tensors, memory-mapped, that were not loaded into any of the weights in `names`."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # a dequantised model does not keep the conversions that it was loaded with
        conversions = get_model_conversion_mapping(model)
    name_of = name_finder(model, conversions, names)
    files = weight_files(folder)
    if not files:
        raise FileNotFoundError(f"{folder} holds no weights")
    others = {}
    for file in files:
        for key, tensor in load_state_dict(file).items():
            if name_of(key) is None:
                # Tensors of a pickled file may share memory, which safetensors cannot store.
                others[key] = tensor if file.suffix == ".safetensors" else tensor.contiguous().clone()
    return others


def save_model(model: Any, folder: Path, weights: Mapping[str, Tensor] | None = None, **options: Any) -> None:
    """Save a model with these values for its weights, or else its own. `options` go to `save_pretrained`."""
    # `save_pretrained` updates only a wrapper's own dtype, so its text model, loaded alone, would get the old one.
    model.config.get_text_config().dtype = model.dtype
    # transformers loads generation configs that it refuses to save, such as a temperature without do_sample.
    generation_config = getattr(model, "generation_config", None)
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=weights, **options)
    finally:
        model.generation_config = generation_config
    if generation_config is not None:
        generation_config.to_json_file(folder / "generation_config.json")


def save_in_parts(model: Any, parts: Iterable[dict[str, Tensor]], others: dict[str, Tensor], folder: Path) -> None:
    """Save a model with one file for each part of its weights, so that only one part is in memory at a time.

    others: more tensors, which go into the last file unchanged, unless a part was stored under the same key.
    """
    drafts: list[Path] = []
    total_size = 0
    for part in parts:
        total_size += sum(tensor.nbytes for tensor in part.values())
        save_model(model, folder, part, max_shard_size=2**62)  # so that transformers writes one file
        part.clear()
        drafts.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{len(drafts)}.draft"))
        with safe_open(drafts[-1], "pt") as file:
            written = set(file.keys())
        others = {key: tensor for key, tensor in others.items() if key not in written}
    if others:
        total_size += sum(tensor.nbytes for tensor in others.values())
        save_file(others | load_file(drafts[-1]), folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
        (folder / SAFE_WEIGHTS_NAME).replace(drafts[-1])
    if len(drafts) == 1:
        drafts[0].rename(folder / SAFE_WEIGHTS_NAME)
    else:
        _index_as_shards(drafts, total_size, folder)


def _index_as_shards(drafts: list[Path], total_size: int, folder: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, draft in enumerate(drafts, 1):
        path = draft.rename(folder / f"model-{number:05}-of-{len(drafts):05}.safetensors")
        with safe_open(path, "pt") as file:  # transformers may store a weight under other names than the model's
            weight_map |= dict.fromkeys(file.keys(), path.name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")


def update_json(file: Path, **values: Any) -> None:
    """Set keys in a config that transformers or PEFT has written."""
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values, indent=2, sort_keys=True), encoding="utf-8")
