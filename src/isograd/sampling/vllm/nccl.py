"""Broadcast tensors to a vLLM server's workers, in an NCCL group of their own that is no part of torch.distributed.

torch offers no such group that can be aborted, so this calls the NCCL library that torch has loaded.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from isograd.core.errors import InputError

_DTYPES = {torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_SUM = _SENDER = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class NCCLGroup:
    """Is the first rank of a group that the workers join by its `unique_id`. `join` and `send` block until they do."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._communicator = device, ctypes.c_void_p()
        self._stream = torch.cuda.Stream(device)  # its own, so that a server that hangs holds up no other
        try:
            self._library = ctypes.CDLL("libnccl.so.2")
        except OSError as error:
            raise InputError(f"cannot load NCCL: {error}. Start vLLM without --weight-transfer-config") from None
        unique_id = _UniqueId()
        self._call("ncclGetUniqueId", ctypes.byref(unique_id))
        self.unique_id = bytes(unique_id)

    @staticmethod
    def works_on(device: torch.device) -> bool:
        """Return whether a trainer on this device can send at all."""
        return device.type == "cuda"

    def join(self, size: int, rank: int = _SENDER) -> None:
        """Form the group. vLLM's workers begin with an all-reduce of one number."""
        unique_id = _UniqueId.from_buffer_copy(self.unique_id)
        with torch.cuda.device(self._device):
            self._call("ncclCommInitRank", ctypes.byref(self._communicator), size, unique_id, rank)
            self._run("ncclAllReduce", torch.zeros(1, device=self._device), _SUM)

    def send(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast each tensor in turn."""
        with torch.cuda.device(self._device):
            for tensor in tensors:
                self._run("ncclBroadcast", tensor.to(self._device).contiguous(), _SENDER)

    def abort(self) -> None:
        """End the group, and with it any broadcast that waits for a dead server. Another thread may call this."""
        if self._communicator:
            communicator, self._communicator = self._communicator, ctypes.c_void_p()
            self._library.ncclCommAbort(communicator)

    def _run(self, collective: str, tensor: Tensor, root_or_operation: int) -> None:
        stream, address = self._stream, ctypes.c_void_p(tensor.data_ptr())
        stream.wait_stream(torch.cuda.current_stream())  # which has made the tensor
        what = address, address, ctypes.c_size_t(tensor.numel()), _DTYPES[tensor.dtype], root_or_operation
        self._call(collective, *what, self._communicator, ctypes.c_void_p(stream.cuda_stream))
        stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise ConnectionError(f"{name} has failed with NCCL's error {code}. NCCL_DEBUG=WARN shows why")
