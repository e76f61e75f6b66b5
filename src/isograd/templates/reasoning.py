"""Find how a model marks its reasoning, and turn a sampled reply into the text that a user would see."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from isograd.templates.template import (
    ANSWER,
    FOLLOW_UP,
    REASONING,
    Template,
    any_of,
    assistant,
    between,
    shared_start,
    user,
)


class Markers(NamedTuple):
    """Holds the texts that open and close a model's reasoning, with the white space that goes with them."""

    opening: str
    closing: str

    @property
    def start(self) -> str:
        """Return the opening marker without its white space."""
        return self.opening.strip()

    @property
    def end(self) -> str:
        """Return the closing marker without its white space."""
        return self.closing.strip()

    def is_open(self, text: str) -> bool:
        """Return whether a prompt ends in the opening marker, so that the model reasons from its first token."""
        return text.rstrip().endswith(self.start)

    def is_closed(self, text: str) -> bool:
        """Return whether a prompt ends in the closing marker, which leaves the model no room to reason."""
        return text.rstrip().endswith(self.end)


THINK = Markers("<think>\n", "\n</think>\n\n")
# These common markers serve for a template that renders no reasoning, and so does not show its own.
_CONVENTIONS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),
    Markers("<|channel>thought\n", "\n<channel|>"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("◁think▷", "◁/think▷"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    Markers("<|begin_of_thought|>\n\n", "\n\n<|end_of_thought|>\n\n"),
    Markers("<thought>\n", "\n</thought>\n\n"),
)


def find_markers(template: Template) -> Markers:
    """Return the markers that a template renders, or else a pair from its code or vocabulary, or else `<think>`."""
    if rendered := _rendered_markers(template):
        return rendered
    for names in (template.source, template.tokenizer.get_added_vocab()):
        for known in _CONVENTIONS:
            if known.end in names:
                return known
    return THINK


def _rendered_markers(template: Template) -> Markers | None:
    text = template.probe(assistant(ANSWER, REASONING))
    before, closing = text.partition(REASONING)[0], between(text, REASONING, ANSWER)
    if not closing.strip():
        return None
    for known in _CONVENTIONS:
        end = re.search(rf"\s*{re.escape(known.end)}\s*", closing)
        if end and known.start in before:
            return Markers(before[before.rindex(known.start) :], end.group())

    # The opening is what the model writes before its reasoning, or else what the generation prompt ends in.
    prompt = template.probe(add_generation_prompt=True)
    shared = shared_start(prompt, before)
    tokens = template.added_tokens_in(before)
    from_last_token = before[before.rindex(tokens[-1]) :] if tokens else ""
    openings = [before.removeprefix(shared), prompt.removeprefix(shared), from_last_token]
    return next((Markers(opening, closing) for opening in openings if opening.strip()), None)


def _closes_a_tag(stop_string: str, text: str) -> bool:
    """Return whether a stop string such as "</answer>" closes a tag in the text, where a reward will look for it."""
    closing = re.fullmatch(r"\s*</(\w+)>\s*", stop_string)
    return closing is not None and f"<{closing[1]}" in text


class ReplyText(NamedTuple):
    """Holds a sampled reply's whole text, with any reasoning between its markers, and also its answer alone."""

    text: str
    answer: str


class ReplyReader:
    """Turns sampled ids into text."""

    def __init__(self, template: Template) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self.markers = find_markers(template)
        # Some models put their reasoning in a separate message, whose headers a user would not see.
        self._reasons_in_own_message = len(template.added_tokens_in(self.markers.closing)) > 2
        self._pairs = [*_CONVENTIONS, self.markers]

    def ends_in_reasoning(self, prompt: str, prefill: str = "") -> bool:
        """Return whether the model's first token after a prompt is reasoning. The prompt may end in a `prefill`."""
        return any(pair.is_open(prompt) or prefill.rfind(pair.start) > prefill.rfind(pair.end) for pair in self._pairs)

    def read(
        self, ids: Sequence[int], stop_ids: Collection[int], stop_strings: Sequence[str], in_reasoning: bool
    ) -> ReplyText:
        """Decode a reply without the token or string that stopped it. Unclosed reasoning leaves an empty answer."""
        if ids and ids[-1] in stop_ids:
            ids = ids[:-1]
        text = self._tokenizer.decode(ids)
        if stop := any_of(stop_strings).search(text):
            text = text[: stop.end() if _closes_a_tag(stop.group(), text) else stop.start()]
        if self._reasons_in_own_message:
            text = self._with_think_tags(text)
        if self._template.added_tokens_in(self._template.lead_in) and self.markers.end not in self._template.lead_in:
            text = text.removeprefix(self._template.lead_in)
        text = self._framing.sub("", text)
        return ReplyText(text, self._answer(text, in_reasoning))

    def reasoning(self, reply: ReplyText) -> str:
        """Return all of a reply that is not its answer, without the reasoning markers."""
        before, _, after = reply.text.rpartition(reply.answer) if reply.answer else (reply.text, "", "")
        markers = any_of([marker for pair in self._pairs for marker in (pair.start, pair.end)])
        return markers.sub("", before + after).strip()

    def _with_think_tags(self, text: str) -> str:
        if not text.startswith(self.markers.opening):
            return text
        reasoning = text.removeprefix(self.markers.opening)
        if self.markers.closing in reasoning:
            return THINK.opening + reasoning.replace(self.markers.closing, THINK.closing, 1)
        message_end = self._template.added_tokens_in(self.markers.closing)[0]  # as before a tool call
        return THINK.opening + reasoning.replace(message_end, THINK.closing, 1)

    def _answer(self, text: str, in_reasoning: bool) -> str:
        ends = list(any_of([pair.end for pair in self._pairs]).finditer(text))
        if in_reasoning and not ends:
            return ""
        answer = text[ends[-1].end() :] if ends else text
        return any_of([pair.start for pair in self._pairs]).split(answer)[0]

    @cached_property
    def _framing(self) -> re.Pattern[str]:
        """Return a pattern for the special tokens that frame a text or a turn. Others stay: they may separate texts."""
        template, tokenizer = self._template, self._tokenizer
        turns = template.probe(assistant(ANSWER), user(FOLLOW_UP), add_generation_prompt=True)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        framing = special.intersection(template.added_tokens_in(turns))
        framing |= {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token} - {None}
        for pair in [THINK] if self._reasons_in_own_message else self._pairs:
            framing -= set(template.added_tokens_in(pair.opening + pair.closing))
        spellings = [tokenizer.decode(tokenizer.convert_tokens_to_ids([token])) for token in framing]
        return any_of([spelling for spelling in spellings if spelling])
