"""Dequantise checkpoints that are published in FP8 or, like gpt-oss, in MXFP4, as they are loaded."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.quantizers import AutoHfQuantizer

from isograd.core.errors import require

_CONFIGS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def dequantising_options(config: Any, name: str) -> dict[str, Any]:
    """Return keywords that make `from_pretrained` dequantise, whatever the device and the installed kernels."""
    for part in (config, config.get_text_config()):
        stored = getattr(part, "quantization_config", None)
        method = stored.get("quant_method") if isinstance(stored, dict) else None
        if not method:
            continue
        if method in _CONFIGS:
            return {"quantization_config": _CONFIGS[method](dequantize=True)}
        require(  # otherwise transformers would load the weights without their scales
            AutoHfQuantizer.supports_quant_method(stored),
            f"{name} is quantised with {method}, which cannot be trained here: load its full-precision weights",
        )
    return {}


def without_fp8(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Return the tensors with any in FP8 dequantised to bfloat16, since an export declares no quantisation."""
    text_config = config.get_text_config()
    quantisation = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", {})
    in_fp8 = {key for key, x in tensors.items() if weight_key(key) == key and x.is_floating_point() and x.itemsize == 1}
    plain = {key: tensor for key, tensor in tensors.items() if weight_key(key) not in in_fp8}
    for key in sorted(in_fp8):
        weight = tensors[key].float()
        scale_keys = [name for name in (f"{key}_scale_inv", key.removesuffix("weight") + "scale") if name in tensors]
        scales = tensors[scale_keys[0]].float() if scale_keys else torch.ones(())
        if scales.ndim >= 2:  # there is a scale for each block of the last two dimensions
            block_shape = quantisation.get("weight_block_size") or (None, None)
            for dim, block_size in zip((-2, -1), block_shape, strict=True):
                size, blocks = weight.shape[dim], scales.shape[dim]
                repeats = size if blocks == 1 else (block_size or size // blocks)
                scales = scales.repeat_interleave(repeats, dim).narrow(dim, 0, size)
        plain[key] = (weight * scales).bfloat16()
    return plain


def weight_key(key: str) -> str:
    """Return the key of the weight whose blocks or scales are stored under `key`. Other keys stay as they are."""
    key = re.sub(r"_(blocks|scales|scale_inv)$", "", key)
    return re.sub(r"\.(activation_|input_)?scale$", ".weight", key)
