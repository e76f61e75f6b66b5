"""Find the tokens that end a reply. Training, the sampler and the export all take them from here."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isograd.templates.template import (
    ANSWER,
    ARGUMENT,
    FOLLOW_UP,
    PROBE_RESULT,
    PROBE_TOOLS,
    QUESTION,
    REASONING,
    RESULT,
    Template,
    after,
    assistant,
    between,
    probe_calls,
    shared_start,
    user,
)

_CALL = probe_calls({"key": ARGUMENT})


@dataclass(frozen=True)
class Stops:
    """Says where sampling stops.

    ids: every token that ends a reply.
    after_text, after_call: what to append to a plain reply or a tool call that the template ends in no such token.
    """

    ids: tuple[int, ...]
    after_text: str = ""
    after_call: str = ""


def find_stops(tokenizer: Any, *configs: Any) -> Stops:
    """Return the end tokens that the configs and the tokenizer name, and those with which the template ends a reply.

    A token that the template also puts in the middle of a reply is left out. The tokenizer may be None.
    """
    named = [getattr(source, "eos_token_id", None) for source in (*configs, tokenizer)]
    declared = list(dict.fromkeys(int(token) for ids in named if ids is not None for token in np.atleast_1d(ids)))
    if not getattr(tokenizer, "chat_template", None):
        return Stops(tuple(declared))

    template, added = Template(tokenizer), tokenizer.get_added_vocab()
    stops = [token for token, token_id in added.items() if token_id in declared]
    reasoning_reply = template.probe(assistant(ANSWER, REASONING))
    inside = template.added_tokens_in(template.lead_in + between(reasoning_reply, REASONING, ANSWER))

    after_text = _text_ending(template, stops, inside) or tokenizer.eos_token or "".join(stops[:1])
    text_stop = template.added_tokens_in(after_text)[-1:]
    after_call = _call_ending(template, [*stops, *text_stop], inside) or after_text
    call_stop = template.added_tokens_in(after_call)[-1:]

    middle = {added[token] for token in inside}
    ids = [token for token in declared if token not in middle] + [added[token] for token in text_stop + call_stop]
    return Stops(tuple(dict.fromkeys(ids)), after_text, after_call)


def save_generation_config(model: Any, tokenizer: Any, folder: Path) -> None:
    """Save a model's generation config beside its export, so that `generate` stops at the tokens of `find_stops`."""
    if getattr(model, "generation_config", None) is None:
        return
    config = copy.deepcopy(model.generation_config)
    ids = list(find_stops(tokenizer, config, model.config.get_text_config()).ids)
    if ids and [config.eos_token_id] != ids:
        config.eos_token_id = ids
    config.to_json_file(folder / "generation_config.json")


def _text_ending(template: Template, stops: list[str], inside: list[str]) -> str:
    """Return the token that ends a plain reply. If only the next turn brings that token, include the text before it."""
    trailer = after(template.probe(assistant(ANSWER)), ANSWER)
    gap = between(template.probe(assistant(ANSWER), user(FOLLOW_UP), add_generation_prompt=True), ANSWER, FOLLOW_UP)

    # Prefer the tokens that also end a turn in mid-conversation. Any token after those closes the whole text.
    closers = template.added_tokens_in(shared_start(trailer, gap)) or template.added_tokens_in(trailer)
    if closers:
        # Among several, prefer a token that the model's config names, and then one that ends other kinds of turn too.
        user_closers = template.added_tokens_in(after(template.probe(), QUESTION))
        call_closers = template.added_tokens_in(after(template.probe(_CALL, tools=PROBE_TOOLS), ARGUMENT))
        return min(
            (token for token in closers if token not in inside),
            key=lambda token: (token not in stops, token not in call_closers, token not in user_closers),
            default="",
        )

    opener = template.added_tokens.search(gap)
    if opener is None or opener.group() in inside:
        return ""
    return gap[: opener.end()].removeprefix(trailer)


def _call_ending(template: Template, stops: list[str], inside: list[str]) -> str:
    """Return the text that ends a tool call, or "" if a call ends as a plain reply does."""
    trailer = after(template.probe(_CALL, tools=PROBE_TOOLS), ARGUMENT)
    closers = template.added_tokens_in(trailer)
    if not trailer or any(token in stops for token in closers):
        return ""

    two_calls = template.probe(probe_calls({"key": FOLLOW_UP}, {"key": ARGUMENT}), tools=PROBE_TOOLS)
    inside = inside + template.added_tokens_in(between(two_calls, FOLLOW_UP, ARGUMENT))
    answered = template.probe(_CALL, PROBE_RESULT, tools=PROBE_TOOLS, add_generation_prompt=True)
    gap = between(answered, ARGUMENT, RESULT)
    following = gap.removeprefix(trailer) if gap.startswith(trailer) else ""
    opener = template.added_tokens.match(following, len(following) - len(following.lstrip()))
    turns_are_closed = bool(template.added_tokens_in(after(template.probe(assistant(ANSWER)), ANSWER)))

    if opener and opener.group() not in inside and (opener.group() in stops or not turns_are_closed):
        return following[: opener.end()]
    if any(token in stops for token in template.added_tokens_in(gap)):
        return ""
    if closers and closers[-1] not in inside and trailer.rstrip().endswith(closers[-1]):
        return closers[-1]
    return ""
