"""Give an option's name and type as flags, YAML files and messages show them."""

import types
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from isograd.config.base import Options

POSITIONALS = {"step": "STEP", "runs": "RUN"}  # of `isograd audit` and `isograd view`. All other options are flags


def flag(name: str) -> str:
    """Return an option's name as the command line spells it."""
    return POSITIONALS.get(name) or "--" + name.replace("_", "-")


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
