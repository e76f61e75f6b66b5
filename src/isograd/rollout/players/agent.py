"""The player for `--agent`: the user's own function plays each episode, against a loopback endpoint."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

from isograd.config.options.methods import RewardConfig
from isograd.core.errors import InputError, needing_extra, require
from isograd.data.tokenize.encoder import Prompt
from isograd.endpoint.conversation import Conversation
from isograd.rollout.episode import Outcome
from isograd.rollout.rewards.function import finite_number
from isograd.runtime.event_loop import BackgroundLoop, own_loop
from isograd.runtime.redaction import HIDDEN
from isograd.runtime.threads import ThreadPerCall
from isograd.runtime.user_code import UserFunction

with needing_extra("agent"):
    from isograd.endpoint.episode_calls import EpisodeCalls
    from isograd.endpoint.loopback import LoopbackEndpoint

_STUCK_SECONDS = 1.0
_CUT_OFF_ERRORS = ("ModelBehaviorError", "LengthFinishReasonError")  # of openai-agents, and of openai's `parse`


class AgentPlayer:
    """The endpoint serves on the episodes' event loop. The agent never runs there, so it cannot block its own calls."""

    def __init__(self, config: RewardConfig, agent: UserFunction, model_name: str, tokenizer: Any) -> None:
        self._agent = AgentFunction(agent)
        self._model_name, self._tokenizer = model_name, tokenizer
        require(self._tokenizer.chat_template, "an agent needs a chat template, and there is none. Add --chat-template")
        self._distribution = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
        self._endpoint: LoopbackEndpoint | None = None

    async def play(self, prompt: Prompt, conversation: Conversation) -> Outcome:
        """See `Player`."""
        self._endpoint = self._endpoint or LoopbackEndpoint(self._model_name)
        calls = EpisodeCalls(conversation, self._tokenizer, self._distribution)
        async with self._endpoint.key_for(calls) as key:
            arguments = copy.deepcopy(prompt.fields), self._endpoint.base_url, key
            try:
                reward, lost_reward = await self._reward(arguments, conversation, calls)
            except InputError as error:
                raise InputError(str(error).replace(key, HIDDEN)) from None

        malformed = sum(answer.reply.is_malformed for answer in calls.answers)
        tool_calls = malformed + sum(len(answer.tool_calls) for answer in calls.answers)
        return Outcome(calls.messages, reward, None, tool_calls, malformed, conversation.limit_reached, lost_reward)

    async def close(self) -> None:
        """See `Player`."""
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            await endpoint.close()
        await self._agent.close()

    async def _reward(
        self, arguments: tuple[Any, ...], conversation: Conversation, calls: EpisodeCalls
    ) -> tuple[float | None, bool]:
        """Run the agent. Returns its reward, and whether a limit stopped it before it could give one."""
        try:
            returned = await self._agent(*arguments)
        except InputError as error:
            if conversation.limit_reached or _is_about_cut_off_reply(error, calls):
                return None, True
            raise
        with self._agent.code.errors():
            return None if returned is None else finite_number(returned), False


def _is_about_cut_off_reply(error: InputError, calls: EpisodeCalls) -> bool:
    """Some clients raise at a reply that ran out of tokens. Any other error after such a reply is still a failure."""
    is_cut_off = any(answer.reply.finish_reason == "length" for answer in calls.answers[-1:])
    return is_cut_off and type(error.__cause__).__name__ in _CUT_OFF_ERRORS


class AgentFunction:
    """The user's function, sync or async. Nothing that it does holds up the caller's event loop, or the exit.

    Each call of a sync one has its own thread. All calls of an async one share an event loop, since their clients and
    semaphores are bound to it.
    """

    def __init__(self, code: UserFunction) -> None:
        self.code = code
        try:
            inspect.signature(code.function).bind("record", "base_url", "api_key")
        except (TypeError, ValueError):
            raise InputError(f"{code.label} must take three arguments: (record, base_url, api_key)") from None
        self._threads = ThreadPerCall()
        self._first_loop = own_loop("agent")  # that of this thread's earlier runs: frameworks keep clients between them
        self._loops: list[BackgroundLoop] = []  # the last is in use
        self._sign_of_life: Future[None] | None = None  # asked of that loop, when a call on it was cancelled

    async def __call__(self, *arguments: Any) -> Any:
        """What it returns. Whatever it raises becomes an `InputError` with that cause."""
        result = await asyncio.wrap_future(self._threads.submit(self._call, *arguments))
        if not inspect.isawaitable(result):
            return result
        loop = await self._working_loop()
        try:
            return await asyncio.wrap_future(loop.submit(self._await(result)))
        except asyncio.CancelledError:
            if loop in self._loops[-1:]:
                self._sign_of_life = loop.submit(asyncio.sleep(0))
            raise

    async def close(self) -> None:
        """Stop the event loops. Those that were given up as stuck are not waited for."""
        closing = [self._threads.submit(loop.close) for loop in self._loops]
        self._loops = []
        if closing:
            await asyncio.wrap_future(closing[-1])

    def _call(self, *arguments: Any) -> Any:
        with self.code.errors():
            return self.code.function(*arguments)

    async def _await(self, result: Awaitable[Any]) -> Any:
        asyncio.get_running_loop().set_default_executor(self._threads)  # where frameworks run their sync tools
        with self.code.errors():
            return await result

    async def _working_loop(self) -> BackgroundLoop:
        """A new one at first, and if an episode that timed out still blocks the last."""
        if sign := self._sign_of_life:
            await asyncio.wait([asyncio.wrap_future(sign)], timeout=_STUCK_SECONDS)
        is_stuck = self._sign_of_life is not None and not self._sign_of_life.done()
        self._sign_of_life = None
        if is_stuck or not self._loops:
            self._loops.append(BackgroundLoop(loop=asyncio.new_event_loop() if self._loops else self._first_loop))
        return self._loops[-1]
