"""Tokenise a conversation under any chat template, and check three rules for each record.

1. A scored reply follows the same ids that it follows at inference (`turns`, `seams`).
2. A scored reply ends in a token on which sampling stops, and holds no earlier one (`templates.stops`).
3. Nothing that the model should read or learn is left out (`omissions`).
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from isograd.core.errors import InputError, notify
from isograd.data.records.contents import Chat
from isograd.data.records.tracking import how_to_ignore
from isograd.data.tokenize.omissions import Omissions
from isograd.data.tokenize.seams import encode, encode_turns
from isograd.data.tokenize.turns import ChatRenderer, Dialect, joined
from isograd.sequences.example import Example
from isograd.templates.reasoning import find_markers
from isograd.templates.stops import Stops
from isograd.templates.template import ANSWER, REASONING, THINKING_ON, Template, assistant, thinking_switched_off


class FaultHandler(NamedTuple):
    """Holds the callbacks for what is found in a record. A fault breaks one of the three rules; a notice does not."""

    notice: Callable[[str], None]
    fault: Callable[[str], None]


# Text from outside a data set, such as a sampled episode, gets only notices: what a model wrote cannot be rejected.
NOTICES = FaultHandler(notify, notify)


class ChatEncoder:
    """Tokenises conversations for one chat template, whose model stops sampling at `stops`."""

    def __init__(self, template: Template, stops: Stops) -> None:
        self._tokenizer, self._stop_ids = template.tokenizer, frozenset(stops.ids)
        self._dialect = Dialect(template, find_markers(template), stops)
        self._omissions = Omissions()

    def thinking_options(self, chats: Sequence[Chat]) -> Mapping[str, Any]:
        """Return the template option that makes room for the scored reasoning of a record's chats, if they need one.

        Return no option if the run or the record has switched thinking off, since the user has then chosen.
        """
        options = {**self._dialect.template.options, **chats[0].template_options}
        if not self._thinking_switch or thinking_switched_off(options):
            return {}
        conversations = [ChatRenderer(chat, self._dialect) for chat in chats]
        replies = [conversation.messages[index] for conversation in conversations for index in conversation.scored]
        return self._thinking_switch if any(self._dialect.split(reply)[0] for reply in replies) else {}

    @cached_property
    def _thinking_switch(self) -> Mapping[str, Any]:
        """Return the option that makes room for reasoning. It is empty if none is needed, or if none works."""
        template = self._dialect.template
        message = assistant(ANSWER, REASONING)
        switches = [{name: value} for name, value in THINKING_ON.items() if name in template.variables]
        for options in [{}, *switches]:
            probe = Chat([*template.probe_question, message], template_options=options)
            with suppress(InputError):
                if REASONING in ChatRenderer(probe, self._dialect).sequences()[0][0].reply:
                    return options
        return {}

    def example(self, chat: Chat, report: FaultHandler) -> Example:
        """Return an example that scores each assistant turn from `chat.start` on once, unless its weight is 0.

        The example is one sequence, unless the template rewrites earlier turns, for example to drop old reasoning.
        """
        conversation = self._conversation(chat, report)
        if not conversation.scored:
            ids = encode(self._tokenizer, conversation.render(conversation.messages))
            return Example.from_completion(ids, [])

        sequences = conversation.sequences()
        texts = [joined(turns) for turns in sequences]
        reply_texts = [turn.reply for turns in sequences for turn in turns]
        replies = dict(zip(conversation.scored, reply_texts, strict=True))
        if chat.prefill and chat.start in replies:
            replies[chat.start] = texts[0]  # part of that message is in the prompt
        encoded = [sequence for turns in sequences for sequence in encode_turns(self._tokenizer, turns)]
        parts = [Example.from_labels(ids, labels) for ids, labels in encoded]
        self._check_omissions(conversation, texts, replies, report)
        self._check_stops(parts, len(replies), report)
        return parts[0] if len(parts) == 1 else Example.join(parts)

    def prompt(self, chat: Chat, report: FaultHandler) -> str:
        """Return the text after which the model writes its reply."""
        conversation = self._conversation(chat, report)
        text = conversation.prompt()
        self._check_omissions(conversation, [text], {}, report)
        return text

    def whole(self, chat: Chat, report: FaultHandler) -> str:
        """Return the text of the finished conversation, as a reward model reads it."""
        conversation = self._conversation(chat, report)
        text = conversation.render(conversation.messages)
        self._check_omissions(conversation, [text], {}, report)
        return text

    def _conversation(self, chat: Chat, report: FaultHandler) -> ChatRenderer:
        if chat.template_options:
            for name in self._dialect.template.unread(chat.template_options):
                report.fault(
                    f"the chat template never reads {name}, which is set in chat_template_kwargs. Give one that does "
                    f"with --chat-template. {how_to_ignore('chat_template_kwargs')}"
                )
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            contents = "".join(message["content"] for message in chat.messages)
            if self._dialect.template.added_tokens.search(contents):
                report.fault(
                    "a message spells out special tokens. They would be trained as those tokens, but at inference this "
                    "tokenizer reads them as text (sanitize_control_tokens). Remove them from the record"
                )
        return ChatRenderer(chat, self._dialect)

    def _check_omissions(
        self, conversation: ChatRenderer, texts: Sequence[str], replies: Mapping[int, str], report: FaultHandler
    ) -> None:
        for omission in self._omissions.find(conversation, texts, replies):
            say = report.fault if omission.is_fault else report.notice
            say(omission.text)

    def _check_stops(self, examples: list[Example], replies: int, report: FaultHandler) -> None:
        """Check in the ids themselves that each reply holds exactly one stop token, at its end."""
        stops, unended = 0, False
        for example in examples:
            is_stop = [token in self._stop_ids for token in example.targets.tolist()]
            # A reply ends where the next scored position is not adjacent.
            is_last = [after != before + 1 for before, after in pairwise([*example.positions.tolist(), -1])]
            stops += sum(is_stop)
            unended |= any(last and not stop for last, stop in zip(is_last, is_stop, strict=True))
        if unended:
            report.fault(
                "a reply ends in no token on which sampling stops, so the model will not learn to stop. Give the "
                "tokenizer an eos_token, or give a template that ends a turn in a special token with --chat-template"
            )
        elif stops > replies:
            report.fault(
                "a reply holds a stop token before its end, so the model will never write what follows it. Remove "
                "that token from its text, or give the message the weight 0"
            )
