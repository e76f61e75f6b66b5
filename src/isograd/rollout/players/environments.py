"""Describe the user's tools and environments to the model, and call them. Both follow TRL's conventions."""

import asyncio
import copy
import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image
from transformers.utils import get_json_schema

from isograd.core.errors import EpisodeFailed, InputError, located, require
from isograd.data.raw_record import Fields
from isograd.images.image import SOURCE_KEYS, Image
from isograd.images.messages import IMAGE_PARTS, Pieces
from isograd.rollout.score import Score, read_score
from isograd.runtime.redaction import redact
from isograd.runtime.threads import Worker
from isograd.runtime.tool import Tool
from isograd.runtime.user_code import UserFunction

_NOT_TOOLS = ("reset", "get_reward")
_PRINTED_IMAGE = re.compile(r"<PIL\.[\w.]+ image mode=")
_CLOSERS = ("aclose", "close")
_CONTEXT_METHODS = (("__aenter__", "__aexit__"), ("__enter__", "__exit__"))
_BUSY_SECONDS = 1.0  # how long closing waits for a tool that is still running


def schema_of(tool: UserFunction) -> dict[str, Any]:
    """Return a tool's JSON schema: its own, or one built from its type hints and its docstring."""
    if isinstance(tool.function, Tool):
        return tool.function.schema
    try:
        return get_json_schema(tool.function)
    except Exception as error:  # transformers raises several kinds here
        raise InputError(
            f"{tool.label} cannot be described to the model: {str(error).rstrip('.!')}. A tool is a function with a "
            "type hint for each argument, and a docstring that explains each under `Args:`. Or give an "
            "isograd.Tool"
        ) from None


class Environment:
    """Holds what one episode plays with: the functions of `--tools`, an instance of `--env`, or both.

    Blocking code, including the constructor, runs on the environment's own thread. Async code runs on the event loop.

    instance: what the factory returned, once `opened` has been entered. It is None if there is no factory.
    tools: the tools that the model may call, by name.
    """

    def __init__(self, functions: Sequence[UserFunction], factory: UserFunction | None) -> None:
        self.tools: dict[str, UserFunction] = {}
        self._add_tools(functions)
        self._factory, self._worker = factory, Worker()
        self.instance: Any = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Create the instance and add its tools. Afterwards exit it if it is a context manager, or else close it."""
        async with AsyncExitStack() as stack:
            stack.callback(lambda: self._worker.close())
            if self._factory:
                self.instance = await self._enter(await self._call(self._factory), stack)
                self._add_tools(self._tools_of_instance(self._factory.label))
            yield

    @property
    def has_reward(self) -> bool:
        """Return whether the instance scores its own episodes."""
        return inspect.isfunction(getattr(type(self.instance), "get_reward", None))

    @property
    def reset_parameters(self) -> Mapping[str, inspect.Parameter]:
        """Return the parameters of the instance's `reset`."""
        return inspect.signature(self.instance.reset).parameters if self._factory else {}

    async def reset(self, record: Fields) -> Pieces:
        """Start an episode, and return its first observation. `reset` gets those keys of the record that it accepts."""
        if self._factory is None:
            return ()
        reset, parameters = self._method(self.instance, "reset"), self.reset_parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {key: value for key, value in record.items() if takes_any or key in parameters}
        observation = await self._call(reset, **copy.deepcopy(arguments))
        return () if observation is None else _as_pieces(reset, observation)

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[Pieces, bool]:
        """Call a tool, and return the content for the model and whether it is an error.

        An exception becomes such a text, unless it is `EpisodeFailed` or one like that of `exit()`.
        """
        if name not in self.tools:
            return (_error_text(f"Tool {name} not found."),), True
        try:
            result = await self._call(self.tools[name], **copy.deepcopy(arguments))
        except InputError as error:
            if not isinstance(error.__cause__, Exception) or isinstance(error.__cause__, EpisodeFailed):
                raise
            return (_error_text(redact(str(error.__cause__))),), True
        return _as_pieces(self.tools[name], result), False

    async def score(self) -> Score:
        """Return the instance's own score, whose reward is None if it gives none."""
        if not self.has_reward:
            return Score(None, {})
        get_reward = self._method(self.instance, "get_reward")
        result = await self._call(get_reward)
        with get_reward.errors():
            return read_score(result)

    async def _enter(self, made: Any, stack: AsyncExitStack) -> Any:
        """Have `stack` release what the factory made, and return the object to play with."""
        for enter, leave in _CONTEXT_METHODS:
            if hasattr(type(made), enter):
                entered = await self._call(self._method(made, enter))
                stack.push_async_callback(self._release, self._method(made, leave), None, None, None)
                return entered if hasattr(entered, "reset") else made
        for name in _closers_of(made)[:1]:
            stack.push_async_callback(self._release, self._method(made, name))
        return made

    async def _release(self, closer: UserFunction, *arguments: None) -> None:
        """Call `close` or `__exit__`: on the environment's own thread or, if a tool hangs there, on a new one."""
        is_free = asyncio.wrap_future(self._worker.submit(lambda: None))
        if not (await asyncio.wait([is_free], timeout=_BUSY_SECONDS))[0]:
            is_free.cancel()
            self._worker.close()
            self._worker = Worker()
        await self._call(closer, *arguments)

    def _tools_of_instance(self, label: str) -> list[UserFunction]:
        """Return the instance's public methods, and any public attribute that is a `Tool`."""
        # Look at the class, since listing an instance's members would evaluate its properties.
        members: dict[str, Any] = dict(inspect.getmembers(type(self.instance), inspect.isfunction))
        require("reset" in members, f"{label} has no method reset. Add `def reset(self, **record)`")
        attributes = dict(inspect.getmembers(type(self.instance))) | getattr(self.instance, "__dict__", {})
        members |= {name: value for name, value in attributes.items() if isinstance(value, Tool)}
        not_tools = (*_NOT_TOOLS, *_closers_of(self.instance))
        return [self._method(self.instance, name) for name in members if name[0] != "_" and name not in not_tools]

    def _add_tools(self, tools: Sequence[UserFunction]) -> None:
        for tool in tools:
            name = getattr(tool.function, "__name__", tool.name)  # as in its schema
            require(name not in self.tools, f"two tools have the name {name}. Rename one")
            self.tools[name] = tool

    def _method(self, owner: Any, name: str) -> UserFunction:
        assert self._factory is not None
        return replace(UserFunction.of(getattr(owner, name), name), label=f"{self._factory.label}.{name}")

    async def _call(self, code: UserFunction, /, *arguments: Any, **keywords: Any) -> Any:
        """Call the user's sync or async code. Whatever it raises becomes an `InputError` with that cause."""
        function = code.function.function if isinstance(code.function, Tool) else code.function
        work: Callable[[], Any] = partial(function, *arguments, **keywords)
        try:
            is_async = inspect.iscoroutinefunction(function)
            result = work() if is_async else await asyncio.wrap_future(self._worker.submit(work))
            return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError:
            raise
        except BaseException:
            with code.errors():
                raise


def _closers_of(instance: Any) -> list[str]:
    """Return the names of the methods that close an instance. One that needs arguments, as `close(door)`, is a tool."""
    names = []
    for name in _CLOSERS:
        with suppress(AttributeError, TypeError, ValueError):
            inspect.signature(getattr(instance, name)).bind()
            names.append(name)
    return names


def _as_pieces(source: UserFunction, result: Any) -> Pieces:
    """Return a result's texts and images. Anything but an image, a part, or a list of those and texts is its `str`."""
    items = list(result) if isinstance(result, list | tuple) else [result]
    is_parts = isinstance(result, list) and result and all(map(_is_text_part, items))
    with located(source.label):
        pieces = map(_as_piece, items) if is_parts or any(map(_is_image, items)) else [_as_text(result)]
        return tuple(piece for piece in pieces if piece != "")


def _as_piece(item: Any) -> str | Image:
    if not _is_image(item):
        return _as_text(item["text"] if _is_text_part(item) else item)
    image = Image.of(item, folder=Path())
    _ = image.size  # decoded here, a broken one is blamed on its tool
    return image


def _as_text(value: Any) -> str:
    text = str(value)
    require(
        not _PRINTED_IMAGE.search(text) or isinstance(value, str),
        "its result has an image inside another value. Return the image alone, or in a list beside texts",
    )
    return _escape_surrogates(text)


def _is_image(value: Any) -> bool:
    is_part = isinstance(value, dict) and value.get("type") in IMAGE_PARTS and not value.keys().isdisjoint(SOURCE_KEYS)
    return is_part or isinstance(value, PIL.Image.Image)


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "input_text") and "text" in value


def _error_text(message: str) -> str:
    return _escape_surrogates(str({"error": message}))


def _escape_surrogates(text: str) -> str:
    """Escape any lone surrogate, which a tokenizer cannot encode."""
    return text.encode(errors="backslashreplace").decode()
