"""Give an option's name and type as flags, YAML files and messages show them."""

import types
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from isograd.config.base import Options

POSITIONAL = "step"  # the STEP of `isograd audit` is the only option that is not a flag


def flag(name: str) -> str:
    """Return an option's name as the command line spells it."""
    return name.upper() if name == POSITIONAL else "--" + name.replace("_", "-")


def fields_of(kind: type[Options]) -> dict[str, FieldInfo]:
    """Return a class's fields, under the names that users write."""
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def offered_fields(kind: type[Options]) -> dict[str, FieldInfo]:
    """Return the fields that help and hints may name."""
    return {name: field for name, field in fields_of(kind).items() if name not in kind.rejected_options}


def plain_type(annotation: Any) -> Any:
    """Return an annotation without its `| None` and its constraints."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation
