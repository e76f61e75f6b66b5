"""Every chat template that TRL bundles, through an episode with tools: is each prompt that of inference?

A scripted model writes what SFT would teach it: a call, two calls, an answer, and an answer to a follow-up. One tool
spells out every added token. The judge of the prompts is stock `apply_chat_template`.
"""

import argparse
import asyncio
import warnings
from collections import defaultdict
from itertools import pairwise
from typing import Any

from template_counts import (
    CONVERSATIONS,
    KINDS,
    Record,
    TokenizerOnly,
    bundled_templates,
    scored_replies,
    tokenizer_for,
    turns,
)

from isograd import InputError, Notice
from isograd.data.records.formats import Formats
from isograd.data.tokenize.encoder import Encoder
from isograd.endpoint.conversation import Conversation, check_tool_support
from isograd.sampling.settings import Sample, Sampling

TOOLS = CONVERSATIONS["tool call"]["tools"]
RESULT = "Half past six"


class Taught:
    """Stands for a model that has learnt to answer `messages` with their last."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.messages = encoder, []

    async def generate(self, prompt: list[int], settings: Sampling, seed: Any, images: Any = ()) -> Sample:
        """The ids that SFT scores."""
        prompt = [turn | {"content": RESULT} if turn["role"] == "tool" else turn for turn in self.messages[:-1]]
        record = {"prompt": prompt, "completion": self.messages[-1:], "tools": TOOLS}
        _, ids = scored_replies(self.encoder.examples(Formats("supervised").recognise(record)))[-1]
        return Sample(ids, [0.0] * len(ids), stopped=True)


def calling(*ports: str) -> Record:
    """An assistant's message that asks for the tides of these ports."""
    functions = [{"name": "get_tide", "arguments": {"port": port}} for port in ports]
    calls = [{"id": f"abc123xy{i}", "type": "function", "function": one} for i, one in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def functions_of(message: Record) -> list[Record]:
    """The name and arguments of each call."""
    return [call["function"] for call in message.get("tool_calls", ())]


async def play(encoder: Encoder, result: str, reasoning: bool) -> tuple[Conversation, list[list[Record]], list[str]]:
    """The conversation, the messages of each call, and what was parsed wrongly."""
    model, template = Taught(encoder), encoder.template
    conversation = Conversation(encoder, model, Sampling(), (0,))
    takes_two = "Wick" in template.probe(calling("Mull", "Wick"), tools=TOOLS)
    script = [calling("Oban"), calling(*["Mull", "Wick"][: 1 + takes_two]), *turns("", "Now.", "", "Yes.")[1::2]]
    messages, histories, wrong = turns("When is high water?"), [], []
    for number, intended in enumerate(script):
        model.messages = [*messages, intended | ({"reasoning_content": f"Thought {number}."} if reasoning else {})]
        histories.append(messages)
        reply = (await conversation.reply(messages, TOOLS)).message
        if functions_of(reply) != functions_of(intended) or not reply["content"].strip().endswith(intended["content"]):
            wrong.append(f"reply {number} is read as {reply}")
        results = [
            {"role": "tool", "name": "get_tide", "tool_call_id": call["id"], "content": result}
            for call in reply.get("tool_calls", ())
        ]
        messages = [*messages, reply, *(results or turns("Sure?"))]
    return conversation, histories, wrong


def judge(encoder: Encoder, reasoning: bool) -> tuple[str, str]:
    """One of refused, wrong, branches and one sequence, with the reason."""
    tokenizer, template = encoder.tokenizer, encoder.template
    added = tokenizer.get_added_vocab()
    with warnings.catch_warnings(action="ignore", category=Notice):
        try:
            check_tool_support(encoder)
        except InputError as error:
            return "refused", str(error).split(",")[0]
        conversation, histories, wrong = asyncio.run(play(encoder, RESULT, reasoning))
        forged, _, _ = asyncio.run(play(encoder, " ".join(added), reasoning))

    for number, (call, other, messages) in enumerate(zip(conversation.calls, forged.calls, histories, strict=True)):
        adapted = [template.adapt(message) for message in messages]
        stock = tokenizer.encode(template.render(adapted, TOOLS, add_generation_prompt=True), add_special_tokens=False)
        # White space between a reply's parts is the model's own.
        if "".join(tokenizer.decode(call.prompt_ids).split()) != "".join(tokenizer.decode(stock).split()):
            wrong.append(f"prompt {number} is {tokenizer.decode(call.prompt_ids)[-300:]!r}")
        controls = [[token for token in one.prompt_ids if token in added.values()] for one in (call, other)]
        if controls[0] != controls[1]:
            wrong.append(f"a tool forges a token in prompt {number}")
    if wrong:
        return "wrong", wrong[0]
    written = [(one.prompt_ids + one.sample.tokens, other.prompt_ids) for one, other in pairwise(conversation.calls)]
    branches = [number for number, (ids, prompt) in enumerate(written, 1) if prompt[: len(ids)] != ids]
    return ("branches", f"at calls {branches}") if branches else ("one sequence", "")


def main() -> None:
    """Print the counts, and the templates behind each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0], help="of tokenizer")
    kind = parser.parse_args().kind
    encoders = {name: Encoder(TokenizerOnly(tokenizer_for(text, kind))) for name, text in bundled_templates().items()}
    for reasoning in (False, True):
        names = defaultdict(list)
        for name, encoder in encoders.items():
            names[judge(encoder, reasoning)].append(name)
        print("With reasoning:" if reasoning else "Without reasoning:")
        for (verdict, reason), members in sorted(names.items()):
            print(f"{len(members):5} {verdict} {reason}: {' '.join(members)}")


if __name__ == "__main__":
    main()
