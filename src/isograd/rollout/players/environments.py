"""The user's tools and environments, as TRL defines them: what the model is shown, and how they are called."""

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
    """From its type hints and its docstring."""
    try:
        return get_json_schema(tool.function)
    except Exception as error:  # it has exceptions of its own, and lets others through
        raise InputError(
            f"{tool.label} cannot be described to the model: {str(error).rstrip('.!')}. A tool is a function with a "
            "type hint for each argument, and a docstring that explains each under `Args:`"
        ) from None


class Environment:
    """What one episode plays with: the functions of `--tools`, an instance of `--env`, or both.

    Code that blocks runs on the environment's own thread, from the constructor on. Async code runs on the event loop.

    instance: what the factory returned, once `create` has run. None if there is no factory.
    tools: by name.
    """

    def __init__(self, functions: Sequence[UserFunction], factory: UserFunction | None) -> None:
        self.tools: dict[str, UserFunction] = {}
        self._add_tools(functions)
        self._factory, self.worker = factory, Worker()
        self.instance: Any = None

    def create(self) -> None:
        """Call the factory. It blocks, and belongs on `worker`."""
        if self._factory is None:
            return
        with self._factory.errors():
            self.instance = self._factory.function()
        # From the class, since listing an instance's members would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        require("reset" in names, f"{self._factory.label} has no method reset. Add `def reset(self, **record)`")
        self._add_tools([self._method(name) for name in names if name not in _NOT_TOOLS and not name.startswith("_")])

    @property
    def has_reward(self) -> bool:
        """Whether the instance scores its own episodes."""
        return inspect.isfunction(getattr(type(self.instance), "get_reward", None))

    async def reset(self, record: Fields) -> str:
        """Start an episode. The instance gets those keys of the record that it takes, and may return an observation."""
        if self._factory is None:
            return ""
        reset = self._method("reset")
        parameters = inspect.signature(reset.function).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {key: value for key, value in record.items() if takes_any or key in parameters}
        observation = await self._call(reset, copy.deepcopy(arguments))
        return "" if observation is None else _as_text(reset, observation)

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """What the model reads, and whether that is an error. An exception is for the model to deal with."""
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
        """The instance's own, if it gives one."""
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
        """Whatever the code raises becomes an `InputError` with that cause."""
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
    """A list of content parts gives their texts, and anything else is printed. Half a surrogate pair is spelt out."""
    if result and isinstance(result, list) and all(_is_content_part(part) for part in result):
        only_text = all(part["type"] == "text" for part in result)
        require(only_text, f"{source.label} returned an image, but only text is supported")
        result = "".join(part["text"] for part in result)
    return _encodable(str(result))


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value


def _error_text(message: str) -> str:
    return _encodable(str({"error": message}))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
