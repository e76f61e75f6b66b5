"""The Triton kernels: in Triton's interpreter, and compiled for two GPUs. `make gpu-check` runs them on one."""

import os
import subprocess
import sys

import formulas
import pytest
import torch

from isograd.head import fused
from isograd.head.options import HeadOptions
from isograd.head.projection import Projection


def check_kernels(device):
    """The fused head with Triton's rows against PyTorch's, over a vocabulary that ends inside a block."""
    cases = [
        (("logprobs",), None, 1.0),
        (("entropies",), None, 0.6),
        (("logprobs", "logsumexp", "entropies"), 5.0, 1.3),
    ]
    for dtype, bound in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
        for names, cap, temperature in cases:
            torch.manual_seed(0)
            leaves = [torch.randn(rows, 8, device=device, requires_grad=True) for rows in (5, 9000)]
            targets, output_grad = (
                torch.tensor([0, 4095, 4096, 8999, 17], device=device),
                torch.randn(len(names), 5, device=device),
            )
            options, results = HeadOptions(names, temperature, chunk_tokens=3, dtype=dtype), []
            for triton in (True, False):
                fused.uses_triton = lambda _, triton=triton: triton
                outputs = fused.token_outputs(Projection(leaves[:1], leaves[1:], cap), targets, options)
                results.append([outputs, *torch.autograd.grad(outputs, leaves, output_grad)])
            assert not torch.equal(results[0][1], results[1][1])
            assert max(map(formulas.distance, *results)) < bound, (names, dtype)


def in_fresh_process(device, **environment):
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, __file__, device],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_kernels_in_tritons_interpreter():
    in_fresh_process("cpu", TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_the_kernels_compile(name, capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from isograd.head import kernels

    kernel, constants = getattr(kernels, name), {"VOCABULARY": 151_936, "CAPPED": True, "BLOCK": 4096}
    types = {"logits": "*bf16", "targets": "*i64", "outputs": "*fp32", "output_grad": "*fp32", "rows": "i32"}
    types |= {"cap": "fp32", "temperature": "fp32"} | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {argument: types[argument] for argument in kernel.arg_names}, constants)
    assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


if __name__ == "__main__":
    check_kernels(sys.argv[1])
