"""Implement `--mcp`: offer the tools of an MCP server to the model, through the official client."""

import asyncio
import json
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from isograd.core.errors import EpisodeFailed, InputError, needing_extra
from isograd.runtime.held import Held, cause_of
from isograd.runtime.redaction import redact
from isograd.runtime.tool import Tool
from isograd.runtime.user_code import UserFunction

with needing_extra("mcp"):
    from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError

_START_SECONDS = 60
# The client adds HOME, PATH and a few more.
_FOR_ANY_PROGRAM = ("LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_LOST_CONNECTION = (ConnectionClosedError, RequestTimeoutError, SessionNotFoundError)
_HTTP_FAILURE = "Server returned an error response"  # the client's own text for a status such as 503


class _ToolError(Exception):
    """Carries the error with which a server answered a call, for the model to read."""


class MCPServer:
    """Holds this process's one connection to a server, which all its episodes share. A lost one is made again.

    server: a shell command that speaks over its standard input and output, or an address of streamable HTTP.
    """

    def __init__(self, server: str) -> None:
        self._server, self._label = server, f"the MCP server `{server}`"
        self._connections: list[Held[Client]] = []  # the last one is in use, and the others are closing

    async def tools(self) -> list[UserFunction]:
        """Connect, and return the server's tools."""
        try:
            client = await self._connection().entered()
            async with asyncio.timeout(_START_SECONDS):
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        except Exception as error:
            raise InputError(
                f"{self._label} did not answer: {redact(cause_of(error))}. Give --mcp an address, or a command, in "
                "quotes, that starts a server on its standard input and output"
            ) from None
        listed = [tool for page in pages for tool in page.tools]
        if not listed:
            raise InputError(f"{self._label} has no tools. Remove it from --mcp")
        tools = [Tool(tool.model_dump(by_alias=True), partial(self._call, tool.name)) for tool in listed]
        return [UserFunction(tool, tool.__name__, None, f"the MCP tool {tool.__name__}") for tool in tools]

    async def close(self) -> None:
        """Disconnect, and wait until any process of the server has ended."""
        for connection in self._connections:
            connection.leave(cancel_entering=True)
        if self._connections:
            await asyncio.wait([connection.task for connection in self._connections])

    async def _call(self, name: str, /, **arguments: Any) -> list[dict[str, Any]]:
        """Return a tool's result. An error of the tool is for the model, but one of the server fails the episode."""
        connection = self._connection()
        try:
            client = await connection.entered()
        except Exception as error:
            raise EpisodeFailed(f"{self._label} did not answer: {cause_of(error)}") from None
        try:
            result = await client.call_tool(name, arguments)
        except _LOST_CONNECTION as error:
            connection.leave()
            raise EpisodeFailed(f"the connection to {self._label} was lost: {error}") from None
        except MCPError as error:
            if error.message.startswith(_HTTP_FAILURE):
                raise EpisodeFailed(f"{self._label} failed: {error}") from None
            raise _ToolError(error.message + ("" if not error.data else f" {json.dumps(error.data)}")) from None
        text = _text_of(result)
        if result.is_error:
            raise _ToolError(text)
        images = [part.data for part in result.content if isinstance(part, types.ImageContent)]
        return [{"type": "text", "text": text}, *({"type": "image", "image": {"data": data}} for data in images)]

    def _connection(self) -> Held[Client]:
        if not self._connections or not self._connections[-1].is_usable:
            closing = [connection for connection in self._connections if not connection.task.done()]
            self._connections = [*closing, Held(self._connected(), self._label)]
        return self._connections[-1]

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        if self._server.startswith(("http://", "https://")):
            client = Client(os.path.expandvars(self._server), keep_open_on_network_error=True)
        else:
            # The policy drives the tools, and any variable may hold a secret. So the command must name those it needs.
            wanted = {*_FOR_ANY_PROGRAM, *re.findall(r"\$\{?(\w+)", self._server)}
            variables = {name: value for name, value in os.environ.items() if name in wanted}
            command = StdioServerParameters(command="/bin/sh", args=["-c", self._server], env=variables)
            client = Client(stdio_client(command, errlog=sys.__stderr__ or sys.stderr))
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(_START_SECONDS):
                await stack.enter_async_context(client)
            yield client


def _text_of(result: types.CallToolResult) -> str:
    """Return the texts of a result's parts as lines or, if it has none, its structured content as JSON."""
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    lines = []
    for part in result.content:
        held = part.resource if isinstance(part, types.EmbeddedResource) else part
        if isinstance(held, types.TextContent | types.TextResourceContents):
            lines.append(held.text)
        elif isinstance(held, types.ResourceLink):
            lines.append(str(held.uri))
        elif not isinstance(held, types.ImageContent):
            raise EpisodeFailed(f"it returned content of the type {part.type}, but only text and images are supported")
    return "\n".join(lines)
