"""Check a request's API key and size, and sign download links, which need no key."""

import asyncio
import hmac
import secrets
import time
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.requests import ClientDisconnect

from isograd.endpoint.routes import api_key
from isograd.server.jobs import BusyError
from isograd.server.store import MissingError

STATUSES = {MissingError: 404, BusyError: 429}  # any other InputError is a 400
LINK_SECONDS = 900
_START_BYTES = 4096
_START_SECONDS = 1


async def authorise(request: Request) -> None:
    """Raise a 401 unless the request has the server's API key."""
    if not hmac.compare_digest(api_key(request).encode(), request.app.state.key.encode()):
        where = "Unless the server was given one, it is in STATE_DIR/api-key"
        raise HTTPException(401, f"the API key is missing or wrong. {where}")


async def read_body(request: Request) -> bytes:
    """Return the body, or raise a 413. Either way, `request.state.body_start` keeps enough to name the sender."""
    limit_mib = request.app.state.config.max_body_mib
    limit = limit_mib * 2**20
    body = bytearray()

    async def read_beyond(size: int) -> None:
        async for chunk in request.stream():
            body.extend(chunk)
            if len(body) > size:
                return

    try:
        if int(request.headers.get("content-length", 0)) > limit:
            with suppress(TimeoutError):
                await asyncio.wait_for(read_beyond(_START_BYTES), _START_SECONDS)
        else:
            await read_beyond(limit)
            if len(body) <= limit:
                return bytes(body)
    except ClientDisconnect:
        raise HTTPException(400, "the connection was closed before the end of the request") from None
    finally:
        request.state.body_start = bytes(body[:_START_BYTES])
    raise HTTPException(413, f"the request is over {limit_mib} MiB, the server's --max-body-mib. Send several calls")


Body = Annotated[bytes, Depends(read_body)]


class Signer:
    """Signs download links. The secret is new in each process, so a restart invalidates every link."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)

    def sign(self, resource: str, expires: int) -> str:
        """Return the signature of a link that is valid until the Unix time `expires`."""
        return hmac.new(self._secret, f"{expires} {resource}".encode(), "sha256").hexdigest()

    def check(self, resource: str, expires: int, signature: str) -> None:
        """Raise a 403 if the link was altered or has expired."""
        if not hmac.compare_digest(signature.encode(), self.sign(resource, expires).encode()) or expires < time.time():
            raise HTTPException(403, "this link is not valid, or has expired: ask for a new one")
