"""The options that name a model and its data."""

import codecs
import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from isograd.config.base import Names, Options
from isograd.core.errors import require


def _pairs(words: str | list[Any], form: str) -> dict[str, str]:
    """From KEY=VALUE words, as a flag takes them."""
    pairs = [str(word).partition("=") for word in ([words] if isinstance(words, str) else words)]
    require(all(key and equals for key, equals, _ in pairs), f"expected {form}")
    require(len({key for key, _, _ in pairs}) == len(pairs), "expected each key once")
    return {key: value for key, _, value in pairs}


def _column_mapping(given: Any) -> Any:
    if not isinstance(given, str | list):
        return given
    columns = _pairs(given, "KEY=COLUMN")
    require(all(columns.values()), "expected KEY=COLUMN")
    return columns


def _template_options(given: Any) -> Any:
    """The values of a mapping have their types already."""
    if not isinstance(given, str | list):
        return given
    return {key: _typed(text) for key, text in _pairs(given, "KEY=VALUE").items()}


def _typed(text: str) -> Any:
    """What a value means as JSON, or else its text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError):
        return json.loads(text, parse_constant=str)
    return text


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("expected an encoding that Python knows, such as cp1252") from None
    return codecs.lookup(name).name


TemplateOptions = Annotated[dict[str, JsonValue], BeforeValidator(_template_options)]


class SourceOptions(Options):
    """Where the model comes from."""

    model: str
    """A Hub name, or the folder of a model, an adapter or a run."""
    trust_remote_code: bool = False
    """Run code that comes with a model or its tokenizer."""


class TokenizerOptions(SourceOptions):
    """How text becomes tokens."""

    tokenizer: str | None = None
    """A Hub name or a folder. Default: that of --model."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file, in place of the tokenizer's chat template. The export gets it too."""
    template_options: TemplateOptions | None = None
    """Keywords for the chat template, as in: enable_thinking=false reasoning_effort=low."""


class RecordOptions(TokenizerOptions):
    """What to read."""

    data: Annotated[Names, Field(min_length=1)]
    """Files, folders or patterns of JSONL, JSON, Parquet, CSV or TSV; or Hub sets, as OWNER/NAME[:SUBSET[:SPLIT]]."""
    columns: Annotated[dict[str, str], BeforeValidator(_column_mapping)] | None = None
    """Which column holds what, as in: question=query answer=extra.reply."""
    ignore_keys: Names | None = None
    """Train without these keys of a record, which would otherwise be refused."""
    data_encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """Of text files, such as cp1252. Default: UTF-8, or UTF-16 or UTF-32 where a file shows it."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Longest sequence, in tokens. Default: the model's own limit."""


class DataOptions(RecordOptions):
    """What a run reads."""

    eval_data: Names | None = None
    """Held-out data, evaluated before the first step and after the last."""
