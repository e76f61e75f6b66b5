"""Run a model's layers under `torch.compile`.

Each layer is compiled by itself, with its weights and its number of rows as inputs. So all layers of a kind share their
graphs, and neither new weights nor new lengths compile again. Attention over a layout runs between two graphs.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from isograd.core.errors import notify
from isograd.core.out_of_memory import is_out_of_memory
from isograd.head.triton_support import one_line
from isograd.models.attention.tree import Attention
from isograd.models.dispatch import current_pass

# A function that needs more graphs than this runs eagerly.
_MAX_GRAPHS = 32
_COMPILE_OPTIONS: dict[str, Any] = {"options": {"size_asserts": False}}


class Compile(NamedTuple):
    """Says whether training passes, and whether decoding steps, run compiled."""

    training: bool = False
    decoding: bool = False


class CompiledLayers:
    """Makes layers run compiled in a packed pass that asks for it, and eagerly in any other.

    left_out: modules whose shapes depend on the data, such as mixers and experts. The modules around them are compiled.
    """

    def __init__(self, layers: list[nn.Module], left_out: Collection[nn.Module]) -> None:
        self._has_failed = False
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}  # by the eager function
        for layer in layers:
            for region in _regions(layer, set(left_out)):
                vars(region)["forward"] = partial(self._forward, region.forward)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled functions. Each is bound to its layer, so a copy of the model needs its own."""
        return vars(self) | {"_compiled": {}}

    def _forward(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        packed = current_pass()
        if packed is None or not packed.is_compiled or self._has_failed:
            return eager(*args, **kwargs)
        if hasattr(packed.attention, "before_compiled_layer"):
            packed.attention.before_compiled_layer()
        if eager not in self._compiled:
            self._compiled[eager] = torch.compile(eager, dynamic=True, **_COMPILE_OPTIONS)
        try:
            return self._compiled[eager](*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            self._has_failed = True
            notify(
                f"the layers run eagerly, since torch.compile fails here ({one_line(error)}). It needs a C++ compiler"
            )
        return eager(*args, **kwargs)


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Configure `torch.compile`, within this block, for a pass that may have to compile its layers."""
    # With duck shapes, two sizes that happen to be equal in the first call would have to stay so.
    separate_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with separate_sizes, torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS, specialize_float=True):
        yield


def outside_graphs(attention: Attention) -> Attention:
    """Make an attention run eagerly between compiled graphs. It must, if its kernel calls depend on the layout."""
    return partial(_call_eagerly, attention)


@torch.compiler.disable
def _call_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _regions(module: nn.Module, left_out: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules to compile: the largest that contain nothing of `left_out` and are more than one matmul."""
    if left_out.isdisjoint(module.modules()):
        if not isinstance(module, nn.Linear | nn.ModuleList) and not hasattr(module, "base_layer"):
            yield module
    elif module not in left_out:
        for child in module.children():
            yield from _regions(child, left_out)
