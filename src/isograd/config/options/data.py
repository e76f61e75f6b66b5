"""Declare the options that name a model and its data."""

import codecs
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import jinja2
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveInt, model_validator

from isograd.config.base import Names, Options
from isograd.core.errors import require
from isograd.runs.result_record import record_of


def key_value_pairs(words: str | list[Any], form: str) -> dict[str, str]:
    """Return a dict made from the KEY=VALUE words that a flag takes."""
    pairs = [str(word).partition("=") for word in ([words] if isinstance(words, str) else words)]
    require(all(key and equals for key, equals, _ in pairs), f"expected {form}")
    require(len({key for key, _, _ in pairs}) == len(pairs), "expected each key once")
    return {key: value for key, _, value in pairs}


def _column_mapping(given: Any) -> Any:
    if not isinstance(given, str | list):
        return given
    columns = key_value_pairs(given, "KEY=COLUMN")
    require(all(columns.values()), "expected KEY=COLUMN")
    return columns


def _template_options(given: Any) -> Any:
    """Parse KEY=VALUE words. A mapping is returned as it is, since its values have their types already."""
    if not isinstance(given, str | list):
        return given
    return {key: _typed(text) for key, text in key_value_pairs(given, "KEY=VALUE").items()}


def _typed(text: str) -> Any:
    """Return the value that the text means as JSON, or the text itself if it is not JSON."""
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


def options_read_by(template: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options whose names occur in the chat template's code."""
    names: set[str] = set()
    with suppress(jinja2.TemplateSyntaxError):  # the error is reported when the template is rendered
        names = {text for _, kind, text in jinja2.Environment().lex(template) if kind == "name"}
    return {name: value for name, value in options.items() if name in names}


TemplateOptions = Annotated[dict[str, JsonValue], BeforeValidator(_template_options)]


class SourceOptions(Options):
    """Says where the model comes from."""

    model: str
    """A Hub name, or the folder of a model, an adapter or a run."""
    revision: str | None = None
    """The branch, tag or commit of --model on the Hub. Any model's name may also be written NAME@REVISION."""
    trust_remote_code: bool = False
    """Allow a model or its tokenizer to run its own code."""

    @model_validator(mode="before")
    @classmethod
    def _take_template_options_of_model(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Default to the template options that the model was trained with, if its template still reads them."""
        takes_them = "template_options" in cls.model_fields and "template_options" not in options
        if not takes_them or not isinstance(options.get("model"), str):
            return options
        trained_with = record_of(options["model"]).template_options
        if isinstance(file := options.get("chat_template"), str):
            try:
                trained_with = options_read_by(Path(file).expanduser().read_text(encoding="utf-8"), trained_with)
            except (OSError, ValueError):  # it names a model, or its error is reported when it is loaded
                return options
        elif options.get("tokenizer"):
            return options  # that tokenizer's template gets its defaults when it is loaded
        return options | {"template_options": trained_with} if trained_with else options


class TokenizerOptions(SourceOptions):
    """Says how text becomes tokens."""

    tokenizer: str | None = None
    """The tokenizer's Hub name or folder. Default: that of --model."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file, or a model, whose chat template replaces the tokenizer's, in exports too."""
    template_options: TemplateOptions | None = None
    """Keywords for the chat template, such as enable_thinking=false. Default: those of --model."""
    image_options: TemplateOptions | None = None
    """Settings for the model's image processor, such as do_image_splitting=false. Exports keep them."""


class RecordOptions(TokenizerOptions):
    """Says which records to read, and how."""

    data: Annotated[Names, Field(min_length=1)]
    """JSONL, JSON, Parquet, CSV or TSV files, folders or patterns; or Hub data sets, as OWNER/NAME[:SUBSET[:SPLIT]]."""
    columns: Annotated[dict[str, str], BeforeValidator(_column_mapping)] | None = None
    """Map isograd's keys to your columns, as in: question=query answer=extra.reply."""
    ignore_keys: Names | None = None
    """Ignore these keys of a record, which would otherwise be an error."""
    data_encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """The encoding of text files, such as cp1252. Default: UTF-8, or UTF-16 or UTF-32 where a file shows it."""
    image_root: str | None = None
    """The folder in which the paths of the records' images start. Default: that of each data file."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The longest sequence, in tokens. Default: the model's own limit."""
    overlong: Literal["split", "drop", "cut"] = "split"
    """What happens to a record above --max-length. split splits plain text, and cuts any other record at the limit.
    drop splits plain text, and leaves any other record out. cut cuts all."""
    limit: PositiveInt | None = None
    """Read only the first N records of --data."""
    system: Annotated[str, Field(min_length=1)] | None = None
    """A system message for each chat or question that has none of its own."""


class MetricsByOptions(Options):
    """Says how the figures are split, in training and in evaluation."""

    metrics_by: Annotated[str, Field(min_length=1)] | None = Field(None, title="COLUMN")
    """Also report the reward or the loss for each value of this column. Default: by environment, by data_source, or
    by file if there are several."""


class DataOptions(RecordOptions):
    """Adds held-out data to the records that a run reads."""

    eval_data: Names | None = None
    """Held-out data, evaluated before the first step and after the last."""
