"""A command's flags, derived from its config model."""

import argparse
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import JsonValue
from pydantic.fields import FieldInfo

from isograd.config.base import Options
from isograd.config.fields import POSITIONAL, fields_of, flag, plain_type
from isograd.core.errors import InputError

_PLACEHOLDERS = {int: "N", float: "X", bool: "", dict[str, str]: "KEY=COLUMN", dict[str, JsonValue]: "KEY=VALUE"}


class Parser(argparse.ArgumentParser):
    """Raises `InputError` where argparse would exit."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would break as soon as a later release added a similar flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Called by argparse for a bad command line."""
        raise InputError(f"{message}. See {self.prog} --help")

    def _parse_optional(self, argument: str) -> Any:
        # argparse takes -0.001 for a value, but -1e-3 for a flag.
        return None if argument[1:2].isdigit() else super()._parse_optional(argument)


class _Once(argparse.Action):
    """Stores an option's value. Where argparse would let the last of two values win, this refuses them."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, spelling: str | None = None
    ) -> None:
        if getattr(namespace, self.dest, values) != values:
            parser.error(f"{flag(self.dest)} is given twice, but takes one value. Remove one")
        setattr(namespace, self.dest, values)


class _Switch(argparse.BooleanOptionalAction, _Once):
    """A flag with a --no- form. It may not be given in both."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, spelling: str | None = None
    ) -> None:
        _Once.__call__(self, parser, namespace, spelling == flag(self.dest))


def add_flags(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    """Values stay strings here. The model converts and checks them, as it does those from YAML."""
    parser.register("action", None, _Once)
    about_config = "Any of the options below as keys. Flags win."
    parser.add_argument("--config", metavar="FILE.yaml", default=argparse.SUPPRESS, help=about_config)
    for name, field in fields_of(kind).items():
        common: dict[str, Any] = {"default": argparse.SUPPRESS, "help": describe(field).replace("%", "%%")}
        value_type = plain_type(field.annotation)
        if name == POSITIONAL:
            parser.add_argument(name, nargs="?", action="store", metavar=flag(name), **common)
        elif value_type is bool:
            parser.add_argument(flag(name), action=_Switch, **common)
        elif get_origin(value_type) in (list, dict):
            parser.add_argument(flag(name), nargs="+", action="extend", metavar=metavar(field), **common)
        elif get_origin(value_type) is tuple:
            parser.add_argument(flag(name), nargs=2, type=_text_or_none, metavar=metavar(field), **common)
        else:
            parser.add_argument(flag(name), metavar=metavar(field), **common)


def _text_or_none(text: str) -> str | None:
    return None if text.lower() in ("null", "none") else text


def metavar(field: FieldInfo, repeated: bool = False) -> str:
    """The placeholder for one value or, if `repeated`, for all that the flag takes."""
    value_type = plain_type(field.annotation)
    container = get_origin(value_type)
    if container in (list, tuple):
        value_type = plain_type(get_args(value_type)[0])
    is_choice = get_origin(value_type) is Literal
    one = "|".join(get_args(value_type)) if is_choice else _PLACEHOLDERS.get(value_type, "TEXT")
    if repeated and container in (list, dict):
        return f"{one} ..."
    if repeated and container is tuple:
        return f"{one} {one}"
    return one


def describe(field: FieldInfo) -> str:
    """An option's help, with its default."""
    text = " ".join((field.description or "").split())
    if field.is_required():
        return f"{text} Required."
    if field.default is None or field.default is False:
        return text
    return f"{text} Default: {'on' if field.default is True else field.default}."
