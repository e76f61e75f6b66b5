"""A command's flags, derived from its config model."""

import argparse
import types
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from isograd.config.base import Options
from isograd.config.files import fields_of, flag
from isograd.core.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would break as soon as a later release added a similar flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help")

    def _parse_optional(self, argument: str) -> Any:
        # argparse takes -0.001 for a value, but -1e-3 for a flag.
        return None if argument[1:2].isdigit() else super()._parse_optional(argument)


def add_flags(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    """Values stay strings here. The model converts and checks them, as it does those from YAML."""
    parser.add_argument("--config", metavar="FILE.yaml", help="Any of the options below as keys. Flags win.")
    for name, field in fields_of(kind).items():
        if name == "step":  # the one positional argument
            parser.add_argument(name, nargs="?", metavar="STEP", default=argparse.SUPPRESS, help=describe(field))
            continue
        inner = _plain(field.annotation)
        options: dict[str, Any] = {"metavar": metavar(field)}
        if inner is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(inner) is list:
            options |= {"nargs": "+", "action": "extend"}
        elif get_origin(inner) is tuple:
            options |= {"nargs": 2, "type": lambda text: None if text.lower() in ("null", "none") else text}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=describe(field).replace("%", "%%"), **options)


def metavar(field: FieldInfo) -> str:
    inner = _plain(field.annotation)
    if get_origin(inner) in (list, tuple):
        inner = _plain(get_args(inner)[0])
    if get_origin(inner) is Literal:
        return "|".join(get_args(inner))
    return {int: "N", float: "X", bool: ""}.get(inner, "TEXT")


def describe(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if field.is_required():
        return f"{text} Required."
    if field.default is None or field.default is False:
        return text
    return f"{text} Default: {'on' if field.default is True else field.default}."


def _plain(annotation: Any) -> Any:
    """Without `| None` and constraints."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation
