"""Send weights to one vLLM server by its own transfer: their names over HTTP, and their values over NCCL."""

import asyncio
import base64
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from isograd.runtime.threads import ThreadPerCall
from isograd.sampling.vllm import nccl
from isograd.sampling.vllm.connection import Connection, Json, ServerLostError
from isograd.weight_formats.rounding import dtype_name


class WeightTransfer:
    """Makes one update after another: `start`, a `send` for each layer, and `finish`.

    is_under_way: the server has been sent every layer since `start`.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._group: nccl.NCCLGroup | None = None
        self.is_under_way = False

    async def start(self, device: torch.device) -> None:
        """Begin an update, and first form a group with the server's workers if there is none."""
        if self._group is None:
            size = 1 + (await self._connection.call("/get_world_size"))["world_size"]
            self._group = group = nccl.NCCLGroup(device)
            info = {"nccl_unique_id_b64": base64.b64encode(group.unique_id).decode(), "rank_offset": 1}
            request = {"init_info": info | {"world_size": size, "packed": False}}
            await self._together("/init_weight_transfer_engine", request, partial(group.join, size))
        await self._together("/start_weight_update", {})
        self.is_under_way = True

    async def send(self, weights: Mapping[str, Tensor]) -> None:
        """Send some weights, under the names that the model's files have for them."""
        assert self._group is not None
        dtypes, shapes = [dtype_name(x.dtype) for x in weights.values()], [list(x.shape) for x in weights.values()]
        request = {"update_info": {"names": list(weights), "dtype_names": dtypes, "shapes": shapes}}
        await self._together("/update_weights", request, partial(self._group.send, list(weights.values())))

    async def finish(self) -> None:
        """Make the server use what it was sent."""
        self.is_under_way = False
        await self._together("/finish_weight_update", {})

    def close(self) -> None:
        """Leave the group. That is also the only way out of a broken transfer, and the next one forms another."""
        group, self._group, self.is_under_way = self._group, None, False
        if group is not None:
            ThreadPerCall().submit(group.abort)  # it may have to wait for the GPU

    async def _together(self, route: str, body: Json, own_part: Callable[[], None] = lambda: None) -> None:
        """Call a route while this side does its part. The route's time-out serves both, since NCCL has none."""
        call = asyncio.ensure_future(self._connection.call_once(route, body))
        try:
            await asyncio.gather(call, asyncio.wrap_future(ThreadPerCall().submit(own_part)))
        except BaseException as error:
            call.cancel()
            self.close()
            if isinstance(error, ConnectionError):
                raise ServerLostError(f"the weights did not reach vLLM at {self._connection.url}: {error}") from None
            raise
