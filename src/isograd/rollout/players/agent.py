"""Implement `--agent`: the user's own function plays each episode, and calls the model through a loopback endpoint."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

from typing_extensions import override

from isograd.config.options.online import RLConfig
from isograd.core.errors import EpisodeFailed, InputError, needing_extra, require
from isograd.data.tokenize.encoder import Prompt
from isograd.endpoint.conversation import Conversation
from isograd.rollout.episode import Outcome, Player
from isograd.rollout.score import Score, read_score
from isograd.runtime.event_loop import BackgroundLoop, own_loop
from isograd.runtime.redaction import HIDDEN
from isograd.runtime.threads import ThreadPerCall
from isograd.runtime.user_code import UserFunction

with needing_extra("agent"):
    from isograd.endpoint.episode_calls import EpisodeCalls
    from isograd.endpoint.loopback import LoopbackEndpoint

_STUCK_SECONDS = 1.0
_CUT_OFF_ERRORS = ("ModelBehaviorError", "LengthFinishReasonError")  # from openai-agents, and from openai's `parse`


class AgentPlayer(Player):
    """Runs the user's agent. It never runs on the event loop that serves its calls, so it cannot block them."""

    def __init__(self, config: RLConfig, agent: UserFunction, model_name: str, tokenizer: Any) -> None:
        self._agent = AgentFunction(agent)
        self._model_name, self._tokenizer = model_name, tokenizer
        require(self._tokenizer.chat_template, "an agent needs a chat template, and there is none. Add --chat-template")
        self._distribution = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
        self._endpoint: LoopbackEndpoint | None = None

    @override
    async def play(self, prompt: Prompt, conversation: Conversation, task_seed: int) -> Outcome:
        self._endpoint = self._endpoint or LoopbackEndpoint(self._model_name)
        calls = EpisodeCalls(conversation, self._tokenizer, self._distribution)
        async with self._endpoint.key_for(calls) as key:
            arguments = copy.deepcopy(prompt.fields), self._endpoint.base_url, key
            try:
                score = await self._run_agent(arguments, conversation, calls)
            except InputError as error:
                raise InputError(str(error).replace(key, HIDDEN)) from error.__cause__

        malformed = sum(answer.reply.is_malformed for answer in calls.answers)
        tool_calls = malformed + sum(len(answer.tool_calls) for answer in calls.answers)
        return Outcome(
            calls.messages,
            *(score or Score(None, {})),
            tool_calls=tool_calls,
            tool_errors=malformed,
            truncated=conversation.limit_reached,
            lost_reward=score is None,
        )

    @override
    async def close(self) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            await endpoint.close()
        await self._agent.close()

    async def _run_agent(
        self, arguments: tuple[Any, ...], conversation: Conversation, calls: EpisodeCalls
    ) -> Score | None:
        """Run the agent and return its score, or None if a limit stopped it before it could give one."""
        try:
            returned = await self._agent(*arguments)
        except InputError as error:
            is_stopped = conversation.limit_reached or _is_about_cut_off_reply(error, calls)
            if is_stopped and not isinstance(error.__cause__, EpisodeFailed):
                return None
            raise
        with self._agent.code.errors():
            return read_score(returned)


def _is_about_cut_off_reply(error: InputError, calls: EpisodeCalls) -> bool:
    """Return whether this is the error that some clients raise when a reply runs out of tokens."""
    is_cut_off = any(answer.reply.finish_reason == "length" for answer in calls.answers[-1:])
    return is_cut_off and type(error.__cause__).__name__ in _CUT_OFF_ERRORS


class AgentFunction:
    """Calls the user's sync or async function so that it can hold up neither the caller's event loop nor the exit.

    Each sync call has its own thread. Async calls share an event loop, to which their clients and semaphores are bound.
    """

    def __init__(self, code: UserFunction) -> None:
        self.code = code
        try:
            inspect.signature(code.function).bind("record", "base_url", "api_key")
        except (TypeError, ValueError):
            raise InputError(f"{code.label} must take three arguments: (record, base_url, api_key)") from None
        self._threads = ThreadPerCall()
        self._first_loop = own_loop("agent")  # this thread's earlier runs used it, and frameworks keep their clients
        self._loops: list[BackgroundLoop] = []  # the last one is in use
        self._sign_of_life: Future[None] | None = None  # an empty task, put on that loop after a call is cancelled

    async def __call__(self, *arguments: Any) -> Any:
        """Call the function and return its result. Whatever it raises becomes an `InputError` with that cause."""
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
        """Stop the event loops, without waiting for any that was abandoned as stuck."""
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
        """Return the event loop for async calls. Start a new one if an episode that timed out still blocks it."""
        if sign := self._sign_of_life:
            await asyncio.wait([asyncio.wrap_future(sign)], timeout=_STUCK_SECONDS)
        is_stuck = self._sign_of_life is not None and not self._sign_of_life.done()
        self._sign_of_life = None
        if is_stuck or not self._loops:
            self._loops.append(BackgroundLoop(loop=asyncio.new_event_loop() if self._loops else self._first_loop))
        return self._loops[-1]
