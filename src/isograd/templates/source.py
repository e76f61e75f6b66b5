"""Load a chat template or a response template that the user gives in place of the tokenizer's own."""

import json
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_parsing import ResponseParser

from isograd.core.errors import InputError, require
from isograd.runtime.files import open_text
from isograd.templates.template import QUESTION, Template, user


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
