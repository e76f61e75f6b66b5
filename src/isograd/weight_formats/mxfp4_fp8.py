"""Checkpoints that are published in MXFP4, as gpt-oss is, or in FP8. They are dequantised at load."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.quantizers import AutoHfQuantizer

from isograd.core.errors import require

_CONFIGS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def dequantising_options(config: Any, name: str) -> dict[str, Any]:
    """For `from_pretrained`, which otherwise decides by the device and the kernels that it finds."""
    for part in (config, config.get_text_config()):
        stored = getattr(part, "quantization_config", None)
        if not isinstance(stored, dict) or not (method := stored.get("quant_method")):
            continue
        if method in _CONFIGS:
            return {"quantization_config": _CONFIGS[method](dequantize=True)}
        require(  # transformers would load its weights without their scales
            AutoHfQuantizer.supports_quant_method(stored),
            f"{name} is quantised with {method}, which cannot be trained here: load its full-precision weights",
        )
    return {}


def without_fp8(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Stored tensors, with those in FP8 dequantised to bfloat16, since an export declares no quantisation."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", {}
    )
    in_fp8 = {key for key, x in tensors.items() if weight_key(key) == key and x.is_floating_point() and x.itemsize == 1}
    plain = {key: tensor for key, tensor in tensors.items() if weight_key(key) not in in_fp8}
    for key in sorted(in_fp8):
        weight = tensors[key].float()
        names = [name for name in (f"{key}_scale_inv", key.removesuffix("weight") + "scale") if name in tensors]
        scales = tensors[names[0]].float() if names else torch.ones(())
        if scales.ndim >= 2:  # one for each block of the last two dimensions
            for dim, block in zip((-2, -1), stored.get("weight_block_size") or (None, None), strict=True):
                size = weight.shape[dim]
                repeats = size if scales.shape[dim] == 1 else block or size // scales.shape[dim]
                scales = scales.repeat_interleave(repeats, dim).narrow(dim, 0, size)
        plain[key] = (weight * scales).bfloat16()
    return plain


def weight_key(key: str) -> str:
    """The key of the weight whose blocks or scales are stored under `key`. Any other key stays as it is."""
    key = re.sub(r"_(blocks|scales|scale_inv)$", "", key)
    return re.sub(r"\.(activation_|input_)?scale$", ".weight", key)
