"""Generate api/keywords.pyi from the calls' signatures, since editors and type checkers run no code."""

import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any, Union, get_args, get_origin

from isograd.api import arguments, calls
from isograd.config.commands import COMMANDS
from isograd.config.options.methods import METHODS
from isograd.config.options.online import SamplingConfig
from isograd.train.callbacks import Callback

_HEAD = """# The keywords of the Python calls, for editors and type checkers. `make generated` writes this file.
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from isograd.api.arguments import Data, Function, Model, Path, Tokenizer
from isograd.train.callbacks import Callback
"""
_ALIASES = {name: getattr(arguments, name) for name in ("Data", "Model", "Tokenizer", "Function", "Path")}


def keywords_stub() -> str:
    """Return a TypedDict for each call. The keywords that the training calls share go in two base classes."""
    lines = {command: _keyword_lines(command) for command in COMMANDS if hasattr(calls, command)}
    sampling = [command for command, kind in METHODS.items() if issubclass(kind, SamplingConfig)]
    for_training = _shared([lines[command] for command in METHODS])
    for_sampling = _shared([lines[command] for command in sampling])

    stub = _HEAD + _class("_Training", "TypedDict", for_training, inherited=[])
    stub += _class("_Sampling", "_Training", for_sampling, inherited=for_training)
    for command, own in lines.items():
        name = COMMANDS[command][0].__name__.removesuffix("Config")
        if command in sampling:
            stub += _class(name, "_Sampling", own, inherited=for_sampling)
        elif command in METHODS:
            stub += _class(name, "_Training", own, inherited=for_training)
        else:
            stub += _class(name, "TypedDict", own, inherited=[])
    return stub


def _keyword_lines(command: str) -> list[str]:
    parameters = inspect.signature(getattr(calls, command)).parameters
    return [f"    {name}: {_spell(parameter.annotation)}\n" for name, parameter in parameters.items()]


def _shared(lists: list[list[str]]) -> list[str]:
    return [line for line in lists[0] if all(line in other for other in lists)]


def _class(name: str, base: str, lines: list[str], inherited: list[str]) -> str:
    return f"\nclass {name}({base}, total=False):\n" + "".join(line for line in lines if line not in inherited)


def _spell(annotation: Any) -> str:
    """Return a type as source code, with the package's own aliases in it."""
    if get_origin(annotation) in (Union, types.UnionType):
        members, aliases = list(get_args(annotation)), []
        for name, alias in _ALIASES.items():
            covered = get_args(alias)
            if set(covered) <= set(get_args(annotation)) and set(covered) & set(members):
                aliases.append(name)
                members = [member for member in members if member not in covered]
        members.sort(key=lambda member: member is types.NoneType)
        return " | ".join([*aliases, *map(_spell, members)])
    if annotation == Callback:
        return "Callback"
    if get_origin(annotation) in (Sequence, Mapping, tuple):
        return f"{get_origin(annotation).__name__}[{', '.join(map(_spell, get_args(annotation)))}]"
    return "None" if annotation is types.NoneType else inspect.formatannotation(annotation)
