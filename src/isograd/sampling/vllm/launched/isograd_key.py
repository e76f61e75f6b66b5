"""Make vLLM ask for its key on every route. By itself it leaves open those that replace its weights."""

import hmac
import os
from typing import Any


class RequireKey:
    """Rejects, as an ASGI middleware, every request that does not carry the key in VLLM_API_KEY."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._authorization = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Pass a request on to vLLM, or answer it with the status 401."""
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] != "http" or hmac.compare_digest(given, self._authorization):
            await self._app(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 401, "headers": []})
        await send({"type": "http.response.body", "body": b"Unauthorized"})
