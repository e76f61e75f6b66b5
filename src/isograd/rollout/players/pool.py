"""Keep the instances of one environment: reuse them from episode to episode, and close every one in the end."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

from isograd.rollout.players.environments import Environment, schema_of
from isograd.runtime.held import Held
from isograd.runtime.user_code import UserFunction


class EnvironmentPool:
    """Lends out instances, each to one episode at a time, and makes a new one when none is idle.

    After `open`, the first instance has told:

    schemas: how the tools are described to the model.
    has_reward: whether the environment scores its own episodes.
    reset_names: the keys that its `reset` takes by name.
    """

    def __init__(self, functions: Sequence[UserFunction], factory: UserFunction | None) -> None:
        self.factory, self._functions = factory, list(functions)
        self.schemas: list[dict[str, Any]] = []
        self.has_reward = False
        self.reset_names: set[str] = set()
        self._idle: deque[Environment] = deque()
        self._open: dict[Environment, Held[None]] = {}

    async def open(self, more_tools: Sequence[UserFunction]) -> None:
        """Create the first instance. Every instance also offers `more_tools`."""
        self._functions += more_tools
        first = await self.take()
        self.schemas = [schema_of(tool) for tool in first.tools.values()]
        self.has_reward, self.reset_names = first.has_reward, set(first.reset_parameters)
        self.give_back(first)

    async def take(self) -> Environment:
        """Return an instance for an episode, after which it must be given back or dropped."""
        if self._idle:
            return self._idle.popleft()
        environment = Environment(self._functions, self.factory)
        held = self._open[environment] = Held(environment.opened(), "an environment")
        held.task.add_done_callback(lambda _: self._open.pop(environment))
        try:
            await held.entered()
        except BaseException:
            held.leave()
            raise
        return environment

    def give_back(self, environment: Environment) -> None:
        """Let another episode use an instance. Any thread may call this."""
        self._idle.append(environment)

    def drop(self, environment: Environment) -> None:
        """Start to close an instance that may be broken, or may still be running."""
        if held := self._open.get(environment):
            held.leave()

    async def close(self) -> None:
        """Close all the instances at once, and wait for them."""
        self._idle.clear()
        for held in self._open.values():
            held.leave()
        if self._open:
            await asyncio.wait([held.task for held in self._open.values()])
