"""Split a call's keywords into plain options, which a command could take too, and Python objects."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedTokenizerBase

from isograd.core.errors import InputError, require
from isograd.runtime.user_code import name_of
from isograd.train.callbacks import Callback
from isograd.train.inputs import placeholder

Path = str | os.PathLike[str]
Model = Path | torch.nn.Module
Tokenizer: TypeAlias = Path | PreTrainedTokenizerBase
Data = Path | Iterable[Any]
Function = str | Callable[..., Any]

_FOR_A_DICT = "Put a single record in a list. From a Dataset, take rows with .select, and pass only one split"


@dataclass
class Arguments:
    """Holds a call's keywords. In `options`, a placeholder stands for each of the `objects`."""

    options: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    callbacks: list[Callback] = field(default_factory=list)
    config_file: str | None = None

    def set_aside(self, name: str, thing: Any) -> str:
        """Keep an object, and return its placeholder. Objects with the same name are numbered: lambda, lambda_2."""
        key, number = placeholder(name), 1
        while key in self.objects:
            number += 1
            key = placeholder(f"{name}_{number}")
        self.objects[key] = thing
        return key


def split_arguments(keywords: Mapping[str, Any]) -> Arguments:
    """Set the Python objects aside, so that the config has only text, numbers and lists of them to check."""
    arguments = Arguments()
    for name, given in keywords.items():
        value = _as_text(given)
        if name == "config":
            require(value is None or isinstance(value, str), "config must be the path of a YAML file")
            arguments.config_file = value
        elif name == "callbacks":
            arguments.callbacks = [] if value is None else _one_or_more(value)
            require(all(map(callable, arguments.callbacks)), "callbacks must be functions that take one argument")
        elif value is None or isinstance(value, str):
            arguments.options[name] = value
        else:
            arguments.options[name] = _option(name, value, arguments.set_aside)
    return arguments


def _option(name: str, value: Any, set_aside: Callable[[str, Any], str]) -> Any:
    if name in ("model", "reference", "teacher") and isinstance(value, torch.nn.Module):
        return set_aside(name, value)
    if name == "tokenizer" and isinstance(value, PreTrainedTokenizerBase):
        return set_aside(name, value)
    if name in ("loss", "env", "agent") and callable(value):
        return set_aside(name_of(value), value)
    if name == "env" and isinstance(value, Mapping):
        return {key: set_aside(name_of(item), item) if callable(item) else item for key, item in value.items()}
    if name in ("reward", "tools"):
        return [set_aside(name_of(item), item) if callable(item) else _as_text(item) for item in _one_or_more(value)]
    if name in ("data", "eval_data"):
        return [entry if isinstance(entry, str) else set_aside(name, entry) for entry in _data_entries(name, value)]
    return value


def _data_entries(name: str, value: Any) -> list[Any]:
    """Return the data as a list of entries, each a path or a collection of records."""
    is_records = not isinstance(value, list | tuple) or not value or isinstance(value[0], Mapping)
    entries = [value] if is_records else [_as_text(entry) for entry in value]
    for entry in entries:
        kind = type(entry).__name__
        if isinstance(entry, Mapping):
            raise InputError(f"{name} must be a list of records, not a {kind}. {_FOR_A_DICT}")
        if hasattr(entry, "to_dict") and hasattr(entry, "columns"):
            raise InputError(f'{name} must be a list of records, not a {kind}. Pass its .to_dict("records")')
        require(
            isinstance(entry, Iterable) or (hasattr(entry, "__len__") and hasattr(entry, "__getitem__")),
            f"{name} must be a path, a Dataset, or a list or other iterable of records, not a {kind}",
        )
    return entries


def _one_or_more(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    """Return a path, device or dtype as its flag spells it, and any other value unchanged."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device | torch.dtype):
        return str(value).removeprefix("torch.")
    return value
