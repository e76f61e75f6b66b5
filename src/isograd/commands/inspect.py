"""Implement `isograd inspect`, which shows how a run would read and tokenise the data. It loads no weights."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import get_args

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from isograd.config.options.inspect import InspectConfig
from isograd.core.errors import InputError, require
from isograd.core.terminal import printable
from isograd.data.read.files import read
from isograd.data.read.sources import expand, is_pipe
from isograd.data.records.contents import Chat
from isograd.data.records.formats import Formats, Recognised, Use
from isograd.data.records.keys import VERDICT_KEYS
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
    model = replace(model, as_scorer=config.method == "reward", image_options=config.image_options)
    encoder = Encoder(model, config.max_length, config.chat_template, config.template_options)
    use = _USES.get(config.method, "prompt") if config.method else _guess_use(config, encoder)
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
        data.finish()
    command = "reward" if config.method == "reward" else _COMMANDS[use]
    console.print(f"{printable(data)}, as read by isograd {command}", style="bold")
    for index in range(min(config.examples, len(data))):
        record = data[index]
        examples = record if isinstance(record, list) else [Example.from_completion(record.ids, [])]
        console.print(f"\nRecord {data.number_of(index) + 1}", style="bold")
        for example in examples:
            _show_example(example, encoder, console)
    if len(data.lengths) < data.record_count:
        console.print(f"\nThe figures below are for the first {len(data.lengths):,} records. --whole takes all.")
    console.print()
    console.print(_length_table(data))
    if isinstance(data, ExampleSet):
        console.print(_truncation_summary(data, encoder.max_length))
    if dropped := np.count_nonzero(data.measures.parts == 0):
        console.print(f"--overlong drop leaves out {dropped:,} records.")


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


def _guess_use(config: InspectConfig, encoder: Encoder) -> Use:
    """Guess from the first record whether the data holds pairs, labelled replies, supervised examples or prompts."""
    formats = {use: Formats(use, config.columns, config.ignore_keys) for use in get_args(Use)}
    source = expand(config.data, "train")[0]
    require(not is_pipe(source), f"{source} can be read only once, so its format cannot be guessed. Give --method")
    first = next(read(source, config.data_encoding, formats["prompt"].known_columns))
    record = formats["prompt"].without_ignored(first.fields)
    with suppress(InputError):  # reading the data set will report this error with its place
        # The order matters: pairs often hold a chat as well, and prompts often hold an answer.
        fitting = {use for use, kind in formats.items() if kind.fitting(kind.named(record))}
        if "preference" in fitting:
            return "preference"
        image_root = Path() if encoder.takes_images else None  # no image is read for the guess
        has_reply = {"prompt", "supervised"} <= fitting and _has_a_reply(
            formats["supervised"].recognise(record, image_root)
        )
        if "prompt" in fitting and not has_reply:
            return "prompt"
        verdicts = {str(formats["labelled"].named(record).get(key)).lower() for key in VERDICT_KEYS}
        if "labelled" in fitting and verdicts & {"true", "false"}:
            return "labelled"
    return "supervised"


def _has_a_reply(recognised: Recognised) -> bool:
    """Return whether a record that has a prompt also has a reply to it. A `text` beside it is none."""
    content = recognised.contents[0]
    if isinstance(content, Chat):
        return any(message["role"] == "assistant" for message in content.messages)
    return recognised.format != "text" or not isinstance(recognised.fields.get("prompt"), list)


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
    """Return the text of some ids, in which each run of an image's placeholders is only counted."""
    if encoder.tokenizer_if_any is None:
        return "".join(f" {token}" for token in ids)
    runs = [list(run) for _, run in groupby(ids, lambda token: min(token, 0))]
    return "".join(f"[{len(run)} tokens of an image]" if run[0] < 0 else encoder.tokenizer.decode(run) for run in runs)


def _length_table(data: ExampleSet | PromptSet) -> Table:
    table = Table("Tokens in a record", "least", "median", "90%", "99%", "most", "total")
    rows: dict[str, Sequence[int]] = {"its longest sequence, uncut": data.lengths}
    if isinstance(data, ExampleSet):
        rows["scored, after truncation"] = data.measures.scored[data.measures.parts > 0].tolist()
    for name, counts in rows.items():
        quantiles = np.quantile(counts, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf")
        table.add_row(name, *(f"{int(count):,}" for count in [*quantiles, sum(counts)]))
    return table


def _truncation_summary(data: ExampleSet, limit: int) -> str:
    measures = data.measures
    lost, unscored = int(measures.lost.sum()), np.count_nonzero(measures.scored[measures.parts > 0] == 0)
    total = int(measures.scored.sum()) + lost
    split = f"splits {count:,} and " if (count := np.count_nonzero(measures.parts > 1)) else ""
    return (
        f"--max-length {limit} {split}cuts {data.cut:,} of {len(measures.parts):,} records, and loses {lost:,} of "
        f"{total:,} scored tokens ({lost / max(total, 1):.1%}). {unscored:,} records have none."
    )
