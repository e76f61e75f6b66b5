"""Derive a command's flags and its help from its class of options."""

import argparse
import textwrap
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import JsonValue
from pydantic.fields import FieldInfo
from typing_extensions import override

from isograd.config.base import Options
from isograd.config.fields import POSITIONALS, fields_of, flag, offered_fields, plain_type
from isograd.config.topics import TOPICS
from isograd.core.errors import InputError

_PLACEHOLDERS = {int: "N", float: "X", bool: "", dict[str, str]: "KEY=COLUMN", dict[str, JsonValue]: "KEY=VALUE"}
_USAGES = {
    "audit": "isograd audit STEP [options]\n       isograd audit --live [options] -- COMMAND",
    "view": "isograd view RUN ... [options]",
}


class Parser(argparse.ArgumentParser):
    """Raises `InputError` where argparse would exit."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would break as soon as a later release added a similar flag.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help")

    def _parse_optional(self, argument: str) -> Any:
        # argparse takes -0.001 for a value, but -1e-3 for a flag.
        return None if argument[1:2].isdigit() else super()._parse_optional(argument)


class _Once(argparse.Action):
    """Stores an option's value. Where argparse would let the last of two values win, this raises an error."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, spelling: str | None = None
    ) -> None:
        if getattr(namespace, self.dest, values) != values:
            parser.error(f"{flag(self.dest)} is given twice, but takes one value. Remove one")
        setattr(namespace, self.dest, values)


class _Switch(argparse.BooleanOptionalAction, _Once):
    """Stores a flag that has a --no- form, and raises an error if both forms are given."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, spelling: str | None = None
    ) -> None:
        _Once.__call__(self, parser, namespace, spelling == flag(self.dest))


def introduction(command: str, kind: type[Options]) -> str:
    """Return the text that opens a command's help: what it does, its usage and an example."""
    required = [f"{flag(name)} {name.upper()}" for name, field in fields_of(kind).items() if field.is_required()]
    usage = _USAGES.get(command) or " ".join(["isograd", command, *required, "[options]"])
    example = textwrap.indent(textwrap.dedent(kind.help_example).strip(), "  ")
    return f"{kind.__doc__}\n\nusage: {usage}\n\nExample:\n{example}"


def add_flags(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    """Add a flag for each option. The help shows the common ones first, and the others by topic."""
    parser.register("action", None, _Once)
    remaining = offered_fields(kind)
    for title, names in {"Common options": kind.common_options, **TOPICS}.items():
        group = parser.add_argument_group(title)  # argparse does not show an empty group
        for name in names.split():
            if name in remaining:
                _add_flag(group, name, remaining.pop(name))

    group = parser.add_argument_group("Other options")
    for name, field in remaining.items():
        _add_flag(group, name, field)
    for name in kind.rejected_options:
        _add_flag(group, name, kind.model_fields[name]).help = argparse.SUPPRESS
    about_config = "A YAML file with any of these options as keys. Flags override it."
    group.add_argument("--config", metavar="FILE.yaml", default=argparse.SUPPRESS, help=about_config)
    group.add_argument("-h", "--help", action="help", help="Show this help.")


def _add_flag(group: argparse._ArgumentGroup, name: str, field: FieldInfo) -> argparse.Action:
    """Add one flag. Its values stay strings, which pydantic converts and checks as it does those from YAML."""
    common: dict[str, Any] = {"default": argparse.SUPPRESS, "help": describe(field).replace("%", "%%")}
    value_type = plain_type(field.annotation)
    if name in POSITIONALS:
        count = "*" if get_origin(value_type) is list else "?"
        return group.add_argument(name, nargs=count, action="store", metavar=flag(name), **common)
    if value_type is bool:
        return group.add_argument(flag(name), action=_Switch, **common)
    if get_origin(value_type) in (list, dict):
        common |= {"nargs": "+", "action": "extend"}
    elif get_origin(value_type) is tuple:
        common |= {"nargs": 2, "type": _text_or_none}
    return group.add_argument(flag(name), metavar=metavar(field), **common)


def _text_or_none(text: str) -> str | None:
    return None if text.lower() in ("null", "none") else text


def metavar(field: FieldInfo, repeated: bool = False) -> str:
    """Return the placeholder for one value of a flag or, if `repeated`, for all the values that it takes."""
    value_type = plain_type(field.annotation)
    container = get_origin(value_type)
    if container in (list, tuple):
        value_type = plain_type(get_args(value_type)[0])
    is_choice = get_origin(value_type) is Literal
    one = "|".join(get_args(value_type)) if is_choice else field.title or _PLACEHOLDERS.get(value_type, "TEXT")
    if repeated and container in (list, dict):
        return f"{one} ..."
    if repeated and container is tuple:
        return f"{one} {one}"
    return one


def describe(field: FieldInfo) -> str:
    """Return an option's help, with its default."""
    text = " ".join((field.description or "").split())
    if field.is_required():
        return f"{text} Required."
    if field.default in (None, []) or field.default is False or "Default: " in text:
        return text
    return f"{text} Default: {'on' if field.default is True else field.default}."
