"""Write the message for an unknown option. Its hint names the right option, or none."""

import re
from collections.abc import Callable, Collection

from isograd.config.base import Options
from isograd.config.commands import COMMANDS
from isograd.config.fields import POSITIONALS, fields_of, flag, offered_fields, plain_type
from isograd.config.options.method import MethodConfig
from isograd.config.other_trainers import ADVICE, LOOKALIKES, RENAMED

Spell = Callable[[str], str]


def unknown_option(typed: str, kind: type[Options], command: str, spell: Spell = str) -> str:
    """Return the message for an option that a command lacks. `spell` writes a name as a flag or as a key."""
    name = typed.lstrip("-").replace("-", "_").lower()
    hint = _advice(name, kind, command, spell) or _our_name(name, kind, command, spell)
    return f"isograd {command} has no option {typed}. {hint or f'See isograd {command} --help.'}"


def _advice(name: str, kind: type[Options], command: str, spell: Spell) -> str | None:
    """Return what to do in place of another trainer's option, if the advice holds for this command."""
    advice = ADVICE.get(name) or ADVICE.get(name.removeprefix("no_"))
    if not advice or command in ("audit", "export", "view"):  # their options mean other things than in training
        return None
    ours = re.findall(r"{(\w+)}", advice)
    applies = offered_fields(kind).keys() >= set(ours) if ours else issubclass(kind, MethodConfig)
    return advice.format(**{option: spell(option) for option in ours}) if applies else None


def _our_name(name: str, kind: type[Options], command: str, spell: Spell) -> str | None:
    """Return a hint that names our option, for another trainer's name of it or for a typo."""
    fields = offered_fields(kind)
    is_negated, name = name.startswith("no_"), name.removeprefix("no_")
    if RENAMED.get(name) in fields and command != "audit":
        ours, hint = RENAMED[name], "Here it is {}"
    elif meant := _mistyped_option(name, [*fields, "config"] if spell is flag else fields):
        ours, hint = meant, "Did you mean {}?"
    else:
        return None
    if not is_negated:
        return hint.format(spell(ours))
    if ours in fields and plain_type(fields[ours].annotation) is bool:
        return hint.format(flag(f"no_{ours}") if spell is flag else f"{ours} set to false")
    return None


def _mistyped_option(name: str, options: Collection[str]) -> str | None:
    """Return the option that `name` misspells, if there is exactly one. A real name from elsewhere is no typo."""
    if name in options:
        return name  # it was typed with underscores, capitals or a single dash
    of_any_command = {option for kind, _ in COMMANDS.values() for option in fields_of(kind)} - POSITIONALS.keys()
    if name in of_any_command or name in RENAMED or name in ADVICE or name in LOOKALIKES:
        return None
    matches = [option for option in options if _is_one_slip(name.replace("_", ""), option.replace("_", ""))]
    return matches[0] if len(matches) == 1 else None


def _is_one_slip(typed: str, option: str) -> bool:
    """Return whether one added, dropped, wrong or swapped letter at most turns the option into what was typed."""
    if re.findall(r"\d", typed) != re.findall(r"\d", option):
        return False  # beta1 is not beta
    rest, right = typed, option
    while rest and rest[:1] == right[:1]:
        rest, right = rest[1:], right[1:]
    added = rest[1:] == right
    swapped = rest == right[:2][::-1] + right[2:]
    dropped, wrong = rest == right[1:], rest[1:] == right[1:]
    is_long = len(option) >= 5  # in a shorter name, a dropped or wrong letter often makes another word
    return added or swapped or (is_long and (dropped or wrong))
