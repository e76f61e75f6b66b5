"""Read a mixture's experts from its safetensors files a few at a time, through transformers' own conversions."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils import logging

from isograd.core.errors import require
from isograd.weight_formats.safetensors_files import name_finder

_OF_ONE_EXPERT = re.compile(r"(experts?[._])(\d+)\.")  # in the key of a tensor that is not a stack of them all


class StoredExperts:
    """Divides the tensors of a model's files, which it maps into memory, into the experts' and the others.

    skeleton: the model on the meta device, which is used up. modules: the names of its modules of experts.
    quantisation: the config with which transformers dequantises the files, if they are quantised.
    others: the other tensors, by their keys in the files.
    """

    def __init__(self, skeleton: Any, modules: Sequence[str], files: Sequence[Path], quantisation: Any) -> None:
        self._skeleton = skeleton
        self._quantiser, _, _ = get_hf_quantizer(copy.deepcopy(skeleton.config), quantisation, None, True, {})
        self._conversions = get_model_conversion_mapping(skeleton, None, self._quantiser)
        name_of = cache(name_finder(skeleton, self._conversions, skeleton.state_dict()))  # asked of expert 0 alone
        self.others: dict[str, Tensor] = {}
        self._by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for file in files:
            for key, tensor in load_file(file).items():
                module = (name_of(_OF_ONE_EXPERT.sub(r"\g<1>0.", key)) or "").rpartition(".")[0]
                (self._by_module[module] if module in modules else self.others)[key] = tensor

    @property
    def used_conversions(self) -> list[Any]:
        """Return the conversions of the last `read`, which an export must revert."""
        return list(self._skeleton._weight_conversions)

    def read(self, module_name: str, dtype: torch.dtype, wanted: range) -> dict[str, Tensor]:
        """Return the wanted experts' part of each weight of a module."""
        module = self._skeleton.get_submodule(module_name)
        _empty(module, len(wanted), dtype)
        settings = LoadStateDictConfig(dtype=dtype, hf_quantizer=self._quantiser, weight_mapping=self._conversions)
        with _without_progress_bars():
            tensors = _of_experts(self._by_module[module_name], wanted)
            convert_and_load_state_dict_in_model(self._skeleton, tensors, settings)
        weights = {name: weight.detach() for name, weight in module.named_parameters()}
        _empty(module, len(wanted), dtype)
        for name, weight in weights.items():
            require(not weight.is_meta, f"the model's files lack a part of {module_name}.{name}, or have another shape")
        return weights


def _of_experts(tensors: Mapping[str, Tensor], wanted: range) -> dict[str, Tensor]:
    chosen = {}
    for key, tensor in tensors.items():
        found = _OF_ONE_EXPERT.search(key)
        if found is None:
            chosen[key] = tensor[wanted.start : wanted.stop]
        elif int(found[2]) in wanted:
            chosen[key] = tensor
    return chosen


def _empty(module: nn.Module, count: int, dtype: torch.dtype) -> None:
    """Give the module weights for `count` experts, on the meta device."""
    for name, weight in list(module.named_parameters()):
        setattr(module, name, nn.Parameter(torch.empty(count, *weight.shape[1:], dtype=dtype, device="meta")))


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()
