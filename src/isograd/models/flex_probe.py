"""Check, when a model is loaded, that flex attention works on this device for the model's calls to attention."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from isograd.core.errors import notify
from isograd.core.out_of_memory import is_out_of_memory
from isograd.head.triton_support import one_line, uses_triton
from isograd.models.attention.flex import FlexAttention
from isograd.models.attention.tree import Attention, TreeAttention
from isograd.models.probe import AttentionCall
from isograd.sequences.layout import Layout

# The largest relative L2 distance allowed between the gradients of the two implementations, in bfloat16.
_FLEX_TOLERANCE = 0.03


def flex_attention_works(calls: Sequence[AttentionCall], device: torch.device) -> bool:
    """Return whether flex attention compiles for each kind of call, and gives the same gradient as `TreeAttention`."""
    if not uses_triton(device):
        return False  # `uses_triton` has given the notice
    try:
        errors = [_flex_error(call, device) for call in dict.fromkeys(calls)]
        too_large = [error for error in errors if not error < _FLEX_TOLERANCE]  # NaN counts too
        reason = f"its gradient is off by {too_large[0]:.2f}" if too_large else None
    except Exception as failure:  # compilers fail in many ways
        if is_out_of_memory(failure):
            raise
        reason = one_line(failure)
    if reason:
        notify(f"attention will take several calls for each layer, since flex attention does not work here ({reason})")
    return reason is None


@torch.enable_grad()
def _flex_error(call: AttentionCall, device: torch.device) -> float:
    """Return the relative error of flex attention's gradient, on random inputs of the call's shapes."""
    ids = np.arange(300)
    layout = Layout.of([ids[:200], np.concatenate([ids[:150], ids[250:]]), ids[200:250]])
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, heads, len(layout.ends), width, generator=generator) for heads, width in call.shapes]
    # Scale the query so that scores are about 1, whatever the layer's scale. Larger ones would magnify the rounding.
    inputs[0] /= call.params.scale * inputs[0].shape[3] ** 0.5
    inputs = [x.to(device, torch.bfloat16).requires_grad_() for x in inputs]
    params = call.params
    if call.has_sinks:
        sinks = torch.randn(inputs[0].shape[1], 1, 1, generator=generator).to(device).requires_grad_()
        params = replace(params, sinks=sinks)

    def gradient(attention: Attention) -> Tensor:
        loss = attention(inputs[0], inputs[1], inputs[2], params).square().sum()
        grads = torch.autograd.grad(loss, inputs if params.sinks is None else [*inputs, params.sinks])
        return torch.cat([grad.flatten() for grad in grads]).float()

    fused, plain = gradient(FlexAttention(layout, device)), gradient(TreeAttention(layout, device))
    return float((fused - plain).norm() / plain.norm())
