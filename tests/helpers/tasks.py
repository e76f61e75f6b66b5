"""A tiny model with tools in its template, whose replies a test writes in place of the sampler."""

import json

import calculator
import tiny

from isograd.sampling.generator import LocalGenerator
from isograd.sampling.settings import Sample

END = "<|end|>"


def save_model(folder):
    tokenizer = calculator.tokenizer()
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def script(monkeypatch, reply_to):
    """Make the policy write `reply_to(prompt's text, member of its group)`."""
    tokenizer = calculator.tokenizer()

    async def generate(self, prompt, settings, seed, images=()):
        ids = tokenizer.encode(reply_to(tokenizer.decode([id for id in prompt if id >= 0]), seed[4]) + END)
        return Sample(ids, [-1.0] * len(ids), True, images={x.key: x for x in images}, excluded=settings.excluded)

    monkeypatch.setattr(LocalGenerator, "generate", generate)


def calls_then_done(text):
    """A policy that makes these calls, and then ends."""
    return lambda prompt, member: "Done." if "<|start|>tool\n" in prompt else text


def tool_results(row):
    return [message["content"] for message in row["messages"] if message["role"] == "tool"]
