"""Serve the page and its questions on loopback, to whoever has the token. No request names a file."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import ValidationError
from typing_extensions import override

from isograd.core.errors import InputError, require_known
from isograd.viewer.document import document
from isograd.viewer.index import Query
from isograd.viewer.watched import WatchedRun

_NEEDS_TOKEN = b"This needs the whole address that isograd view has printed, with its token."


class ViewServer(ThreadingHTTPServer):
    """Serves these runs. `address` is the page's, with the token."""

    def __init__(self, runs: Sequence[WatchedRun], port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.token, self.page = secrets.token_urlsafe(24), document()
        self.address = f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"
        self._runs = {run.name: run for run in runs}

    def answer(self, question: str, given: Mapping[str, str]) -> Any:
        """Answer one of the page's questions. The overview is None if the runs are as its `version` says."""
        if question == "overview":
            version = " ".join(run.version() for run in self._runs.values())
            runs = [run.overview() for run in self._runs.values()] if version != given.get("version") else None
            return runs and {"version": version, "runs": runs}
        try:
            query = Query.model_validate(given)
        except ValidationError as failure:
            raise InputError(f"the address has a wrong value for {failure.errors()[0]['loc'][0]}") from None
        require_known("run", query.run, self._runs)
        return self._runs[query.run].rows(query) if question == "rows" else self._runs[query.run].row(query)


class _Handler(BaseHTTPRequestHandler):
    server: ViewServer
    timeout = 60

    def do_GET(self) -> None:
        """Send the page, or an answer as JSON."""
        address = urlsplit(self.path)
        given = dict(parse_qsl(address.query))
        if not secrets.compare_digest(given.pop("token", "").encode(), self.server.token.encode()):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", _NEEDS_TOKEN)
        elif address.path == "/":
            self._send(HTTPStatus.OK, "text/html", self.server.page)
        elif address.path in ("/overview", "/rows", "/row"):
            try:
                status, answer = HTTPStatus.OK, self.server.answer(address.path[1:], given)
            except InputError as error:
                status, answer = HTTPStatus.BAD_REQUEST, {"error": str(error)}
            self._send(status, "application/json", json.dumps(answer).encode())
        else:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", b"There is no such page.")

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        headers |= {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
        with suppress(OSError):  # the browser has moved on
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    @override
    def log_message(self, *_: Any) -> None:
        """Log nothing, since each address holds the token."""
