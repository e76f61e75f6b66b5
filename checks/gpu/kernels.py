"""Check the head and attention against their formulas, forward and backward."""

from collections.abc import Iterator, Sequence
from functools import partial

import formulas
import numpy as np
import torch
from torch import Tensor
from torch._dynamo.utils import counters

from checks.gpu.report import Result
from checks.gpu.setting import DTYPES, Check, Setting, extra_bytes
from isograd.head.fused import token_outputs
from isograd.head.options import SOFTMAX_OUTPUTS, HeadOptions
from isograd.head.projection import Projection
from isograd.head.triton_support import uses_triton
from isograd.models.attention.flex import FlexAttention
from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.sequences.layout import Layout

_LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
_HEADS, _KEY_HEADS = 8, 2


def checks(setting: Setting) -> Iterator[Check]:
    """Yield the checks. Flex attention serves bfloat16, and `TreeAttention` serves float32."""
    yield "Triton", partial(triton_works, setting)
    for name, dtype in DTYPES.items():
        yield f"head in {name}", partial(head, setting, dtype, soft_cap=None, temperature=1.0)
        yield f"head in {name}, capped and tempered", partial(head, setting, dtype, soft_cap=5.0, temperature=0.7)
    window = 40 if setting.tiny else 300
    for name, params in {
        "attention": AttentionParams(0.1, None, None),
        "attention with a window and a cap": AttentionParams(0.1, window, 2.0),
    }.items():
        yield f"flex {name}", partial(attention, setting, FlexAttention, torch.bfloat16, params)
        yield f"float32 {name}", partial(attention, setting, TreeAttention, torch.float32, params)
    yield "flex attention", partial(stays_fused, setting, FlexAttention, torch.bfloat16)
    yield "float32 attention", partial(stays_fused, setting, TreeAttention, torch.float32)


def triton_works(setting: Setting) -> Iterator[Result]:
    """Check that Triton launches. If it does not, the head's checks would pass on the fallback alone."""
    setting.needs_gpu()
    yield Result("the kernels launch", "pass" if uses_triton(setting.device) else "FAIL")


def head(setting: Setting, dtype: torch.dtype, soft_cap: float | None, temperature: float) -> Iterator[Result]:
    """Check every output of the head, in several chunks, over a vocabulary that ends inside a kernel's block."""
    tokens, width, vocabulary = (3, 8, 50) if setting.tiny else (300, 64, 151_936)
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=setting.device, requires_grad=True)
    weight = (torch.randn(vocabulary, width, device=setting.device) * 2 / width**0.5).requires_grad_()
    targets = torch.linspace(0, vocabulary - 1, tokens).long().to(setting.device)
    options = HeadOptions(SOFTMAX_OUTPUTS, temperature, chunk_tokens=tokens // 2 + 1, dtype=dtype)
    seen = token_outputs(Projection((hidden,), (weight,), soft_cap), targets, options)

    logits = hidden.double() @ weight.double().T
    logits = _capped(logits, soft_cap) / temperature
    logprobs = logits.log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs).sum(-1)
    right = torch.stack([logprobs.gather(1, targets[:, None])[:, 0], logits.logsumexp(-1), entropies])
    yield Result.at_most("worst error", _worst_error(seen, right, [hidden, weight]), _LIMITS[dtype])


def attention(setting: Setting, kind: type, dtype: torch.dtype, params: AttentionParams) -> Iterator[Result]:
    """Check attention over packed sequences with shared prefixes, against each sequence alone."""
    if kind is FlexAttention:
        setting.needs_gpu()
    layout = Layout.of([example.input_ids for example in setting.batch()] + [np.arange(280)])
    inputs = _attention_inputs(setting, len(layout.ends), dtype)
    packed = kind(layout, setting.device)(*inputs, params)[0]
    seen, right = [], []
    for rows in layout.rows:
        seen.append(packed[rows])
        right.append(_attention_formula(*(x[0, :, rows].double() for x in inputs), params))
    yield Result.at_most("worst error", _worst_error(torch.cat(seen), torch.cat(right), inputs), _LIMITS[dtype])


def stays_fused(setting: Setting, kind: type, dtype: torch.dtype) -> Iterator[Result]:
    """Check that, after sequences of many lengths, a long one still takes far less memory than its scores would."""
    setting.needs_gpu()

    def forward_and_backward(rows: int) -> None:
        attend = kind(Layout.of([np.arange(rows)]), setting.device)
        attend(*_attention_inputs(setting, rows, dtype), AttentionParams(0.1, None, None)).sum().backward()

    lengths, longest = ([1], 512) if setting.tiny else ([1, 90, 128, 129, 256, 257, 700, 1024, 1025, 4000], 8192)
    forward_and_backward(200)
    graphs = counters["stats"]["unique_graphs"]
    for rows in lengths:
        forward_and_backward(rows)
    share = extra_bytes(partial(forward_and_backward, longest)) / (_HEADS * longest**2 * 4)
    yield Result.at_most(f"memory at {longest:,} tokens, over that of the scores", share, 0.5)
    if kind is FlexAttention:
        yield Result.at_most("graphs compiled for new lengths", counters["stats"]["unique_graphs"] - graphs, 0)


def _attention_inputs(setting: Setting, rows: int, dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    width = 8 if setting.tiny else 128
    return [
        torch.randn(1, heads, rows, width, device=setting.device, dtype=dtype, requires_grad=True)
        for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)
    ]


def _attention_formula(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Return plain causal attention, [tokens, heads, width], for inputs of [heads, tokens, width]."""
    key, value = (x.repeat_interleave(_HEADS // _KEY_HEADS, 0) for x in (key, value))
    positions = torch.arange(query.shape[1], device=query.device)
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (params.window or len(positions)))
    scores = _capped(query @ key.mT * params.scale, params.soft_cap)
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(0, 1)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def _worst_error(seen: Tensor, right: Tensor, inputs: Sequence[Tensor]) -> float:
    """Return the largest relative L2 error among the output and each input's gradient."""
    output_grad = torch.randn_like(seen)
    ours = [seen, *torch.autograd.grad(seen, inputs, output_grad)]
    theirs = [right, *torch.autograd.grad(right, inputs, output_grad.double())]
    return float(np.max([formulas.distance(a.double(), b.double()) for a, b in zip(ours, theirs, strict=True)]))
