"""Render a conversation as text: the prompt that each scored reply has at inference, and the reply itself."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from isograd.core.errors import InputError, require
from isograd.data.records.contents import Chat
from isograd.templates.reasoning import Markers
from isograd.templates.stops import Stops
from isograd.templates.template import (
    ANSWER,
    QUESTION,
    REASONING,
    Message,
    Template,
    any_of,
    assistant,
    between,
    reasoning_of,
    shared_start,
    with_reasoning,
)

# Up to this many messages, the prompt of every reply is rendered in full.
_SHORT_CHAT = 32


class Turn(NamedTuple):
    """Holds text that the model reads, and the reply that it then writes, including the reply's stop token."""

    context: str
    reply: str


class Dialect:
    """Holds a chat template together with how its model marks reasoning and ends a reply."""

    def __init__(self, template: Template, markers: Markers, stops: Stops) -> None:
        self.template, self.markers, self.stops = template, markers, stops
        added = template.tokenizer.get_added_vocab()
        self.stop_tokens = any_of([token for token in added if added[token] in stops.ids and token.strip()])

    def split(self, message: Message) -> tuple[str, str]:
        """Return a message's reasoning, from its key or from the start of its content, and the rest of its content."""
        if reasoning := reasoning_of(message):
            return reasoning, message["content"]
        reasoning, found, answer = message["content"].rpartition(self.markers.end)
        if not found:
            return "", answer
        return reasoning.lstrip().removeprefix(self.markers.start).strip(), answer.lstrip("\n")

    def has_reasoning(self, reply: str, message: Message) -> bool:
        """Return whether a reply holds its message's reasoning, if any, and not only an answer that repeats it."""
        reasoning, answer = (text.strip() for text in self.split(message))
        return not reasoning or reply.count(reasoning) > answer.count(reasoning)


class ChatRenderer:
    """Renders one record's messages with one chat template.

    A prompt is always the template's own text for the earlier messages. Only a reply is ever assembled here, and only
    if the template renders a finished turn in a way that the model could not have written after that prompt.
    """

    def __init__(self, chat: Chat, dialect: Dialect) -> None:
        self.dialect, self._template, self._markers = dialect, dialect.template, dialect.markers
        self.messages = [dialect.template.adapt(message) for message in chat.messages]
        self.tools, self.options = chat.tools, chat.template_options
        self._start, self._prefill = chat.start, chat.prefill

    def render(self, messages: Sequence[Message], **keywords: Any) -> str:
        """Render messages with the record's tools and template options."""
        return self._template.render(messages, self.tools, **self.options, **keywords)

    def prompt(self) -> str:
        """Return the text after which the model writes the next reply, or the rest of a prefilled one."""
        if self._prefill:
            return self.render(self.messages, continue_final_message=True)
        return self.render(self.messages, add_generation_prompt=True)

    @cached_property
    def scored(self) -> list[int]:
        """Return the indices of the replies to train on."""
        turns = enumerate(self.messages[self._start :], self._start)
        return [index for index, message in turns if message["role"] == "assistant" and message.get("weight", 1)]

    def sequences(self) -> list[list[Turn]]:
        """Group the scored turns into sequences. A turn extends a sequence if its prompt starts with all of it."""
        sequences: list[list[Turn]] = []
        text = ""
        for first, *rest in self._stretches():
            if sequences and first.context.startswith(text):
                sequences[-1] += [Turn(first.context.removeprefix(text), first.reply), *rest]
            else:
                sequences.append([first, *rest])
            text = joined([first, *rest])
        return sequences

    def _stretches(self) -> Iterator[list[Turn]]:
        """Yield stretches of turns. The first turn of each has its whole prompt, and the others only what they add.

        Rendering every prompt takes quadratic time. So in a long chat, what a turn adds is rendered from a short
        excerpt, and a stretch of such turns is kept if it agrees with the full rendering.
        """
        if len(self.messages) <= _SHORT_CHAT or not self.scored:
            yield from ([self._full_turn(index)] for index in self.scored)
            return
        indices, turns = self.scored[:1], [self._full_turn(self.scored[0])]
        for previous, index in pairwise(self.scored):
            if addition := self._addition(previous, index):
                indices.append(index)
                turns.append(addition)
            else:
                yield from self._verified(indices, turns)
                indices, turns = [index], [self._full_turn(index)]
        yield from self._verified(indices, turns)

    def _addition(self, previous: int, index: int) -> Turn | None:
        """Return what a turn adds to the scored turn before it, or None if the template rewrites that earlier turn."""
        opening = self.messages[: self._first_reply]
        try:
            before = joined([self._turn(opening, self.messages[previous])])
            turn = self._turn(opening + self.messages[previous:index], self.messages[index])
        except InputError:
            return None
        return Turn(turn.context.removeprefix(before), turn.reply) if turn.context.startswith(before) else None

    def _verified(self, indices: list[int], turns: list[Turn]) -> list[list[Turn]]:
        """Check a stretch's 2nd, 4th, 8th, ... and last turns. If one is wrong, render each of its turns in full."""
        count = 1
        while count < len(turns):
            count = min(2 * count, len(turns))
            full = self._full_turn(indices[count - 1])
            if full.reply != turns[count - 1].reply or joined([full]) != joined(turns[:count]):
                return [[self._full_turn(index)] for index in indices]
        return [turns]

    @cached_property
    def _first_reply(self) -> int:
        return next(index for index, message in enumerate(self.messages) if message["role"] == "assistant")

    def _full_turn(self, index: int) -> Turn:
        if self._prefill and index == self._start:
            return self._prefilled_turn(self.messages[:index], self.messages[index])
        return self._turn(self.messages[:index], self.messages[index])

    def _turn(self, earlier: list[Message], message: Message) -> Turn:
        # A reply with no message before it has no prompt to render, so the reply's own header serves as its prompt.
        prompt = self.render(earlier, add_generation_prompt=True) if earlier else self._header(earlier)
        return Turn(prompt, self._ended(self._reply(earlier, prompt, message), message))

    def _prefilled_turn(self, earlier: list[Message], message: Message) -> Turn:
        partial = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": self._prefill}
        prompt = self.render([*earlier, partial], continue_final_message=True)
        text = self.render([*earlier, message])
        if text.startswith(prompt):
            return Turn(prompt, self._ended(text.removeprefix(prompt), message))
        # The template has rewritten the content, so take from it only what it puts after the content.
        trailer = self.render([*earlier, message | {"content": ANSWER}]).partition(ANSWER)[2]
        kept = self._prefill if prompt.endswith(self._prefill) else self._prefill.rstrip()
        return Turn(prompt, self._ended(message["content"].removeprefix(kept) + trailer, message))

    def _reply(self, earlier: list[Message], prompt: str, message: Message) -> str:
        """Return what the model writes after `prompt`. The text may run on past its stop token, or lack one."""
        text = self.render([*earlier, message])
        if self._continues(text, prompt, message):
            return text.removeprefix(prompt)

        if not text.startswith(prompt) and self._rewrites_earlier_turns(text, prompt):
            earlier = self._template.probe_question
            prompt, text = self.render(earlier, add_generation_prompt=True), self.render([*earlier, message])
            if self._continues(text, prompt, message):
                return text.removeprefix(prompt)

        reasoning, answer = self.dialect.split(message)
        if reasoning or self._markers.is_open(prompt):
            # Render a mark as the reasoning, so that the template shows its place even if the reasoning is empty.
            marked = self.render([*earlier, with_reasoning(message | {"content": answer}, REASONING)])
            if marked.startswith(prompt) and REASONING in marked:
                return marked.removeprefix(prompt).replace(REASONING, reasoning)
        return self._assembled(earlier, prompt, message)

    def _continues(self, text: str, prompt: str, message: Message) -> bool:
        """Return whether a rendering is the prompt and then the reply, whose reasoning appears once and is closed."""
        if not text.startswith(prompt):
            return False
        reply, content, markers = text.removeprefix(prompt), message["content"], self._markers
        if not self.dialect.has_reasoning(reply, message):
            return False
        if markers.end not in content:
            return markers.end in reply or not markers.is_open(prompt)
        starts = reply.count(markers.start) + (1 if markers.is_open(prompt) else 0)
        return reply.count(markers.end) <= content.count(markers.end) and starts <= max(content.count(markers.start), 1)

    def _rewrites_earlier_turns(self, text: str, prompt: str) -> bool:
        """Return whether `text` and `prompt` differ before the generation header, as the probe question shows it."""
        question = self._template.probe_question
        opened = self.render(question, add_generation_prompt=True)
        header = opened.removeprefix(shared_start(opened, self.render(question)))
        return prompt.endswith(header) and not text.startswith(prompt.removesuffix(header))

    def _assembled(self, earlier: list[Message], prompt: str, message: Message) -> str:
        """Assemble a reply: its reasoning, written to follow the prompt, then the template's text for the rest."""
        reasoning, answer = self.dialect.split(message)
        header = self._header(earlier)
        lead_in = header.removeprefix(prompt) if header.startswith(prompt) else ""
        body = self._body(header, self.render([*earlier, with_reasoning(message | {"content": answer}, "")]))

        markers, content = self._markers, message["content"]
        if content == answer:
            block = markers.opening + reasoning.strip() + markers.closing
        else:
            block = content.removesuffix(answer)  # as the record has it
        if markers.is_open(prompt + lead_in):
            opened = (prompt + lead_in).rpartition(markers.start)[2]
            return lead_in + block.lstrip().removeprefix(markers.start).removeprefix(opened) + body
        if reasoning.strip() and not markers.is_closed(prompt + lead_in):
            return lead_in + block + body
        return lead_in + body

    def _header(self, earlier: list[Message]) -> str:
        """Return the rendering of the earlier messages, up to where the content of a plain reply would begin."""
        header, found, _ = self.render([*earlier, assistant(ANSWER)]).rpartition(ANSWER)
        require(found, "the chat template does not show an assistant's content. Give another with --chat-template")
        return header

    def _body(self, header: str, text: str) -> str:
        """Return what follows the header. A tool call may differ from it a little earlier, but not within a token."""
        shared = len(shared_start(header, text))
        if shared == len(header):
            return text[shared:]
        own_header = between(self._template.probe(assistant(ANSWER), **self.options), QUESTION, ANSWER)
        require(
            own_header.endswith(header[shared:]),
            "the chat template renders the earlier turns anew for this reply, so where the reply begins is unknown. "
            "Give another template with --chat-template, or give the record as input_ids and labels",
        )
        for token in self._template.added_tokens.finditer(text):
            if token.start() < shared < token.end():
                return text[token.start() :]
        return text[shared:]

    def _ended(self, reply: str, message: Message) -> str:
        """Cut a reply after its stop token, or append one. Skip stop tokens inside the message's own text."""
        stop_tokens, stops = self.dialect.stop_tokens, self.dialect.stops
        own = f"{reasoning_of(message)}{message['content']}{message.get('tool_calls', '')}"
        skipped = sum(1 for stop in stop_tokens.finditer(own) if own[stop.end() :].strip())
        found = list(stop_tokens.finditer(reply))
        if len(found) > skipped:
            return reply[: found[skipped].end()]
        return reply + (stops.after_call if message.get("tool_calls") else stops.after_text)


def joined(turns: Sequence[Turn]) -> str:
    """Return the text of the given turns, one after another."""
    return "".join(context + reply for context, reply in turns)
