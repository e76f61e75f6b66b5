"""Implement `isograd inspect`, which shows how a run would read and tokenise the data. It loads no weights."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from isograd.config.options.inspect import InspectConfig
from isograd.core.errors import InputError, require
from isograd.core.terminal import printable
from isograd.data.read.files import read
from isograd.data.read.sources import expand, is_pipe
from isograd.data.records.formats import Formats, Use
from isograd.data.sets import ExampleSet, PromptSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.open_model import open_model
from isograd.sequences.example import Example

_USES: dict[str, Use] = {"sft": "supervised", "kto": "labelled", "dpo": "preference", "reward": "preference"}
_COMMANDS = {"supervised": "sft", "labelled": "kto", "preference": "dpo", "prompt": "grpo, ppo and distill"}
_SHOWN_CHARACTERS = 600  # for each stretch of scored or unscored tokens


def main(config: InspectConfig) -> None:
    """Print each data set's format, first records and lengths, and what the chat template does."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    model = open_model(config.model, config.trust_remote_code, config.tokenizer)
    model = replace(model, as_scorer=config.method == "reward")
    encoder = Encoder(model, config.max_length, config.chat_template, config.template_options)
    use = _USES.get(config.method, "prompt") if config.method else _guess_use(config)
    _show_data(config, encoder, use, console, held_out=False)
    if config.eval_data:
        _show_data(config, encoder, use, console, held_out=True)
    for line in _template_summary(config, encoder):
        console.print(printable(line))


def _show_data(config: InspectConfig, encoder: Encoder, use: Use, console: Console, held_out: bool) -> None:
    data: ExampleSet | PromptSet
    if use == "prompt":
        # The rewards are not known here, and one of them may read any key.
        data = PromptSet(config, encoder, None, held_out, is_passed_on=lambda key: config.method != "distill")
    else:
        data = ExampleSet(config, encoder, use, held_out, reads_margin=use == "preference" and config.method != "dpo")
    if config.whole:
        data.prepare()
    command = "reward" if config.method == "reward" else _COMMANDS[use]
    console.print(f"{printable(data)}, as read by isograd {command}", style="bold")
    for index in range(min(config.examples, len(data.lengths))):
        record = data[index]
        examples = record if isinstance(record, list) else [Example.from_completion(record.ids, [])]
        console.print(f"\nRecord {index + 1}", style="bold")
        for example in examples:
            _show_example(example, encoder, console)
    if len(data.lengths) < len(data):
        console.print(f"\nThe figures below are for the first {len(data.lengths):,} records. --whole takes all.")
    console.print()
    console.print(_length_table(data))
    if isinstance(data, ExampleSet):
        console.print(_truncation_summary(data, encoder.max_length))


def _show_example(example: Example, encoder: Encoder, console: Console) -> None:
    sequences = example.split()
    for number, sequence in enumerate(sequences, 1):
        if len(sequences) > 1:
            console.print(f"Sequence {number} of {len(sequences)}, which are trained as one example", style="italic")
        console.print(_coloured(sequence, encoder, brackets=console.no_color or not console.color_system))


def _template_summary(config: InspectConfig, encoder: Encoder) -> list[str]:
    try:
        tokenizer = encoder.tokenizer
    except InputError:  # a model with no tokenizer
        return []
    own = "the tokenizer's own" if tokenizer.chat_template else "none"
    options = " ".join(f"{name}={json.dumps(value)}" for name, value in (config.template_options or {}).items())
    stops = ", ".join(f"{tokenizer.decode([token])} ({token})" for token in encoder.stops.ids)
    return [
        f"Chat template: {config.chat_template or own}" + (f", with {options}." if options else "."),
        f"Sampling and the export stop on: {stops or 'no token'}.",
    ]


def _guess_use(config: InspectConfig) -> Use:
    """Guess from the first record whether the data holds pairs, supervised examples or prompts."""
    # The order matters: pairs often hold a chat as well, and prompts often hold an answer.
    candidates = [Formats(use, config.columns, config.ignore_keys) for use in ("preference", "supervised", "prompt")]
    source = expand(config.data, "train")[0]
    require(not is_pipe(source), f"{source} can be read only once, so its format cannot be guessed. Give --method")
    first = next(read(source, config.data_encoding, candidates[0].known_columns))
    for formats in candidates:
        try:
            if formats.fitting(formats.named(formats.without_ignored(first.fields))):
                return formats.use
        except InputError:
            break  # reading the data set will report this error with its place
    return "supervised"


def _coloured(example: Example, encoder: Encoder, brackets: bool) -> Text:
    scored = np.zeros(len(example.input_ids) + 1, bool)
    scored[example.positions + 1] = True
    text = Text()
    for is_scored, run in groupby(zip(scored, example.input_ids.tolist(), strict=False), key=lambda pair: pair[0]):
        part = _decoded([token for _, token in run], encoder)
        left_out = len(part) - _SHOWN_CHARACTERS
        if left_out > 0:
            part = f"{part[: _SHOWN_CHARACTERS // 2]} [{left_out:,} characters] {part[-_SHOWN_CHARACTERS // 2 :]}"
        if is_scored and brackets:
            part = f"⟦{part}⟧"
        text.append(printable(part), "bold green" if is_scored else "dim")
    return text


def _decoded(ids: list[int], encoder: Encoder) -> str:
    try:
        return encoder.tokenizer.decode(ids)
    except InputError:  # a model with no tokenizer
        return "".join(f" {token}" for token in ids)


def _length_table(data: ExampleSet | PromptSet) -> Table:
    table = Table("Tokens in a record", "least", "median", "90%", "99%", "most", "total")
    rows: dict[str, Sequence[int]] = {"its longest sequence, uncut": data.lengths}
    if isinstance(data, ExampleSet):
        rows["scored, after truncation"] = data.scored
    for name, counts in rows.items():
        quantiles = np.quantile(counts, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf")
        table.add_row(name, *(f"{int(count):,}" for count in [*quantiles, sum(counts)]))
    return table


def _truncation_summary(data: ExampleSet, limit: int) -> str:
    total = sum(data.scored) + data.lost
    return (
        f"--max-length {limit} cuts {data.cut:,} of {len(data.lengths):,} records, and loses {data.lost:,} of "
        f"{total:,} scored tokens ({data.lost / max(total, 1):.1%}). {data.scored.count(0):,} records have none."
    )
