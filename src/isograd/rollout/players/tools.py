"""Implement `--tools`, `--mcp` and `--env`: answer the model's tool calls until a reply makes none."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from isograd.config.options.online import RLConfig
from isograd.core.errors import InputError, notify, require, require_known
from isograd.data.metrics_by import name_of_value
from isograd.data.raw_record import Fields
from isograd.data.records.contents import Chat, with_system
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.endpoint.conversation import Conversation, LimitReached, check_tool_support
from isograd.images.messages import Pieces, content_of_pieces
from isograd.rollout.episode import Outcome, Player, with_observation
from isograd.rollout.players.environments import Environment
from isograd.rollout.players.pool import EnvironmentPool
from isograd.runtime.threads import ThreadPerCall
from isograd.runtime.user_code import UserFunction
from isograd.templates.template import Message, Tools, user

if TYPE_CHECKING:
    from isograd.rollout.players.mcp_servers import MCPServer

_PARTIAL_TURN = "with tools, a prompt cannot end in a partial assistant turn. Remove that message"


class ToolPlayer(Player):
    """Runs the user's tools. As in TRL, an environment serves one episode at a time, and is then reset for another.

    An environment whose episode failed or timed out is closed, since it may be broken or still running.

    factories: the environments by name. Without names, the key None has the only one, or None if there is none.
    """

    def __init__(
        self,
        config: RLConfig,
        encoder: Encoder,
        tools: Sequence[UserFunction],
        factories: Mapping[str | None, UserFunction | None],
    ) -> None:
        self._config, self._encoder = config, encoder
        self._pools = {name: EnvironmentPool(tools, factory) for name, factory in factories.items()}
        self._servers: list[MCPServer] = []
        self._executor = ThreadPerCall()

    @override
    async def open(self) -> None:
        asyncio.get_running_loop().set_default_executor(self._executor)
        served: list[tuple[str | None, UserFunction]] = []  # each with its only environment, or None for all
        for owner, server in self._config.mcp_servers:
            from isograd.rollout.players.mcp_servers import MCPServer  # it needs the optional extra `mcp`

            self._servers.append(MCPServer(server))
            served += [(owner, tool) for tool in await self._servers[-1].tools()]
        for name, pool in self._pools.items():
            await pool.open([tool for owner, tool in served if owner in (None, name)])
            if pool.factory and not (pool.has_reward or self._config.reward or self._config.judge):
                raise InputError(f"{pool.factory.label} has no get_reward method: add one, or --reward")
        if self.has_tools:
            check_tool_support(self._encoder)

    @property
    def has_tools(self) -> bool:
        """Return whether the model has anything to call. An environment may have no tools."""
        return any(pool.schemas for pool in self._pools.values())

    def pool_for(self, record: Fields) -> EnvironmentPool:
        """Return the pool of the environment that a record chooses."""
        name = name_of_value(record.get("environment"))
        if None in self._pools or (name is None and len(self._pools) == 1):
            return next(iter(self._pools.values()))
        names = list(map(str, self._pools))
        require(name, f"the record needs the key environment, to choose among {', '.join(names)}")
        require_known("environment", name, names)
        return self._pools[name]

    def seeds_the_task(self, record: Fields) -> bool:
        """Return whether a record's environment takes a seed that the record does not give, so that the run must."""
        return "seed" in self.pool_for(record).reset_names and record.get("seed") in (None, "")

    def check_prompt(self, prompt: Prompt) -> None:
        """Check that a prompt can be played as its record means it to be."""
        if prompt.chat is None:
            return
        require(not prompt.chat.prefill, _PARTIAL_TURN)
        listed, offered = _names(prompt.chat.tools or ()), _names(self.pool_for(prompt.fields).schemas)
        require(
            not listed or listed == offered,
            f"the record lists the tools {', '.join(listed)}, but the model is shown those of --tools and --env: "
            f"{', '.join(offered) or 'none'}. Make them the same, or add --ignore-keys tools",
        )

    @override
    async def play(self, prompt: Prompt, conversation: Conversation, task_seed: int) -> Outcome:
        pool, record = self.pool_for(prompt.fields), dict(prompt.fields)
        if None not in self._pools and "environment" not in pool.reset_names:
            record.pop("environment", None)  # it has done its work, as in TRL
        seed = task_seed if self.seeds_the_task(prompt.fields) else None
        if "seed" in pool.reset_names and re.fullmatch(r"-?\d{1,30}", str(record.get("seed")).strip()):
            record["seed"] = int(record["seed"])  # a table gives it as text, which would seed another task
        environment = await pool.take()
        try:
            observation = await environment.reset(record if seed is None else record | {"seed": seed})
            opening = _opening(prompt, observation, self._config.system)
            outcome = await self._converse(opening, conversation, environment, pool.schemas)
            reward, details = await environment.score()
        except BaseException:
            pool.drop(environment)
            raise
        outcome = replace(outcome, reward=reward, details=details, observation=observation, seed=seed)
        return replace(outcome, environment=environment.instance, release=partial(pool.give_back, environment))

    @override
    async def close(self) -> None:
        pools = [pool.close() for pool in self._pools.values()]
        await asyncio.gather(*pools, *(server.close() for server in self._servers))

    async def _converse(
        self, chat: Chat, conversation: Conversation, environment: Environment, schemas: Tools
    ) -> Outcome:
        """Alternate the model's replies and the tools' results, until a reply calls no tool or a limit is reached."""
        added: list[Message] = []
        results: list[Message] = []  # they join the episode once the model has read them
        calls = errors = 0
        while True:
            try:
                history = [*chat.messages, *added, *results]
                reply = await conversation.reply(history, schemas, template_options=chat.template_options)
            except LimitReached:
                return Outcome(added, tool_calls=calls, tool_errors=errors, truncated=True)
            added += [*results, reply.message]
            pending = reply.message.get("tool_calls", [])
            if reply.is_malformed:
                calls, errors = calls + 1, errors + 1
            # A call whose result the model could never read is not made.
            if not pending or len(conversation.calls) == conversation.max_turns:
                return Outcome(added, tool_calls=calls, tool_errors=errors, truncated=bool(pending))

            answers = await _run_together(environment, [call["function"] for call in pending])
            results = [_tool_message(call, pieces) for call, (pieces, _) in zip(pending, answers, strict=True)]
            calls += len(answers)
            errors += sum(is_error for _, is_error in answers)


async def _run_together(environment: Environment, functions: list[dict[str, Any]]) -> list[tuple[Pieces, bool]]:
    """Run a reply's tool calls. Async ones run concurrently, and blocking ones in order on the environment's thread."""
    tasks = [asyncio.ensure_future(environment.call_tool(one["name"], one["arguments"])) for one in functions]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _names(schemas: Iterable[Mapping[str, Any]]) -> list[str]:
    return sorted(str(schema.get("function", schema).get("name")) for schema in schemas)


def _tool_message(call: dict[str, Any], pieces: Pieces) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], **content_of_pieces(pieces)}


def _opening(prompt: Prompt, observation: Pieces, system: str | None) -> Chat:
    """Return the record's messages, with the environment's first observation appended to the last one."""
    if prompt.chat is None and prompt.shown:
        notify("tools need a chat, so a prompt that is plain text becomes a user's message")
    opening = with_observation(prompt, observation)
    require(opening.shown, "the record has no prompt, and reset returned none. Return the task's text from reset")
    chat = opening.chat or Chat([user(opening.shown)])
    require(not chat.prefill, _PARTIAL_TURN)
    return with_system(chat, system) if system else chat
