"""Conversations and their tokens, for a tokenizer with no model."""

from template_counts import TokenizerOnly, bundled_templates, scored_replies, tokenizer_for, turns

from isograd.data.records.formats import Formats
from isograd.data.tokenize.encoder import Encoder

__all__ = ["TokenizerOnly", "bundled", "encoder", "examples", "replies", "turns"]


def encoder(tokenizer, **template_options):
    return Encoder(TokenizerOnly(tokenizer), template_options=template_options)


def bundled(name, kind="byte-level", **template_options):
    """An encoder with one of TRL's templates."""
    return encoder(tokenizer_for(bundled_templates()[name], kind), **template_options)


def examples(encoder, messages, **more):
    """The sequences of the conversation's one example."""
    (example,) = encoder.examples(Formats("supervised").recognise({"messages": messages, **more}))
    return example.split()


def replies(encoder, examples):
    """The text of each scored reply."""
    decode = encoder.tokenizer.decode
    return [decode(context + reply).removeprefix(decode(context)) for context, reply in scored_replies(examples)]
