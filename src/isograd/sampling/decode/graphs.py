"""Replay decoding steps as CUDA graphs. Run eagerly, a step takes thousands of launches, and the GPU waits for them.

A graph reads and writes fixed addresses. So a step's inputs are copied into those of the step that was captured, and
all graphs are dropped if a weight or the cache moves.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isograd.core.errors import notify
from isograd.core.out_of_memory import is_out_of_memory
from isograd.head.triton_support import one_line
from isograd.models.language_model import LanguageModel

Step = Callable[[], list[Tensor]]

_MOST_GRAPHS = 64
# Relative L2 distances. A capture may take other kernels than an eager step does, as transformers' experts do.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-9}


class _Graph(NamedTuple):
    graph: Any
    inputs: Sequence[Tensor]
    outputs: list[Tensor]


class StepGraphs:
    """Holds a graph for each set of shapes that has occurred. If one cannot be trusted, all steps run eagerly.

    A hybrid model's steps always do, since each one makes a new recurrent state.
    """

    def __init__(self, model: LanguageModel, int8: bool) -> None:
        self._model = model
        self._is_on = model.device.type == "cuda" and not model.mixers and not int8  # torchao hides its addresses
        self._checked: set[int] = set()  # the kinds of step whose replay has been compared with the eager one
        self._graphs: dict[Hashable, _Graph] = {}  # the last used comes last
        self._warmed_up: set[Hashable] = set()  # shapes that have run eagerly, which outlasts their graphs
        self._pool: Any = None  # the memory that all graphs share for their temporaries
        self._stream: Any = None
        self._weights: Hashable = None

    def clear(self) -> None:
        """Drop all graphs."""
        self._graphs.clear()
        self._pool = None

    def follow_weights(self) -> None:
        """Drop the graphs if they would not run the model as it is now. New values at the same addresses are fine."""
        if self._is_on and (weights := tuple(map(_captured_state, self._model.modules()))) != self._weights:
            self._weights, self._checked, self._warmed_up = weights, set(), set()
            self.clear()

    def run(self, step: Step, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the step's outputs, which hold until the next call. It must be safe to run twice.

        inputs: all the tensors that it reads, apart from the weights and the cache.
        """
        if not self._is_on:
            return step()
        shapes = tuple(tensor.shape for tensor in inputs)
        kind = len(inputs)  # a step with a shared prefix has more inputs, and other operations
        # An eager step loads the kernels, which a capture cannot do. And a check must not come right after the
        # capture, since a graph that has fixed a value would then pass.
        needs_eager_step = shapes not in self._warmed_up or kind not in self._checked
        if shapes not in self._graphs and needs_eager_step:
            outputs = step()
            self._warmed_up.add(shapes)
            self._capture(shapes, step, inputs)
            return outputs
        if shapes not in self._graphs:
            self._capture(shapes, step, inputs)
            if not self._is_on:
                return step()
        outputs = self._replay(shapes, inputs)
        if kind in self._checked:
            return outputs
        self._checked.add(kind)
        return self._compared(outputs[0], step)

    def _replay(self, shapes: Hashable, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = self._graphs[shapes] = self._graphs.pop(shapes)
        for captured, tensor in zip(graph.inputs, inputs, strict=True):
            captured.copy_(tensor)
        graph.graph.replay()
        return graph.outputs

    def _capture(self, shapes: Hashable, step: Step, inputs: Sequence[Tensor]) -> None:
        device, graph = self._model.device, torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._stream = self._stream or torch.cuda.Stream(device)  # torch's own may belong to another GPU
        try:
            with (
                torch.cuda.device(device),
                torch.cuda.stream(torch.cuda.current_stream()),  # torch stays on another if the capture fails
                # Rewards may use the GPU too, on other threads.
                torch.cuda.graph(graph, self._pool, stream=self._stream, capture_error_mode="thread_local"),
            ):
                outputs = step()
        except Exception as error:  # a model's code may fail in any way where it cannot wait for the GPU
            if is_out_of_memory(error):
                raise
            self._give_up(f"it cannot be captured ({one_line(error)})")
            return
        self._graphs[shapes] = _Graph(graph, inputs, outputs)
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _compared(self, replayed: Tensor, step: Step) -> list[Tensor]:
        """Compare a replay with the eager step, and return that step's outputs."""
        outputs = step()
        ours, right = (x.double().nan_to_num() for x in (replayed, outputs[0]))  # one request's NaN is no fault of it
        error = float((ours - right).norm() / right.norm().clamp(min=1e-30))
        if not error <= _TOLERANCES[self._model.dtype]:
            self._give_up(f"its replay differs by {error:.1e}")
        return outputs

    def _give_up(self, reason: str) -> None:
        notify(f"the decoding step runs without CUDA graphs, which is slower, since {reason}")
        self._is_on = False
        self.clear()


def _captured_state(module: nn.Module) -> Hashable:
    """Return what a capture fixes of a module: where its tensors lie, and which adapters apply at what scale."""
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    adapters = [getattr(module, name, None) for name in ("disable_adapters", "active_adapters", "scaling")]
    is_adapted = hasattr(module, "base_layer")
    return tuple((x.data_ptr(), x.shape, x.dtype) for x in tensors), repr(adapters) if is_adapted else None
