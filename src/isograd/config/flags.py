"""A command's flags, derived from its config model."""

import argparse
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from isograd.config.base import Options
from isograd.config.files import fields_of, flag, plain_type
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
        inner = plain_type(field.annotation)
        options: dict[str, Any] = {"metavar": metavar(field)}
        if inner is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(inner) in (list, dict):
            options |= {"nargs": "+", "action": "extend"}
        elif get_origin(inner) is tuple:
            options |= {"nargs": 2, "type": lambda text: None if text.lower() in ("null", "none") else text}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=describe(field).replace("%", "%%"), **options)


def metavar(field: FieldInfo, repeated: bool = False) -> str:
    """Of one value or, if `repeated`, of all that the flag takes."""
    outer = plain_type(field.annotation)
    inner = plain_type(get_args(outer)[0]) if get_origin(outer) in (list, tuple) else outer
    names = {int: "N", float: "X", bool: "", dict[str, str]: "KEY=COLUMN"}
    one = "|".join(get_args(inner)) if get_origin(inner) is Literal else names.get(inner, "TEXT")
    return one + {list: " ...", dict: " ...", tuple: f" {one}"}.get(get_origin(outer), "") * repeated


def describe(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if field.is_required():
        return f"{text} Required."
    if field.default is None or field.default is False:
        return text
    return f"{text} Default: {'on' if field.default is True else field.default}."
