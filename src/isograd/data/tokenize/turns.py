"""A conversation as text: for each scored reply, the prompt that it has at inference, and what the model writes."""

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
    """Text that the model reads, and the reply that it then writes, up to and with its stop token."""

    context: str
    reply: str


class Dialect:
    """A template, with how its model marks reasoning and ends a reply."""

    def __init__(self, template: Template, markers: Markers, stops: Stops) -> None:
        self.template, self.markers, self.stops = template, markers, stops
        added = template.tokenizer.get_added_vocab()
        self.stop_tokens = any_of([token for token in added if added[token] in stops.ids and token.strip()])

    def split(self, message: Message) -> tuple[str, str]:
        """An assistant's reasoning, from its key or from the start of the content, and the rest of the content."""
        if reasoning := reasoning_of(message):
            return reasoning, message["content"]
        reasoning, found, answer = message["content"].rpartition(self.markers.end)
        if not found:
            return "", answer
        return reasoning.lstrip().removeprefix(self.markers.start).strip(), answer.lstrip("\n")

    def has_reasoning(self, reply: str, message: Message) -> bool:
        """Whether a reply's text holds its message's reasoning, if any, and not only an answer that repeats it."""
        reasoning, answer = (text.strip() for text in self.split(message))
        return not reasoning or reply.count(reasoning) > answer.count(reasoning)


class Conversation:
    """One record's messages under one template.

    A prompt is always the template's own text for the earlier messages. Only a reply is ever put together here, where
    the template renders a finished turn in a way that the model could not have written after that prompt.
    """

    def __init__(self, chat: Chat, dialect: Dialect) -> None:
        self.dialect, self._template, self._markers = dialect, dialect.template, dialect.markers
        self.messages = [dialect.template.adapt(message) for message in chat.messages]
        self.tools, self.options = chat.tools, chat.template_options
        self._start, self._prefill = chat.start, chat.prefill

    def render(self, messages: Sequence[Message], **keywords: Any) -> str:
        """These messages, with the record's tools and options."""
        return self._template.render(messages, self.tools, **self.options, **keywords)

    def prompt(self) -> str:
        """The text after which the model writes the next reply, or the rest of a prefilled one."""
        if self._prefill:
            return self.render(self.messages, continue_final_message=True)
        return self.render(self.messages, add_generation_prompt=True)

    @cached_property
    def scored(self) -> list[int]:
        """The indices of the replies to train on."""
        turns = enumerate(self.messages[self._start :], self._start)
        return [index for index, message in turns if message["role"] == "assistant" and message.get("weight", 1)]

    def sequences(self) -> list[list[Turn]]:
        """A turn for each scored reply. It joins the sequence before it if its prompt starts with all of that text."""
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
        """Runs of turns. The first of each has its whole prompt, and the others what they add to it.

        Rendering every prompt takes time in the square of the length. So in a long chat, what a turn adds is taken
        from a short excerpt, and a run of such turns is kept if it agrees with the full rendering.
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
        """What a turn adds to the scored turn before it. None if the template rewrites that one."""
        opening = self.messages[: self._first_reply]
        try:
            before = joined([self._turn(opening, self.messages[previous])])
            turn = self._turn(opening + self.messages[previous:index], self.messages[index])
        except InputError:
            return None
        return Turn(turn.context.removeprefix(before), turn.reply) if turn.context.startswith(before) else None

    def _verified(self, indices: list[int], turns: list[Turn]) -> list[list[Turn]]:
        """The run, if its 2nd, 4th, 8th, ... and last turns are as in the full rendering. Else each turn in full."""
        counts = {min(2**power, len(turns)) for power in range(1, len(turns).bit_length() + 1)} - {1}
        for count in sorted(counts):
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
        # With nothing before a reply there is no prompt to render, so its own header stands for one.
        prompt = self.render(earlier, add_generation_prompt=True) if earlier else self._header(earlier)
        return Turn(prompt, self._ended(self._reply(earlier, prompt, message), message))

    def _prefilled_turn(self, earlier: list[Message], message: Message) -> Turn:
        partial = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": self._prefill}
        prompt, text = self.render([*earlier, partial], continue_final_message=True), self.render([*earlier, message])
        if text.startswith(prompt):
            return Turn(prompt, self._ended(text.removeprefix(prompt), message))
        # The template has rewritten the content, so take only what it puts after that.
        trailer = self.render([*earlier, message | {"content": ANSWER}]).partition(ANSWER)[2]
        kept = self._prefill if prompt.endswith(self._prefill) else self._prefill.rstrip()
        return Turn(prompt, self._ended(message["content"].removeprefix(kept) + trailer, message))

    def _reply(self, earlier: list[Message], prompt: str, message: Message) -> str:
        """What the model writes after `prompt`. It may run on past the stop token, or lack one."""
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
            # With a mark for the reasoning, a template that has a place for it shows that place even for none.
            marked = self.render([*earlier, with_reasoning(message | {"content": answer}, REASONING)])
            if marked.startswith(prompt) and REASONING in marked:
                return marked.removeprefix(prompt).replace(REASONING, reasoning)
        return self._assembled(earlier, prompt, message)

    def _continues(self, text: str, prompt: str, message: Message) -> bool:
        """Whether a rendering is the prompt and then the reply, with its reasoning there once, and closed."""
        if not text.startswith(prompt):
            return False
        reply, content, markers = text.removeprefix(prompt), message["content"], self._markers
        if not self.dialect.has_reasoning(reply, message):
            return False
        if markers.end not in content:
            return markers.end in reply or not markers.is_open(prompt)
        starts = reply.count(markers.start) + markers.is_open(prompt)
        return reply.count(markers.end) <= content.count(markers.end) and starts <= max(content.count(markers.start), 1)

    def _rewrites_earlier_turns(self, text: str, prompt: str) -> bool:
        """Whether the two part before the generation header, which is the same as after the probe's question."""
        question = self._template.probe_question
        opened = self.render(question, add_generation_prompt=True)
        header = opened.removeprefix(shared_start(opened, self.render(question)))
        return prompt.endswith(header) and not text.startswith(prompt.removesuffix(header))

    def _assembled(self, earlier: list[Message], prompt: str, message: Message) -> str:
        """The reasoning, written so as to follow the prompt, and then the template's text for the rest of the turn."""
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
        """The text up to where a plain reply's content begins."""
        header, found, _ = self.render([*earlier, assistant(ANSWER)]).rpartition(ANSWER)
        require(found, "the chat template does not show an assistant's content. Give another with --chat-template")
        return header

    def _body(self, header: str, text: str) -> str:
        """What follows the header. A tool call may part from it a little earlier, though not inside a token."""
        shared = len(shared_start(header, text))
        if shared == len(header):
            return text[shared:]
        own_header = between(self._template.probe(assistant(ANSWER), **self.options), QUESTION, ANSWER)
        require(
            own_header.endswith(header[shared:]),
            "the chat template renders the earlier turns anew for this reply, so where the reply begins is unknown. "
            "Give another template with --chat-template, or give the record as input_ids and labels",
        )
        tokens = self._template.added_tokens.finditer(text)
        return text[next((token.start() for token in tokens if token.start() < shared < token.end()), shared) :]

    def _ended(self, reply: str, message: Message) -> str:
        """Cut after the stop token, or with one added. Stop tokens inside the message's own text are skipped."""
        stop_tokens, stops = self.dialect.stop_tokens, self.dialect.stops
        own = f"{reasoning_of(message)}{message['content']}{message.get('tool_calls', '')}"
        skipped = sum(bool(own[stop.end() :].strip()) for stop in stop_tokens.finditer(own))
        found = list(stop_tokens.finditer(reply))
        if len(found) > skipped:
            return reply[: found[skipped].end()]
        return reply + (stops.after_call if message.get("tool_calls") else stops.after_text)


def joined(turns: Sequence[Turn]) -> str:
    """The text of these turns."""
    return "".join(context + reply for context, reply in turns)
