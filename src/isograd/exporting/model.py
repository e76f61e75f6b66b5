"""Writing a model that needs no other: its weights, its tokenizer, and the other files of its source."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import InputError
from isograd.exporting.source_files import keep_config_form, save_tokenizer_files
from isograd.exporting.source_form import Weights, copy_side_files, save_as_published
from isograd.loading.earlier_stage import Adapter, first_model, record_from
from isograd.loading.pretrained import Pretrained
from isograd.loading.scalar_head import SCORE, declare_classifier
from isograd.loading.template_defaults import set_template_defaults
from isograd.models.towers import is_within, name_of
from isograd.runs.result_record import ResultRecord
from isograd.templates.stops import save_generation_config
from isograd.weight_formats.low_bit import round_as_quantised
from isograd.weight_formats.rounding import dtype_name, narrow_matrices

_PART_BYTES = 2**32  # of an export, in host memory at once


def stored_dtype(name: str | None, record: ResultRecord) -> torch.dtype | None:
    """What --save-dtype, or the --dtype of an export, stands for."""
    name = record.published_dtype if name == "published" else name
    return getattr(torch, name) if name else None


def export_source(
    source: Pretrained, tokenizer: Any, folder: Path, dtype_option: str | None, quantize: str | None
) -> None:
    """A model from the disk, with any adapter folded in. By default in float32. `quantize` rounds the base first."""
    is_adapter = isinstance(source, Adapter)
    record = record_from(source, "float32" if is_adapter or quantize else source.computed_in)
    dtype = stored_dtype(dtype_option, record) or torch.float32
    stock = source.base_weights(lazy=True) if isinstance(source, Adapter) else source.weights(lazy=True, frozen=True)
    if stock.dtype not in (dtype, torch.float64) or quantize:
        stock.float()  # so that a merged weight is rounded once
    if quantize:
        round_as_quantised(stock, quantize)
    if isinstance(source, Adapter):
        if source.record.computed_in == dtype_name(dtype) == "bfloat16":  # the adapter was trained on that base
            narrow_matrices(stock.parameters(), dtype, source.base.computed_in)
        stock = source.merged_into(stock)

    weights = dict(stock.named_parameters())
    parts = [{name: weights[name].detach() for name in names} for names in names_in_parts(weights, stock)]
    if source.as_scorer and (score := source.score_weight()) is not None:
        parts[-1][SCORE] = score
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
    """`stock` with the weights in `parts`, which are emptied as they are written."""
    if source.as_scorer:
        parts = _without_head(stock, parts)
    save_as_published(stock, parts, source, folder, dtype, record.computed_in)
    if source.as_scorer:
        declare_classifier(folder, stock.config)
    save_beside_weights(stock, source, tokenizer, folder, record)
    copy_side_files(source, folder, has_tokenizer=tokenizer is not None)


def _without_head(stock: Any, parts: Iterable[Weights]) -> Iterable[Weights]:
    """A classifier has none for tokens."""
    head = [name_of(stock, stock.get_output_embeddings())]
    for part in parts:
        yield {name: part.pop(name) for name in list(part) if not is_within(name, head)}


def save_beside_weights(stock: Any, source: Pretrained, tokenizer: Any, folder: Path, record: ResultRecord) -> None:
    """Complete a saved model or adapter with its record and its tokenizer, in the form of the source's own files.

    The template gets the options of the training as its defaults, and `generate` stops where it ends a reply.
    """
    record.write(folder)
    if tokenizer is not None:
        save_generation_config(stock, tokenizer, folder)
    original = _original_folder(source)
    for name, kind in (("config.json", type(stock.config)), ("generation_config.json", GenerationConfig)):
        if original and (folder / name).exists():
            keep_config_form(folder / name, original / name, kind)
    if tokenizer is not None:
        if record.template_options:
            tokenizer = set_template_defaults(copy.deepcopy(tokenizer), record.template_options)
        origins = [str(original or ""), tokenizer.name_or_path]
        save_tokenizer_files(tokenizer, origins, folder, source.remote_code)


def _original_folder(source: Pretrained) -> Path | None:
    """Where the files lie whose form a result keeps. None if they are gone, or the model was built in memory."""
    with suppress(InputError):
        return first_model(source).folder
    return None


def names_in_parts(weights: Mapping[str, Tensor], model: nn.Module) -> list[list[str]]:
    """A layer stays in one part, since transformers may join several of its weights into one to store them."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    layer_of: dict[Tensor, nn.Module] = {weight: layer for layer in layers for weight in layer.parameters()}
    parts: list[list[str]] = [[]]
    size = 0
    for _, group in groupby(weights, lambda name: layer_of.get(weights[name], name)):
        names = list(group)
        group_size = sum(weights[name].nbytes for name in names)
        if size and size + group_size > _PART_BYTES:
            parts.append([])
            size = 0
        parts[-1] += names
        size += group_size
    return parts
