"""Describe the user's tools and environments to the model, and call them. Both follow TRL's conventions."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from isograd.core.errors import InputError, require
from isograd.data.raw_record import Fields
from isograd.rollout.rewards.function import finite_number
from isograd.runtime.redaction import redact
from isograd.runtime.threads import Worker
from isograd.runtime.user_code import UserFunction

_NOT_TOOLS = ("reset", "get_reward")


def schema_of(tool: UserFunction) -> dict[str, Any]:
    """Return a tool's JSON schema, built from its type hints and its docstring."""
    try:
        return get_json_schema(tool.function)
    except Exception as error:  # transformers raises several kinds here
        raise InputError(
            f"{tool.label} cannot be described to the model: {str(error).rstrip('.!')}. A tool is a function with a "
            "type hint for each argument, and a docstring that explains each under `Args:`"
        ) from None


class Environment:
    """Holds what one episode plays with: the functions of `--tools`, an instance of `--env`, or both.

    Blocking code, including the constructor, runs on the environment's own thread. Async code runs on the event loop.

    instance: what the factory returned, once `create` has run. It is None if there is no factory.
    tools: the tools that the model may call, by name.
    """

    def __init__(self, functions: Sequence[UserFunction], factory: UserFunction | None) -> None:
        self.tools: dict[str, UserFunction] = {}
        self._add_tools(functions)
        self._factory, self.worker = factory, Worker()
        self.instance: Any = None

    def create(self) -> None:
        """Call the factory, and add the instance's methods as tools. This blocks, so run it on `worker`."""
        if self._factory is None:
            return
        with self._factory.errors():
            self.instance = self._factory.function()
        # Look at the class, since listing an instance's members would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        require("reset" in names, f"{self._factory.label} has no method reset. Add `def reset(self, **record)`")
        self._add_tools([self._method(name) for name in names if name not in _NOT_TOOLS and not name.startswith("_")])

    @property
    def has_reward(self) -> bool:
        """Return whether the instance scores its own episodes."""
        return inspect.isfunction(getattr(type(self.instance), "get_reward", None))

    async def reset(self, record: Fields) -> str:
        """Start an episode, and return its first observation. `reset` gets those keys of the record that it accepts."""
        if self._factory is None:
            return ""
        reset = self._method("reset")
        parameters = inspect.signature(reset.function).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {key: value for key, value in record.items() if takes_any or key in parameters}
        observation = await self._call(reset, copy.deepcopy(arguments))
        return "" if observation is None else _as_text(reset, observation)

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """Call a tool, and return the text for the model and whether it is an error. Exceptions become such texts."""
        if name not in self.tools:
            return _error_text(f"Tool {name} not found."), True
        try:
            result = await self._call(self.tools[name], copy.deepcopy(arguments))
        except InputError as error:
            if not isinstance(error.__cause__, Exception):  # such as exit(), which fails the episode
                raise
            return _error_text(redact(str(error.__cause__))), True
        return _as_text(self.tools[name], result), False

    async def reward(self) -> float | None:
        """Return the instance's own reward, or None if it gives none."""
        if not self.has_reward:
            return None
        get_reward = self._method("get_reward")
        reward = await self._call(get_reward, {})
        with get_reward.errors():
            return None if reward is None else finite_number(reward)

    def _add_tools(self, tools: Sequence[UserFunction]) -> None:
        for tool in tools:
            name = getattr(tool.function, "__name__", tool.name)  # as in its schema
            require(name not in self.tools, f"two tools have the name {name}. Rename one")
            self.tools[name] = tool

    def _method(self, name: str) -> UserFunction:
        assert self._factory is not None
        method = UserFunction.of(getattr(self.instance, name), name)
        return replace(method, label=f"{self._factory.label}.{name}")

    async def _call(self, code: UserFunction, arguments: Mapping[str, Any]) -> Any:
        """Call the user's sync or async code. Whatever it raises becomes an `InputError` with that cause."""
        work: Callable[[], Any] = partial(code.function, **arguments)
        try:
            is_async = inspect.iscoroutinefunction(code.function)
            result = work() if is_async else await asyncio.wrap_future(self.worker.submit(work))
            return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError:
            raise
        except BaseException:
            with code.errors():
                raise


def _as_text(source: UserFunction, result: Any) -> str:
    """Return a result as text: the joined texts of a list of content parts, or else its `str`."""
    if result and isinstance(result, list) and all(_is_content_part(part) for part in result):
        only_text = all(part["type"] == "text" for part in result)
        require(only_text, f"{source.label} returned an image, but only text is supported")
        result = "".join(part["text"] for part in result)
    return _escape_surrogates(str(result))


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value


def _error_text(message: str) -> str:
    return _escape_surrogates(str({"error": message}))


def _escape_surrogates(text: str) -> str:
    """Escape any lone surrogate, which a tokenizer cannot encode."""
    return text.encode(errors="backslashreplace").decode()
