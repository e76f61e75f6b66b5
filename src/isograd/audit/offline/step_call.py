"""Call the step once, in this process, on a fresh copy of the tiny model, and record what it did."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from isograd.audit.offline.collate import collate
from isograd.audit.offline.probes import Probe
from isograd.audit.offline.tiny_model import Family, tiny_model, trained_weights

StepFunction = Callable[..., Any]


@dataclass(frozen=True)
class StepSpec:
    """Holds the step under audit, the kind of batch that it takes, and the model family that it is run on."""

    step: StepFunction
    batch_kind: str
    family: Family


@dataclass(frozen=True)
class StepResult:
    """Holds what one call of the step left on one rank."""

    gradient: np.ndarray | None
    """The gradient of all parameters in float64, divided by the probe's `grad_scale`, or None if the step left none."""
    metrics: dict[str, float]
    used_16_bits: bool
    called_model: bool


class _RecordingSGD(torch.optim.SGD):
    """Runs SGD, and adds up the gradients that it steps on, so that the step may choose any learning rate."""

    update: Tensor | None = None

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        group = self.param_groups[0]
        gradient = _flat_gradient(group["params"])
        if gradient is not None:
            self.update = gradient if self.update is None else self.update + gradient
        super().step()
        return loss


def call_step(spec: StepSpec, probe: Probe, rank: int) -> StepResult:
    """Run the step on this rank's share of `probe`. The model is wrapped in DDP if there is a process group."""
    model = copy.deepcopy(tiny_model(spec.family))
    parameters = trained_weights(model)
    for parameter in parameters:
        parameter.register_hook(lambda grad: grad * probe.grad_scale)
    in_16_bits = _record_precision(model)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    micro_batches = [collate(rows, probe, spec.batch_kind, spec.family) for rows in probe.ranks[rank]]

    gradient = None
    if "optimizer" in inspect.signature(spec.step).parameters:
        optimizer = _RecordingSGD(parameters, lr=1.0)
        returned = spec.step(model, micro_batches, optimizer=optimizer)
        gradient = optimizer.update
    else:
        returned = spec.step(model, micro_batches)
    if gradient is None:  # no optimiser was stepped
        gradient = _flat_gradient(parameters)

    unscaled = None if gradient is None else gradient.numpy() / probe.grad_scale
    return StepResult(unscaled, _scalar_metrics(returned), any(in_16_bits), called_model=bool(in_16_bits))


def _record_precision(model: Any) -> list[bool]:
    """Return a list to which each call of the model or of its embeddings appends whether it computes in 16 bits."""
    in_16_bits: list[bool] = []

    def record(module: Any, _: Any) -> None:
        has_half_weights = any(weight.itemsize == 2 for weight in module.parameters())
        in_16_bits.append(torch.is_autocast_enabled("cpu") or has_half_weights)

    for module in (model, *(x for x in model.modules() if isinstance(x, torch.nn.Embedding))):
        module.register_forward_pre_hook(record)
    return in_16_bits


def _flat_gradient(parameters: Sequence[Tensor]) -> Tensor | None:
    if all(parameter.grad is None for parameter in parameters):
        return None
    grads = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    return torch.cat([grad.detach().flatten() for grad in grads]).double()


def _scalar_metrics(returned: object) -> dict[str, float]:
    """Return the scalars in what the step returned, which may be a dict of metrics, a bare loss, or nothing."""
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    metrics = {}
    for name, value in named.items():
        if isinstance(value, Real):
            metrics[str(name)] = float(value)
        elif isinstance(value, Tensor) and value.numel() == 1:
            metrics[str(name)] = float(value.detach())
    return metrics
