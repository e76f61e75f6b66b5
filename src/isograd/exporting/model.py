"""Write a self-contained model in the form of its source: the same class, tensors, tokenizer and other files."""

import copy
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import InputError, notify, require
from isograd.exporting.card import card_written
from isograd.exporting.config_and_tokenizer import TOKENIZER_FILES, keep_config_form, save_tokenizer_files
from isograd.images.processor import PROCESSOR_FILES
from isograd.loading.open_model import Adapter, first_model, record_from
from isograd.loading.pretrained import Pretrained
from isograd.loading.scalar_head import SCORE, declare_classifier
from isograd.loading.template_defaults import set_template_defaults
from isograd.models.towers import hide_towers, is_within, name_of
from isograd.runs.result_record import ResultRecord
from isograd.templates.stops import save_generation_config
from isograd.weight_formats.low_bit import round_as_quantised
from isograd.weight_formats.rounding import dtype_name, round_matrices, round_weight
from isograd.weight_formats.safetensors_files import save_in_parts, update_json

Weights = dict[str, Tensor]
_PART_BYTES = 2**32  # how much of an export is in host memory at once


def stored_dtype(name: str | None, record: ResultRecord) -> torch.dtype | None:
    """Return the dtype that --save-dtype, or the --dtype of an export, stands for."""
    name = record.published_dtype if name == "published" else name
    return getattr(torch, name) if name else None


def export_source(
    source: Pretrained, tokenizer: Any, folder: Path, dtype_option: str | None, quantize: str | None
) -> None:
    """Export a stored model with any adapter merged, by default in float32. `quantize` first rounds the base."""
    is_adapter = isinstance(source, Adapter)
    record = record_from(source, "float32" if is_adapter or quantize else source.computed_in)
    dtype = stored_dtype(dtype_option, record) or torch.float32
    stock = source.base_weights(lazy=True) if isinstance(source, Adapter) else source.weights(lazy=True, frozen=True)
    if stock.dtype not in (dtype, torch.float64) or quantize:
        stock.float()  # so that a merged weight is rounded once
    if quantize:
        round_as_quantised(stock, quantize)
    if isinstance(source, Adapter):
        if source.record.computed_in == dtype_name(dtype) == "bfloat16":  # it trained on the rounded base
            round_matrices(stock.parameters(), dtype, source.base.computed_in)
        stock = source.merged_into(stock)
    if not (isinstance(source, Adapter) and source.adapts_tower(stock)):
        hide_towers(stock)

    weights = dict(stock.named_parameters())
    parts = [{name: weights[name].detach() for name in names} for names in names_in_parts(weights, stock)]
    if source.as_scorer and (score := source.score_weight()) is not None:
        parts[-1][SCORE] = score
    with card_written(folder, record, source.as_scorer):
        export_weights(stock, parts, source, tokenizer, folder, dtype, record)


def export_weights(
    stock: Any,
    parts: Iterable[Weights],
    source: Pretrained,
    tokenizer: Any,
    folder: Path,
    dtype: torch.dtype | None,
    record: ResultRecord,
) -> None:
    """Export `stock` with the weights in `parts`. Each part is emptied as it is written."""
    if source.as_scorer:
        parts = _without_head(stock, parts)
    _save_weights(stock, parts, source, folder, dtype, record)
    if source.as_scorer:
        declare_classifier(folder, stock.config)
    save_beside_weights(stock, source, tokenizer, folder, record)
    for file in source.side_files:  # such as a processor's config and the licence
        contradicts_tokenizer = tokenizer is not None and any(map(file.match, TOKENIZER_FILES))
        if not contradicts_tokenizer and not (folder / file.name).exists() and file.exists():
            shutil.copyfile(file, folder / file.name)


def _save_weights(
    stock: Any,
    parts: Iterable[Weights],
    source: Pretrained,
    folder: Path,
    dtype: torch.dtype | None,
    record: ResultRecord,
) -> None:
    """Write `stock` with the weights in `parts`, emptying each part. Hidden towers and the rest come from `source`.

    dtype: the dtype to store, except for weights that transformers always keeps in float32.
    """
    # An adapter that is switched off may still wrap some modules.
    own = {name.replace(".base_layer", ""): name for name in stock.state_dict()}
    buffers = dict(stock.named_buffers())
    kept_in_float32 = getattr(stock, "_keep_in_fp32_modules_strict", None) or ()

    def cast(name: str, weight: Tensor) -> Tensor:
        if dtype is None or any(re.search(pattern, name) for pattern in kept_in_float32):
            return weight
        fits = dtype != torch.float16 or weight.abs().max() <= torch.finfo(dtype).max
        require(fits, f"{name} holds values that are too large for float16. Choose bfloat16")
        return round_weight(weight, dtype, record.computed_in)

    def with_buffers() -> Iterator[Weights]:
        """Yield each part after casting it. The first part also gets the model's buffers."""
        state = {name: buffers[wrapped].cpu() for name, wrapped in own.items() if wrapped in buffers}
        for part in parts:
            state |= {name: cast(name, part.pop(name)) for name in list(part)}
            if state:
                yield state
            state = {}

    try:
        others = source.other_tensors(stock, own.keys())
    except (OSError, InputError) as error:  # save the trained weights anyway, since the rest can be copied later
        notify(f"the export lacks any towers and extra layers of {source.name}, which cannot be read: {error}")
        others = {}
    save_in_parts(stock, with_buffers(), others, folder)
    if dtype is not None:
        _declare_dtype(folder / "config.json", dtype)


def _declare_dtype(file: Path, dtype: torch.dtype) -> None:
    """Put the stored dtype in a config and in its sub-configs. transformers has written the dtype held in memory."""
    declared = {"dtype": dtype_name(dtype)}
    parts = {key: x for key, x in json.loads(file.read_bytes()).items() if isinstance(x, dict) and "dtype" in x}
    update_json(file, **declared, **{key: part | declared for key, part in parts.items()})


def _without_head(stock: Any, parts: Iterable[Weights]) -> Iterable[Weights]:
    """Yield the parts without the language-model head, which a classifier does not have."""
    head = [name_of(stock, stock.get_output_embeddings())]
    for part in parts:
        yield {name: part.pop(name) for name in list(part) if not is_within(name, head)}


def save_beside_weights(stock: Any, source: Pretrained, tokenizer: Any, folder: Path, record: ResultRecord) -> None:
    """Complete a saved model or adapter with its record and its tokenizer, in the form of the source's own files.

    The chat template gets the training's options as its defaults, and `generate` stops where the template ends a reply.
    """
    record.write(folder)
    _save_image_processor(source, folder)
    if tokenizer is not None:
        save_generation_config(stock, tokenizer, folder)
    try:
        original = first_model(source).folder
    except InputError:  # the source's files are gone, or the model was built in memory
        original = None
    for name, kind in (("config.json", type(stock.config)), ("generation_config.json", GenerationConfig)):
        if original and (folder / name).exists():
            keep_config_form(folder / name, original / name, kind)
    if tokenizer is not None:
        if record.template_options:
            tokenizer = set_template_defaults(copy.deepcopy(tokenizer), record.template_options)
        origins = [str(original or ""), tokenizer.name_or_path]
        save_tokenizer_files(tokenizer, origins, folder, source.remote_code)


def _save_image_processor(source: Pretrained, folder: Path) -> None:
    """Save a processor that differs from that of the whole model, whose own files an export otherwise copies."""
    if source.image_options:
        own = source.processor_source
        source.image_processor.save(Path(own.name) if isinstance(own, Adapter) else own.folder, folder)
    elif isinstance(source, Adapter) and isinstance(source.processor_source, Adapter):
        for name in PROCESSOR_FILES:
            if (file := Path(source.processor_source.name, name)).exists():
                shutil.copyfile(file, folder / name)


def names_in_parts(weights: Mapping[str, Tensor], model: nn.Module, most_bytes: int | None = None) -> list[list[str]]:
    """Split the weights' names into parts. A layer stays in one part, as transformers may store its weights fused."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    layer_of: dict[Tensor, nn.Module] = {weight: layer for layer in layers for weight in layer.parameters()}
    parts: list[list[str]] = [[]]
    size = 0
    for _, group in groupby(weights, lambda name: layer_of.get(weights[name], name)):
        names = list(group)
        group_size = sum(weights[name].nbytes for name in names)
        if size and size + group_size > (_PART_BYTES if most_bytes is None else most_bytes):
            parts.append([])
            size = 0
        parts[-1] += names
        size += group_size
    return parts
