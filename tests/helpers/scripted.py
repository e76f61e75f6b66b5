"""A generator that writes what it is told to, and conversations over it."""

import asyncio

from isograd.endpoint.conversation import Conversation
from isograd.sampling.settings import Sample, Sampling


class Scripted:
    """Each reply is a text, a list of ids, or a function of the prompt's text that gives one of those."""

    def __init__(self, tokenizer, *replies):
        self.tokenizer, self.replies, self.seeds, self.settings = tokenizer, list(replies), [], []

    async def generate(self, prompt, settings, seed, images=()):
        self.seeds.append(seed)
        self.settings.append(settings)
        reply = self.replies.pop(0)
        reply = reply(self.tokenizer.decode(prompt)) if callable(reply) else reply
        ids = self.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        ids = ids[: settings.max_new_tokens]
        await asyncio.sleep(0)
        text = self.tokenizer.decode(ids)
        return Sample(ids, [-1.0] * len(ids), ids[-1] in settings.stop_tokens or text.endswith(settings.stop_strings))


def conversation(encoder, *replies, max_turns=None, **settings):
    return Conversation(encoder, Scripted(encoder.tokenizer, *replies), Sampling(**settings), (1, 2), max_turns)
