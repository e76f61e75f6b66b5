"""Every chat template that TRL bundles, on four conversations: how many are right, refused or silently wrong.

The judge uses stock `apply_chat_template` and nothing of isograd's. Each template gets two small tokenizers, one
byte-level and one like SentencePiece, in which its markers are special tokens. Like a base model's, they name no end
token but `<eos>`.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from isograd import InputError
from isograd.data.records.formats import Formats
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder

Record = dict[str, Any]

# What the makers' generation configs stop on.
END_TOKENS = {
    *("<eos>", "</s>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|END_OF_TURN_TOKEN|>", "<|eot|>", "<|user|>", "<|observation|>", "<|return|>", "<|call|>"),
    *("<end_of_utterance>", "</assistant>", "<|content_model_end_sampling|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
}
MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,}\]")
KINDS = ("byte-level", "sentencepiece")
SOUND = ("right", "right with thinking on", "refused", "refused by the template")  # the verdicts that find no fault


def turns(*texts: str) -> list[Record]:
    """Messages of the user and the assistant in turn."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "get_tide", "arguments": {"port": "Oban"}}}
CONVERSATIONS: dict[str, Record] = {
    "several turns": {"messages": turns("Name a fruit.", "Pear is one.", "Another?", "Plum.", "A third?", "Fig.")},
    "system prompt": {"messages": [{"role": "system", "content": "Be brief."}, *turns("Name a tree.", "Oak is one.")]},
    "reasoning": {
        "messages": [
            *turns("Two plus two?"),
            {"role": "assistant", "content": "Four.", "reasoning_content": "Add them."},
        ]
    },
    "tool call": {
        "tools": [
            {"type": "function", "function": {"name": "get_tide", "description": "Tides.", "parameters": SCHEMA}}
        ],
        "messages": [
            *turns("When is high water?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "get_tide", "tool_call_id": "abc123xyz", "content": "Half past six"},
            {"role": "assistant", "content": "This evening."},
        ],
    },
}


@cache
def bundled_templates() -> dict[str, str]:
    """By name, from the installed TRL."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


@cache
def _trained(kind: str) -> str:
    """With merges across spaces and line ends, so that tokens do straddle seams."""
    text = [message["content"] for record in CONVERSATIONS.values() for message in record["messages"]]
    text = [f"{before}{line}\n\n" for line in [*text, "user", "assistant"] for before in ("", " ", "\n", "\n\n")]
    if kind == "byte-level":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n", "\t", "▁", "\N{FULLWIDTH VERTICAL LINE}"]
    core.train_from_iterator(text, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False))
    return core.to_str()


def tokenizer_for(template: str, kind: str = "byte-level") -> Any:
    """A small tokenizer with this template, in which whatever looks like a marker is a special token."""
    core = Tokenizer.from_str(_trained(kind))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token="<bos>", eos_token="<eos>"
    )
    rendered = "".join(_stock_text(tokenizer, record, record["messages"]) for record in CONVERSATIONS.values())
    quoted = [marker for marker in MARKER.findall(template) if not set(marker) & set("'\"{}+~")]
    tokenizer.add_tokens(sorted({*MARKER.findall(rendered), *quoted}), special_tokens=True)
    return tokenizer


class TokenizerOnly:
    """Stands in for a model's folder."""

    as_scorer, is_stored, takes_images = False, True, False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def config(self) -> Any:
        """Of a model with no end token of its own."""
        return LlamaConfig(vocab_size=len(self._tokenizer), eos_token_id=None, max_position_embeddings=2**20)

    def generation_config(self) -> None:
        """There is none."""

    def tokenizer(self) -> Any:
        """The one that was given."""
        return self._tokenizer


def _forms(messages: list[Record]) -> Iterator[list[Record]]:
    """As they are; with arguments as JSON text; with content in parts."""
    yield messages
    as_text = json.loads(json.dumps(messages))
    for call in (call for message in as_text for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    yield as_text
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _stock_text(tokenizer: Any, record: Record, messages: list[Record], **options: Any) -> str:
    """In the first form in which the template shows the first question."""
    question = next(message["content"] for message in messages if message["role"] == "user")
    options |= record.get("chat_template_kwargs", {})
    for form in _forms(messages):
        with suppress(Exception):
            text = tokenizer.apply_chat_template(form, tools=record.get("tools"), tokenize=False, **options)
            if question in text:
                return text
    return ""


def _texts(message: Record) -> list[str]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    arguments = [text for call in calls for text in (call["name"], *call["arguments"].values())]
    inline = re.split("</?think>", message["content"])
    return [text.strip() for text in (*inline, message.get("reasoning_content", ""), *arguments) if text.strip()]


def scored_replies(examples: list[Any]) -> list[tuple[list[int], list[int]]]:
    """The ids before each run of scored tokens, and that run."""
    replies = []
    for example in examples:
        for run in np.split(example.positions, np.flatnonzero(np.diff(example.positions) > 1) + 1):
            ids = example.input_ids.tolist()
            replies.append((ids[: run[0] + 1], ids[run[0] + 1 : run[-1] + 2]))
    return replies


def faults(
    tokenizer: Any, record: Record, examples: list[Any], stop_ids: tuple[int, ...]
) -> tuple[list[str], list[str]]:
    """What is wrong with the tokens, and what of the record they lack."""
    messages, wrong, lacking = record["messages"], [], []
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    replies = scored_replies(examples)
    if len(replies) != len(indices):
        return [f"{len(replies)} replies are scored, not {len(indices)}"], []
    seen = ""
    for index, (context, reply) in zip(indices, replies, strict=True):
        prompt = _stock_text(tokenizer, record, messages[:index], add_generation_prompt=True)
        prompt_ids = tokenizer(prompt, add_special_tokens=False)["input_ids"]
        written = tokenizer.decode(context + reply).removeprefix(tokenizer.decode(context))
        if context != prompt_ids:
            wrong.append(f"a reply follows {tokenizer.decode(context)[-80:]!r}, not {prompt[-80:]!r}")
        last = tokenizer.convert_ids_to_tokens(reply[-1])
        if last not in END_TOKENS or reply[-1] not in stop_ids or set(reply[:-1]) & set(stop_ids):
            wrong.append(f"sampling does not stop at the end of {written!r}")
        stock = _stock_text(tokenizer, record, messages[: index + 1])
        rest = stock.removeprefix(prompt)
        is_whole = stock.startswith(prompt) and all(text in rest for text in _texts(messages[index]))
        if (
            is_whole
            and rest.count("</think>") < 2
            and not (rest + last).replace("▁", " ").startswith(written.replace("▁", " "))
        ):
            wrong.append(f"the reply is {written!r}, where the template has {rest!r}")
        if (prompt.rstrip().endswith("<think>") or "<think>" in written) and written.count("</think>") != 1:
            wrong.append(f"the reasoning is not closed once in {written!r}")
        lacking += [text for text in _texts(messages[index]) if text not in written]
        seen += prompt
    lacking += [m["content"] for m in messages if m["role"] != "assistant" and m["content"] not in seen]
    lacking += [
        tool["function"]["name"] for tool in record.get("tools", ()) if tool["function"]["description"] not in seen
    ]
    return wrong, lacking


def judge(encoder: Encoder, record: Record) -> tuple[str, str]:
    """The verdict on one conversation, and its reason. A data set refuses a record for which a fault is reported."""
    notices: list[str] = []
    refusals: list[str] = []
    report = FaultHandler(notices.append, refusals.append)
    try:
        recognised = encoder.with_thinking(Formats("supervised").recognise(record), report)
        (example,) = encoder.examples(recognised, report)
    except InputError as error:
        takes_it = _stock_text(encoder.tokenizer, record, record["messages"])
        return "refused needlessly" if takes_it else "refused by the template", str(error)
    options = dict(recognised.contents[0].template_options)
    judged = record | {"chat_template_kwargs": options}
    wrong, lacking = faults(encoder.tokenizer, judged, example.split(), encoder.stops.ids)
    if wrong or (lacking and not refusals):
        return "silently wrong", "; ".join(wrong) or f"it lacks {lacking}"
    if refusals:
        return "refused" if lacking else "refused needlessly", " | ".join(refusals)
    if options:
        return "right with thinking on", " | ".join(notices)
    return "needless notice" if notices else "right", " | ".join(notices)


def main() -> None:
    """Print a table of counts for each kind of tokenizer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="Jinja files, in place of TRL's")
    parser.add_argument("--verbose", action="store_true", help="list every conversation that is not simply right")
    args = parser.parse_args()
    templates = {path.stem: path.read_text(encoding="utf-8") for path in args.files} or bundled_templates()
    counts: dict[str, dict[str, Counter[str]]] = {kind: {name: Counter() for name in CONVERSATIONS} for kind in KINDS}
    for name, template in templates.items():
        for kind in KINDS:
            encoder = Encoder(TokenizerOnly(tokenizer_for(template, kind)))
            for conversation, record in CONVERSATIONS.items():
                verdict, reason = judge(encoder, record)
                counts[kind][conversation][verdict] += 1
                if verdict != "right" and (args.verbose or verdict not in SOUND):
                    print(f"{name}, {kind}, {conversation}: {verdict}: {reason}")
    for kind, rows in counts.items():
        print(f"\n{len(templates)} templates, {kind}")
        total = sum(rows.values(), Counter())
        for conversation, row in (rows | {"all": total}).items():
            print(f"  {conversation:14} {dict(row.most_common())}")
        print(f"  simply right: {total['right'] / total.total():.1%}")


if __name__ == "__main__":
    main()
