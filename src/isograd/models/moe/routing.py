"""Record which experts a mixture-of-experts model chooses, and make it choose recorded ones again.

Only the choice is replayed, never the experts' weights. Inside the model's own router, the top-k over all experts
returns the recorded ones. The family's own code then weighs them, so the router keeps its gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isograd.models.forwards import wrapping_forward
from isograd.sequences.replay import UNROUTED


def find_routers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that choose each token's experts, in the order of the layers."""
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def router_shape(config: Any) -> tuple[int, int] | None:
    """Return (all experts, experts chosen per token) for a mixture-of-experts model, and None for a dense one."""
    per_token = getattr(config, "num_experts_per_tok", None)
    for key in ("num_local_experts", "num_experts", "n_routed_experts"):  # families differ in the name
        experts = getattr(config, key, None)
        if experts and per_token:
            return experts, per_token
    return None


@contextmanager
def recording_routes(experts: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield a list, to which each of these modules adds the [rows, experts per token] that it is called with."""
    routes: list[Tensor] = []

    def record(forward: Callable[..., Tensor], hidden: Tensor, top_k_index: Tensor, *args: Any, **kwargs: Any) -> Any:
        routes.append(top_k_index)
        return forward(hidden, top_k_index, *args, **kwargs)

    with ExitStack() as stack:
        for module in experts:
            stack.enter_context(wrapping_forward(module, record))
        yield routes


class RouteReplay:
    """Replays the routes of one packed pass, which are [rows, layers with experts, experts per token].

    flips: [rows, layers], true where the router itself would have chosen another set of experts.
    """

    def __init__(self, routes: Tensor, expert_count: int) -> None:
        self._routes, self._expert_count = routes, expert_count
        self.flips = torch.zeros_like(routes[:, :, 0], dtype=torch.bool)

    @contextmanager
    def in_routers(self, routers: Sequence[nn.Module]) -> Iterator[None]:
        """Make these routers follow the routes within this block."""

        def route(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with _ReplacingTopK(partial(self._choose, layer), (len(self._routes), self._expert_count)):
                return forward(*args, **kwargs)

        with ExitStack() as stack:
            for layer, router in enumerate(routers):
                stack.enter_context(wrapping_forward(router, partial(route, layer)))
            yield

    def _choose(self, layer: int, own: Tensor) -> Tensor:
        recorded = self._routes[:, layer].long()
        chosen = torch.where(recorded == UNROUTED, own, recorded)
        is_own = (chosen[:, :, None] == own[:, None, :]).any(2)  # [rows, experts per token]
        self.flips[:, layer] = ~is_own.all(1)
        return chosen


class _ReplacingTopK(TorchFunctionMode):
    """Makes a top-k over scores of this shape return the indices that `choose` gives for its own, with their scores."""

    def __init__(self, choose: Callable[[Tensor], Tensor], shape: tuple[int, int]) -> None:
        super().__init__()
        self._choose, self._shape = choose, shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape != self._shape:
            return result
        chosen = self._choose(result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))
