"""Writes keywords.py from the config models, since editors read source and run nothing: `make generated`."""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from isograd.config.base import Options
from isograd.config.options.methods import METHODS
from isograd.config.options.trained import ChatConfig, EvalConfig, ExportConfig

_HEAD = '''"""The keywords of the Python calls, for editors and type checkers. `make generated` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from isograd.api.arguments import Data, Function, Model, Path, Tokenizer
from isograd.train.callbacks import Callback


class _Call(TypedDict, total=False):
    config: Path | None
    """A YAML file of options. Keywords win."""


class _Training(_Call, total=False):
    callbacks: Callback | Sequence[Callback] | None
    """Called with a `Step` after each step."""
'''
_OTHER_CALLS = {"eval": EvalConfig, "export": ExportConfig, "chat": ChatConfig}
# The keywords that take more than their flags do.
_WIDER = {
    "model": "Model",
    "reference": "Model | None",
    "teacher": "Model",
    "tokenizer": "Tokenizer | None",
    "chat_template": "Path | None",
    "template_options": "Mapping[str, Any] | None",
    "data": "Data",
    "eval_data": "Data | None",
    "output": "Path | None",
    "loss": "Function | None",
    "reward": "Function | Path | Sequence[Function | Path] | None",
    "tools": "Function | Sequence[Function] | None",
    "env": "Function | None",
    "agent": "Function | None",
    "response_template": "Path | None",
    "device": "str | torch.device | None",
    "dtype": 'Literal["float32", "bfloat16", "float64"] | torch.dtype | None',
}


def source() -> str:
    """One TypedDict for each config class that declares options, and one for each call."""
    groups: dict[type[Options], str] = {}
    calls = []
    for command, config in (METHODS | _OTHER_CALLS).items():
        declaring = [kind for kind in reversed(config.__mro__) if issubclass(kind, Options) and _new_options(kind)]
        groups |= {kind: _group(kind) for kind in declaring}
        bases = ", ".join(
            [*(f"_{kind.__name__}" for kind in declaring), "_Training" if command in METHODS else "_Call"]
        )
        name = config.__name__.replace("Config", "Keywords")
        calls.append(f'class {name}({bases}):\n    """Of `isograd.{command}`."""\n')
    return "\n\n".join([_HEAD, *groups.values(), *calls])


def _new_options(kind: type[Options]) -> list[str]:
    inherited = {name for base in kind.__bases__ if issubclass(base, Options) for name in base.model_fields}
    # `json` says how a command prints, and a call returns instead.
    return [name for name in kind.model_fields if name not in inherited and name != "json_output"]


def _group(kind: type[Options]) -> str:
    text = f"class _{kind.__name__}(TypedDict, total=False):\n"
    for name in _new_options(kind):
        field = kind.model_fields[name]
        wider = None if (kind, name) == (ExportConfig, "dtype") else _WIDER.get(name)
        text += f"    {name}: {wider or _spell(field.annotation)}\n"
        text += f'    """{field.description}"""\n'
    return text


def _spell(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _spell(arguments[0])
    if origin in (Union, types.UnionType):
        return " | ".join(map(_spell, arguments))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is list:
        item = _spell(arguments[0])
        return f"Sequence[{item}]" if item in ("int", "float") else f"{item} | Sequence[{item}]"
    if origin in (tuple, dict):
        return f"{'tuple' if origin is tuple else 'Mapping'}[{', '.join(map(_spell, arguments))}]"
    return "None" if annotation is types.NoneType else annotation.__name__


if __name__ == "__main__":
    print(source(), end="")
