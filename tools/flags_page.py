"""Generate docs/flags.md from the options' docstrings, grouped by the topics that the help uses."""

from collections import defaultdict

from pydantic.fields import FieldInfo

from isograd.config.commands import COMMANDS
from isograd.config.fields import POSITIONALS, flag, offered_fields
from isograd.config.flags import describe, metavar
from isograd.config.options.methods import METHODS
from isograd.config.topics import TOPICS

_HEAD = f"""# Flags

`isograd COMMAND --help` shows one command's flags, with an example and the common ones first. This page lists all
flags by topic. A bold line names the commands that take the flags below it, and **training** stands for
{", ".join(METHODS)}.

Each flag is also a key in `--config FILE.yaml`, which flags override, and a keyword of the command's
[Python call](training.md#from-python). A switch has a `--no-` form. A flag shown with `...` takes several values.
`make generated` writes this page.
"""


def flags_page() -> str:
    page = _HEAD
    for title, names in TOPICS.items():
        page += f"\n## {title}\n"
        entries = _entries_by_commands(names.split())
        for_training = [commands for commands in entries if commands.startswith(("training", *METHODS))]
        for_others = [commands for commands in entries if commands not in for_training]
        for commands in for_training + for_others:
            page += f"\n**{commands}**\n\n" + "".join(entries[commands])
    return page


def _entries_by_commands(names: list[str]) -> dict[str, list[str]]:
    """Return the entries of these options, each under all the commands for which it means the same."""
    commands_by_entry = defaultdict(list)
    for name in names:
        for command, (kind, _) in COMMANDS.items():
            if field := offered_fields(kind).get(name):
                commands_by_entry[_entry(name, field)].append(command)
    entries_by_commands = defaultdict(list)
    for entry, commands in commands_by_entry.items():
        entries_by_commands[", ".join(commands).replace(", ".join(METHODS), "training")].append(entry)
    return entries_by_commands


def _entry(name: str, field: FieldInfo) -> str:
    usage = flag(name) if name in POSITIONALS else f"{flag(name)} {metavar(field, repeated=True)}".strip()
    return f"- `{usage}`: {describe(field)}\n"
