"""Start to tokenise a run's data, and wait for all of it only where a decision before the first step needs that."""

from isograd.rollout.source import BatchSource
from isograd.train.inputs import Inputs
from isograd.train.schedule import Schedule


def tokenise(inputs: Inputs, source: BatchSource, schedule: Schedule, checks_all: bool) -> None:
    """Tokenise the records that the schedule uses, report on them, and give the models rows for any new tokens."""
    encoder = inputs.encoder
    inputs.check_images()
    source.tokenize(schedule.records_used())
    if checks_all:
        source.finish_tokenising("they are all to be checked")
    tokenizer, rows = encoder.tokenizer_if_any, encoder.config.vocab_size
    if tokenizer is not None and encoder.tokenizer_size > rows > max(encoder.seen.ids, default=0):
        source.finish_tokenising("the model has no row for some of the tokenizer's tokens, and any record may hold one")
    may_have_chats = any(data.formats.keys() - {"text", "token ids"} for data in source.data_sets)
    if may_have_chats and encoder.seen.thinking != {} and encoder.has_thinking_options:
        source.finish_tokenising("the result keeps the template's options on thinking only if all records share them")
    for data in source.data_sets:
        data.report()
    inputs.add_missing_rows()
