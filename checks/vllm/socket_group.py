"""Take NCCL's place in vLLM's weight transfer on a CPU, with a socket on loopback. The unique id holds its port."""

import socket
from contextlib import suppress

import torch


def _as_bytes(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


class Sender:
    """Stands in for isograd's `NCCLGroup`. `sent` counts the bytes of all senders in this process."""

    sent = 0

    def __init__(self, device):
        self._listener, self._workers = socket.create_server(("127.0.0.1", 0)), []
        self.unique_id = self._listener.getsockname()[1].to_bytes(128)

    @staticmethod
    def works_on(device):
        return True

    def join(self, size):
        self._workers = [self._listener.accept()[0] for _ in range(size - 1)]

    def send(self, tensors):
        for tensor in tensors:
            for worker in self._workers:
                worker.sendall(_as_bytes(tensor.contiguous()))
                Sender.sent += tensor.nbytes

    def abort(self):
        for connection in (self._listener, *self._workers):
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Receiver:
    """Stands in for a worker's `PyNcclCommunicator`."""

    def __init__(self, unique_id):
        self._sender = socket.create_connection(("127.0.0.1", int.from_bytes(unique_id)))

    def broadcast(self, tensor, **_):
        if self._sender.recv_into(_as_bytes(tensor), flags=socket.MSG_WAITALL) < tensor.nbytes:
            raise ConnectionError("the sender has gone")

    def destroy(self):
        self._sender.close()
