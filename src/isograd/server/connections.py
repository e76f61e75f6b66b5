"""Keep connections within the limit on open files. The SDK opens a connection for each pending request."""

import asyncio
import logging
import resource
import socket
import time
from collections import Counter
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from isograd.core.errors import InputError
from isograd.server.jobs import Job

_POLL_SECONDS = 30  # the SDK gives a poll 45 s, and repeats it without a pause
_POLLS_FOR_EVERY_SESSION = 4


def max_connections() -> int:
    """Return how many connections may be open. A quarter of the file limit is left for checkpoints and other files."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft * 3 // 4


class Listener(socket.socket):
    """Accepts up to `max_connections` at a time on a bound socket. Further ones wait in the system's backlog."""

    def __init__(self, host: str, port: int) -> None:
        super().__init__(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        self._limit = max_connections()
        self._connections: set[socket.socket] = set()
        self._has_warned = False
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self.bind((host, port))
        except OSError as error:
            self.close()
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port") from None

    def accept(self) -> tuple[socket.socket, Any]:
        """Accept a connection as `socket.accept` does. At the limit, report that no connection is waiting."""
        if self._has_open(self._limit):
            if not self._has_warned:
                self._has_warned = True
                message = "%d connections are open, so further ones must wait. To allow more, raise `ulimit -Hn`"
                logging.getLogger("isograd").warning(message, self._limit)
            time.sleep(0.001)  # the event loop asks again at once
            raise BlockingIOError
        connection, address = super().accept()
        self._connections.add(connection)
        return connection, address

    def is_crowded(self) -> bool:
        """Return whether at least half of the allowed connections are open."""
        return self._has_open(self._limit // 2)

    def _has_open(self, count: int) -> bool:
        if len(self._connections) >= count:  # only now is it worth finding the closed ones
            self._connections = {connection for connection in self._connections if connection.fileno() >= 0}
        return len(self._connections) >= count


def close_when_crowded(app: ASGIApp, listener: Listener) -> ASGIApp:
    """Wrap an application so that idle keep-alive connections cannot lock out clients that wait to connect."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_close(message: Message) -> None:
            if message["type"] == "http.response.start" and listener.is_crowded():
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        await app(scope, receive, send_with_close)

    return wrapped


class LongPolls:
    """Holds polls open until their job finishes. They may take up to a third of the connections."""

    def __init__(self) -> None:
        self.limit = max_connections() // 3
        self._held: Counter[str] = Counter()

    def has_room(self, owner: str) -> bool:
        """Return whether this session may hold another poll. It may always hold a few, however many others hold."""
        return self._held.total() < self.limit or self._held[owner] < _POLLS_FOR_EVERY_SESSION

    async def wait(self, job: Job) -> None:
        """Return when the job has finished, or before the client would give up."""
        self._held[job.owner] += 1
        try:
            await asyncio.wait([asyncio.wrap_future(job.reply)], timeout=_POLL_SECONDS)
        finally:
            self._held[job.owner] -= 1
            if not self._held[job.owner]:
                del self._held[job.owner]
