"""The manual's flag reference: python -m isograd.config.reference > docs/flags.md"""

from collections import defaultdict

from isograd.config.commands import COMMANDS
from isograd.config.files import fields_of, flag
from isograd.config.flags import describe, metavar

_HEAD = """# Flags

Each flag is also a key of `--config FILE.yaml`, and flags win. A switch has a `--no-` form.
A flag shown with `...` takes several values. `python -m isograd.config.reference` writes this page.
"""


def reference() -> str:
    """Each flag stands once, under the commands for which it means the same."""
    commands_of = defaultdict(list)
    for command, (kind, _) in COMMANDS.items():
        for name, field in fields_of(kind).items():
            usage = flag(name) if name == "step" else f"{flag(name)} {metavar(field, repeated=True)}".strip()
            row = " | ".join(cell.replace("|", r"\|") for cell in (f"`{usage}`", describe(field)))
            commands_of[f"| {row} |\n"].append(command)
    sections = defaultdict(list)
    for row, commands in commands_of.items():
        sections[tuple(commands)].append(row)
    return _HEAD + "".join(
        f"\n## {', '.join(commands)}\n\n| Flag | Meaning |\n|---|---|\n{''.join(sections[commands])}"
        for commands in sorted(sections, key=len, reverse=True)
    )


if __name__ == "__main__":
    print(reference(), end="")
