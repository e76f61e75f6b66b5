"""Build and call the two C kernels of a decoding step. Both take only float32."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from isograd.core.errors import notify

FEWEST_OUTPUTS = 12  # `few_rows_matmul` needs a weight with at least this many rows
WIDTH_MULTIPLE = 16  # `decode_attention` needs key and value widths that are multiples of this
_FLAGS = "-O3 -march=native -ffp-contract=fast -fno-trapping-math -fopenmp -shared -fPIC"


@cache
def c_library() -> ctypes.CDLL | None:
    """Compile the kernels for this CPU, which takes about a second. If that fails, give a notice and return None."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "kernels.so")
            sources = sorted(Path(__file__).parent.glob("*.c"))
            subprocess.run([*compiler, *_FLAGS.split(), *sources, "-o", built, "-lm"], check=True, capture_output=True)
            library = ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        notify(f"torch's slower kernels are used, since {compiler[0]} is no C compiler with OpenMP: set CC")
        return None
    library.few_rows_matmul.argtypes = [*[c_void_p] * 3, *[c_int64] * 3, c_int]
    library.decode_attention.argtypes = [*[c_void_p] * 7, *[c_int64] * 6, c_float, c_float, c_int]
    return library


def _call(name: str, tensors: tuple[Tensor, ...], *numbers: float) -> None:
    contiguous = [tensor.contiguous() for tensor in tensors]  # the outputs already are, so they are not copied
    pointers = [tensor.data_ptr() for tensor in contiguous]
    ran_out_of_memory = getattr(c_library(), name)(*pointers, *numbers, torch.get_num_threads())
    if ran_out_of_memory:
        raise MemoryError


def few_rows_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, by a kernel that is fast when `x` has few rows."""
    (rows, inputs), (outputs, width) = x.shape, weight.shape
    assert inputs == width and outputs >= FEWEST_OUTPUTS and x.dtype == weight.dtype == torch.float32
    output = x.new_empty(rows, outputs)
    _call("few_rows_matmul", (x, weight, output), rows, inputs, outputs)
    return output


def _attention_outputs(query: Tensor, layer: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows, heads, key_width = query.shape
    return query.new_empty(rows, heads, layer.shape[2] - key_width), query.new_empty(rows, heads)


def _decode_attention(
    query: Tensor, layer: Tensor, slots: Tensor, starts: Tensor, stops: Tensor, scale: float, soft_cap: float
) -> tuple[Tensor, Tensor]:
    (rows, heads, key_width), (key_heads, size, width) = query.shape, layer.shape
    assert query.dtype == layer.dtype == torch.float32 and key_width % WIDTH_MULTIPLE == width % WIDTH_MULTIPLE == 0
    outputs = _attention_outputs(query, layer)
    sizes = rows, key_heads, heads // key_heads, size, key_width, width - key_width
    _call("decode_attention", (query, layer, slots, starts, stops, *outputs), *sizes, scale, soft_cap)
    return outputs


# The kernels are registered as operators, so that torch.compile treats them as opaque calls.
OPERATORS = torch.library.Library("isograd", "DEF")
OPERATORS.define(
    "decode_attention(Tensor query, Tensor layer, Tensor slots, Tensor starts, Tensor stops, float scale, "
    "float soft_cap) -> (Tensor, Tensor)"
)
OPERATORS.impl("decode_attention", _decode_attention, "CPU")
OPERATORS.impl("decode_attention", _attention_outputs, "Meta")
# For a query of [rows, heads, width], it returns the output, [rows, heads, value width], and the log-sum-exps.
decode_attention = torch.ops.isograd.decode_attention.default
