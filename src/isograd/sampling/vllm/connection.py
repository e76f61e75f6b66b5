"""Send HTTP requests to a vLLM server, with streamed answers, a time-out, retries and hints for its errors."""

import asyncio
import json
import os
import ssl
import time
from typing import Any

import httpx
import tenacity

from isograd.core.errors import InputError
from isograd.runtime.redaction import login_of, without_login

Json = dict[str, Any]

GENERATE = "/inference/v1/generate"

_RETRY_WAITS = (0.25, 0.75, 1.75)  # seconds
_ATTEMPTS = len(_RETRY_WAITS) + 1
_CONCURRENT_REQUESTS = 256
_PAUSE_POLL_SECONDS = 0.5
_HEALTH_SECONDS = 2.0

_FIX_FOR_MISSING_ROUTE = {
    "/v1/models": "Check --sampler-url",
    GENERATE: "It must be vLLM 0.36 or later, started with VLLM_SERVER_DEV_MODE=1 or --enable-scale-out",
    "/v1/load_lora_adapter": "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
    "/collective_rpc": "Start it with VLLM_SERVER_DEV_MODE=1",
}
# Each key is a phrase of an error message. vLLM reports a rejected adapter as a server error, but no retry would help.
_FIX_FOR_MESSAGE = {
    "Unauthorized": "Set VLLM_API_KEY to the key that it was started with",
    "LoRA is not enabled": "Start it with --enable-lora",
    "max_lora_rank": "Start it with a larger --max-lora-rank",
    "max_expert_lora_rank": "Start it without --max-expert-lora-rank",
    "fused 3D MoE weights": "Start it with --enable-mixed-moe-lora-format",
    "No adapter found": "It must see --output under the same path",
    "maximum context length": "Start it with a larger --max-model-len",
    "stop token": "Start it with a larger VLLM_MAX_STOP_TOKEN_IDS",
    "Too many stop strings": "Start it with a larger VLLM_MAX_STOP_STRINGS",
}


class HTTPError(InputError):
    """Reports that the server answered with an error. `status` is the HTTP status code."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ServerLostError(HTTPError):
    """Reports that the server has died, hangs or was restarted, so that another server should take its requests."""


class SilenceError(ServerLostError):
    """Reports that the server has sent nothing for the whole time-out."""


class _TransientError(HTTPError):
    """Reports a failure that may go away if the request is sent again."""


class _PausedError(HTTPError):
    """Reports that someone has paused the server, which takes requests again once it is resumed."""


class Connection:
    """Sends requests to one server.

    timeout: the seconds for which the server may send nothing at all, on any open request. Neither a long reply nor a
        long wait in vLLM's queue counts against it, but a pause does.
    api_key: by default, that in the variable VLLM_API_KEY.
    """

    def __init__(self, url: str, timeout: float, api_key: str | None = None) -> None:
        self.url = without_login(url).rstrip("/").removesuffix("/v1")
        self._login = login_of(url)  # kept out of the URL, which error messages quote
        self._timeout, self._api_key = timeout, api_key or os.environ.get("VLLM_API_KEY")
        self._certificates = ssl.create_default_context()  # trusts the system's certificates
        self._request_limit = asyncio.Semaphore(_CONCURRENT_REQUESTS)
        self._last_heard = 0.0
        self._uses_proxies = not self.url.startswith("http://127.0.0.1:")  # no proxy can reach this machine's loopback

    async def call(self, route: str, body: Json | None = None) -> Json:
        """POST the body, or GET if there is none, and return the answer. Return {} if it is not a JSON object."""
        events = await self.stream(route, body)
        return events[0] if events else {}

    async def call_once(self, route: str, body: Json) -> None:
        """POST to a route that is not safe to repeat."""
        await self.stream(route, body, may_repeat=False)

    async def answers(self) -> bool:
        """Return whether the server answers right now. This makes a single, short attempt."""
        try:
            async with self._client() as client:
                return (await client.get(self.url + "/health", timeout=_HEALTH_SECONDS)).is_success
        except httpx.RequestError:
            return False

    async def stream(self, route: str, body: Json | None, may_repeat: bool = True) -> list[Json]:
        """Return all events of the answer. Cancelling closes the connection, which makes vLLM drop the request."""
        async with self._request_limit:
            sent_at = time.monotonic()
            sending = asyncio.ensure_future((self._send if may_repeat else self._send_once)(route, body))
            try:
                while not sending.done():
                    left = max(sent_at, self._last_heard) + self._timeout - time.monotonic()
                    if left <= 0:
                        raise SilenceError(
                            f"vLLM at {self.url} timed out on {route}: it was silent or paused for "
                            f"{self._timeout:g} s. Check the server, or raise --sampler-timeout"
                        )
                    await asyncio.wait([sending], timeout=left)
                return sending.result()
            except _TransientError as error:
                times = f" {_ATTEMPTS} times" if may_repeat else ""
                raise ServerLostError(
                    f"vLLM at {self.url} failed {route}{times} ({error}). Check --sampler-url and vLLM's log",
                    error.status,
                ) from None
            finally:
                sending.cancel()
                await asyncio.gather(sending, return_exceptions=True)

    @tenacity.retry(retry=tenacity.retry_if_exception_type(_PausedError), wait=tenacity.wait_fixed(_PAUSE_POLL_SECONDS))
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_TransientError),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _RETRY_WAITS)),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        reraise=True,
    )
    async def _send(self, route: str, body: Json | None) -> list[Json]:
        """Send a request, and retry after a transient failure."""
        return await self._send_once(route, body)

    async def _send_once(self, route: str, body: Json | None) -> list[Json]:
        events = []
        try:
            async with (
                self._client() as client,
                client.stream("GET" if body is None else "POST", self.url + route, json=body) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    raise self._error(route, response.status_code, response.text)
                # Split as bytes: a reply's text may hold characters that are line ends to `str`, such as U+2028.
                unfinished = b""
                async for chunk in response.aiter_bytes():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    arrived = self._parse(route, lines)
                    if arrived:
                        self._last_heard = time.monotonic()
                    events += arrived
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise _TransientError(str(error) or type(error).__name__) from error
        return events + self._parse(route, [unfinished])

    def _client(self) -> httpx.AsyncClient:
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        return httpx.AsyncClient(
            auth=self._login,
            headers=headers,
            timeout=None,
            follow_redirects=True,
            verify=self._certificates,
            trust_env=self._uses_proxies,
        )

    def _parse(self, route: str, lines: list[bytes]) -> list[Json]:
        """Return the JSON objects in these lines of a plain answer or an event stream. Keep-alives are skipped."""
        events = []
        for line in lines:
            try:
                event = json.loads(line.removeprefix(b"data:"))
            except ValueError:
                continue
            if isinstance(event, dict):
                if isinstance(event.get("error"), dict):  # a stream has failed after its status was sent
                    raise self._error(route, event["error"].get("code", 500), json.dumps(event))
                events.append(event)
        return events

    def _error(self, route: str, status: int, text: str) -> HTTPError:
        cause = f"{status} {text[:300]}"
        if status == httpx.codes.SERVICE_UNAVAILABLE and "paused" in text:
            return _PausedError(cause, status)
        if route == GENERATE and status == httpx.codes.NOT_FOUND and "does not exist" in text:
            return ServerLostError(f"vLLM at {self.url} has lost this run's adapter, as it does in a restart", status)
        fix = next((fix for phrase, fix in _FIX_FOR_MESSAGE.items() if phrase in text), "")
        if not fix and status == httpx.codes.NOT_FOUND:
            fix = _FIX_FOR_MISSING_ROUTE.get(route, "")
        if not fix and (httpx.codes.is_server_error(status) or status == httpx.codes.TOO_MANY_REQUESTS):
            return _TransientError(cause, status)
        return HTTPError(f"vLLM at {self.url} refuses {route}: {cause}. {fix}", status)
