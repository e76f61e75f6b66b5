"""Build the signature of each Python call from the options of its command."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import torch

from isograd.api.arguments import Data, Function, Model, Path, Tokenizer
from isograd.config.commands import COMMANDS
from isograd.config.options.method import MethodConfig
from isograd.train.callbacks import Callback

F = TypeVar("F", bound=Callable[..., Any])

# These keywords take Python objects as well as what their flags take.
_OBJECTS: dict[str, Any] = {
    **dict.fromkeys(("model", "reference", "teacher"), Model),
    **dict.fromkeys(("data", "eval_data"), Data),
    **dict.fromkeys(("output", "chat_template", "response_template", "judge_prompt"), Path),
    **dict.fromkeys(("loss", "agent"), Function),
    "env": Function | Mapping[str, Function],
    "tokenizer": Tokenizer,
    "template_options": Mapping[str, Any],
    "image_options": Mapping[str, Any],
    "reward": Function | Path | Sequence[Function | Path],
    "tools": Function | Sequence[Function],
    "device": str | torch.device,
}


def with_signature(call: F) -> F:
    """List the options of the command of the same name in a call's signature, for `help()` and notebooks."""
    kind, _ = COMMANDS[call.__name__]
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = []
    for name, field in kind.model_fields.items():
        annotation = _OBJECTS.get(name) or _keyword_type(field.annotation)
        if name == "dtype":
            annotation |= torch.dtype
        if field.default is None:
            annotation |= None
        if name != "json_output":  # a call returns its result, and does not print it
            default = None if field.is_required() or field.default == [] else field.default
            parameters.append(keyword(name, default=default, annotation=annotation))
    parameters.append(keyword("config", annotation=Path | None))
    if issubclass(kind, MethodConfig):
        parameters.append(keyword("callbacks", annotation=Callback | Sequence[Callback] | None))
    del call.__annotations__["options"]  # it names a type that only type checkers can import
    vars(call)["__signature__"] = inspect.Signature(parameters, return_annotation=call.__annotations__["return"])
    return call


def _keyword_type(annotation: Any) -> Any:
    """Return the type that a caller may pass for a field. It has no constraints, and one name may stand for a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _keyword_type(arguments[0])
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_keyword_type, arguments))
    if origin is list:
        item = _keyword_type(arguments[0])
        sequence = types.GenericAlias(Sequence, item)
        return sequence if item in (int, float) else item | sequence
    if origin in (tuple, dict):
        return types.GenericAlias(tuple if origin is tuple else Mapping, tuple(map(_keyword_type, arguments)))
    return annotation
