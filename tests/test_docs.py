"""The manual's `python` blocks run, its commands are accepted, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from isograd.cli import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text()
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(block, {})
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (page.parent / path) if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manuals_commands_are_accepted(cli):
    (cli.path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"^```sh\n(.*?)^```", "".join(page.read_text() for page in PAGES), re.MULTILINE | re.DOTALL)
    commands = re.findall(r"(?:^|-m )isograd (.*)", "".join(blocks), re.MULTILINE)
    assert len(commands) > 15
    (cli.path / "runs/a").mkdir(parents=True)
    for command in commands:
        arguments = shlex.split(command, comments=True)
        for name in ("run.yaml", "runs/a/config.yaml"):
            cli.write(name, "model: m\ndata: d.jsonl" + "\nreward: math" * (arguments[0] == "grpo"))
        assert parse(arguments)[0] == arguments[0]
