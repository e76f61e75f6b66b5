"""Tests build a command line from a usual one and their own flags, which are meant to win."""

from typing import get_origin

from isograd.config.commands import COMMANDS
from isograd.config.fields import fields_of, plain_type


def with_overrides(arguments):
    """The arguments with only the last use of each option that takes one value."""
    fields = fields_of(COMMANDS[arguments[0]][0]) if arguments[0] in COMMANDS else {}
    uses = [[]]
    for argument in arguments:
        if argument.startswith("--"):
            uses.append([])
        uses[-1].append(argument)
    names = [use[0].removeprefix("--").removeprefix("no-").replace("-", "_") for use in uses]

    def is_overridden(index):
        field = fields.get(names[index])
        takes_one = field is not None and get_origin(plain_type(field.annotation)) not in (list, dict)
        return takes_one and names[index] in names[index + 1 :]

    return [argument for index, use in enumerate(uses) if not is_overridden(index) for argument in use]
