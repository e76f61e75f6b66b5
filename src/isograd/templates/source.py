"""Load a chat template or a response template that the user gives in place of the tokenizer's own."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_parsing import ResponseParser

from isograd.core.errors import InputError, require
from isograd.runs.hub_names import is_hub_name
from isograd.runtime.files import open_text
from isograd.templates.template import QUESTION, Template, user


def names_a_model(value: str) -> bool:
    """Return whether the value of --chat-template is a model's folder or Hub name, and not a file."""
    path = Path(value).expanduser()
    is_on_hub = "/" in value and is_hub_name(value) and path.suffix not in (".jinja", ".jinja2", ".j2", ".json", ".txt")
    return is_on_hub or os.path.isdir(path)


def copy_template(tokenizer: Any, other: Any, name: str) -> None:
    """Give the tokenizer another's chat template, and those of its added tokens that the template writes."""
    require(other.chat_template, f"{name} has no chat template to give to --chat-template")
    tokenizer.chat_template = other.chat_template
    written = str(other.chat_template)
    with suppress(Exception):  # the template may need more than a question
        written += other.apply_chat_template([user(QUESTION)], tokenize=False, add_generation_prompt=True)
    # Where the template asks for the start or the end token, the tokenizer gives its own.
    filled_in = {token for token in (other.bos_token, other.eos_token) if str(token) not in str(other.chat_template)}
    own = tokenizer.get_vocab()
    added = [token for _, token in sorted(other.added_tokens_decoder.items()) if token.content not in filled_in]
    tokenizer.add_tokens([token for token in added if token.content in written and token.content not in own])


def replace_template(tokenizer: Any, path: str) -> None:
    """Give the tokenizer the chat template in a Jinja file. Saving the tokenizer then saves that template too."""
    tokenizer.chat_template = _read(path, fix="Give --chat-template a Jinja file")
    require(not path.endswith(".json"), f"{path} is JSON. Save its chat_template alone as a Jinja file, and give that")

    try:
        tokenizer.apply_chat_template([user(QUESTION)], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid Jinja: {error.message}") from None
    except Exception:  # the template may need more than a question. If a record lacks that, its error will say so
        pass
    require("messages" in Template(tokenizer).variables, f"{path} is no chat template: it never reads `messages`")


def read_response_template(path: str) -> dict[str, Any]:
    """Load a response template in transformers' format from a JSON file, alone or under `response_template`."""
    text = _read(path, fix="Give --response-template a JSON file")
    try:
        given = json.loads(text)
        template = given.get("response_template", given) if isinstance(given, dict) else given
        ResponseParser(template, prefix="")
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is no response template: {error}. See transformers' chat response parsing") from None
    return template


def _read(path: str, fix: str) -> str:
    try:
        with open_text(Path(path).expanduser().open("rb")) as file:
            return file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. {fix}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8. Save the template as UTF-8") from None
