"""What plays an episode: it asks the model for replies, and answers them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from isograd.data.tokenize.encoder import Prompt
from isograd.endpoint.conversation import Conversation


@dataclass(frozen=True)
class Outcome:
    """How an episode ended. The model's calls are in its conversation.

    messages: all that followed the prompt, the assistant's and the tools', in transformers' chat form.
    reward: the environment's or the agent's own, if it gives one.
    environment: as the episode left it, for the reward functions.
    tool_calls: how many the model made. tool_errors: how many of them raised, or were malformed.
    truncated: the episode ran into --max-turns or the length limit. A reply that is cut off shows in its own call.
    lost_reward: a limit stopped the agent before it could return its reward.
    release: to call once the rewards have seen the environment, which may then serve another episode.
    """

    messages: list[dict[str, Any]]
    reward: float | None = None
    environment: object | None = None
    tool_calls: int = 0
    tool_errors: int = 0
    truncated: bool = False
    lost_reward: bool = False
    release: Callable[[], None] | None = None


class Player(Protocol):
    """Created before the weights load. Both methods run on one event loop, on a thread that is not the model's.

    Many episodes play at once, so nothing may block that loop. Code that blocks belongs on a daemon thread, which
    does not hold up the exit if it hangs.
    """

    async def play(self, prompt: Prompt, conversation: Conversation) -> Outcome:
        """If it raises, the episode has failed. It is cancelled when it times out, or when the run ends."""

    async def close(self) -> None:
        """The run is over."""
