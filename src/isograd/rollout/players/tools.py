"""Implement `--tools` and `--env`: answer the model's tool calls until a reply makes none."""

import asyncio
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import override

from isograd.config.options.online import RLConfig
from isograd.core.errors import notify, require
from isograd.data.records.contents import Chat
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.endpoint.conversation import Conversation, LimitReached, check_tool_support
from isograd.rollout.episode import Outcome, Player
from isograd.rollout.players.environments import Environment, schema_of
from isograd.runtime.threads import ThreadPerCall
from isograd.runtime.user_code import UserFunction
from isograd.templates.template import Message, user

_PARTIAL_TURN = "with tools, a prompt cannot end in a partial assistant turn. Remove that message"


class ToolPlayer(Player):
    """Runs the user's tools. As in TRL, an environment serves one episode at a time, and is then reset for another.

    An environment whose episode failed or timed out is dropped, since it may be broken or still running.
    """

    def __init__(
        self, config: RLConfig, encoder: Encoder, tools: Sequence[UserFunction], factory: UserFunction | None
    ) -> None:
        self._functions, self._factory = list(tools), factory
        self._environments: list[Environment] = []
        self._executor = ThreadPerCall()

        first = self._new_environment()
        try:
            first.worker.submit(first.create).result()
            self._schemas = [schema_of(tool) for tool in first.tools.values()]
            require(config.reward or first.has_reward, f"{config.env} has no get_reward method: add one, or --reward")
            if self._schemas:
                check_tool_support(encoder)
        except BaseException:
            first.worker.close()
            raise
        self._idle = deque([first])

    @property
    def has_tools(self) -> bool:
        """Return whether the model has anything to call. An environment may have no tools."""
        return bool(self._schemas)

    def check_prompt(self, prompt: Prompt) -> None:
        """Check that a prompt can be played as its record means it to be."""
        if prompt.chat is None:
            return
        require(not prompt.chat.prefill, _PARTIAL_TURN)
        listed, offered = _names(prompt.chat.tools or ()), _names(self._schemas)
        require(
            not listed or listed == offered,
            f"the record lists the tools {', '.join(listed)}, but the model is shown those of --tools and --env: "
            f"{', '.join(offered) or 'none'}. Make them the same, or add --ignore-keys tools",
        )

    @override
    async def play(self, prompt: Prompt, conversation: Conversation) -> Outcome:
        asyncio.get_running_loop().set_default_executor(self._executor)
        is_new = not self._idle
        environment = self._new_environment() if is_new else self._idle.popleft()
        try:
            if is_new:
                await asyncio.wrap_future(environment.worker.submit(environment.create))
            chat = _opening(prompt, await environment.reset(prompt.fields))
            outcome = await self._converse(chat, conversation, environment)
            reward = await environment.reward()
        except BaseException:
            environment.worker.close()
            self._environments.remove(environment)
            raise
        release = partial(self._idle.append, environment)
        return replace(outcome, reward=reward, environment=environment.instance, release=release)

    @override
    async def close(self) -> None:
        for environment in self._environments:
            environment.worker.close()

    def _new_environment(self) -> Environment:
        self._environments.append(Environment(self._functions, self._factory))
        return self._environments[-1]

    async def _converse(self, chat: Chat, conversation: Conversation, environment: Environment) -> Outcome:
        """Alternate the model's replies and the tools' results, until a reply calls no tool or a limit is reached."""
        added: list[Message] = []
        results: list[Message] = []  # they join the episode once the model has read them
        calls = errors = 0
        while True:
            try:
                history = [*chat.messages, *added, *results]
                reply = await conversation.reply(history, self._schemas, template_options=chat.template_options)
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
            results = [_tool_message(call, text) for call, (text, _) in zip(pending, answers, strict=True)]
            calls += len(answers)
            errors += sum(is_error for _, is_error in answers)


async def _run_together(environment: Environment, functions: list[dict[str, Any]]) -> list[tuple[str, bool]]:
    """Run a reply's tool calls. Async ones run concurrently, and blocking ones in order on the environment's thread."""
    tasks = [asyncio.ensure_future(environment.call_tool(one["name"], one["arguments"])) for one in functions]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _names(schemas: Iterable[Mapping[str, Any]]) -> list[str]:
    return sorted(str(schema.get("function", schema).get("name")) for schema in schemas)


def _tool_message(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}


def _opening(prompt: Prompt, observation: str) -> Chat:
    """Return the record's messages, with the environment's first observation appended to the last one."""
    if prompt.chat is None:
        notify("tools need a chat, so a prompt that is plain text becomes a user's message")
    chat = prompt.chat or Chat([user(prompt.shown)])
    require(not chat.prefill, _PARTIAL_TURN)
    *earlier, last = chat.messages
    return chat._replace(messages=[*earlier, last | {"content": last["content"] + observation}])
