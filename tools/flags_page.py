"""The manual's flag reference: python -m isograd.config.reference > docs/flags.md"""

from collections import defaultdict

from pydantic.fields import FieldInfo

from isograd.config.commands import COMMANDS
from isograd.config.fields import POSITIONAL, fields_of, flag
from isograd.config.flags import describe, metavar

_HEAD = """# Flags

Each flag is also a key of `--config FILE.yaml`, and flags win. A training command's flags are the keywords of its
[Python call](python.md). A switch has a `--no-` form. A flag shown with `...` takes several values.
`python -m isograd.config.reference` writes this page.
"""


def reference() -> str:
    """Each flag stands once, under the commands for which it means the same."""
    commands_by_row = defaultdict(list)
    for command, (kind, _) in COMMANDS.items():
        for name, field in fields_of(kind).items():
            commands_by_row[_row(name, field)].append(command)
    rows_by_commands = defaultdict(list)
    for row, commands in commands_by_row.items():
        rows_by_commands[tuple(commands)].append(row)

    page = _HEAD
    for group in sorted(rows_by_commands, key=len, reverse=True):
        page += f"\n## {', '.join(group)}\n\n| Flag | Meaning |\n|---|---|\n" + "".join(rows_by_commands[group])
    return page


def _row(name: str, field: FieldInfo) -> str:
    usage = flag(name) if name == POSITIONAL else f"{flag(name)} {metavar(field, repeated=True)}".strip()
    cells = [cell.replace("|", r"\|") for cell in (f"`{usage}`", describe(field))]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    print(reference(), end="")
