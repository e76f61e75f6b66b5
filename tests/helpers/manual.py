"""The code blocks of the docs."""

import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(text, language):
    """The fenced blocks in this language, also those that are indented in a list."""
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for _, block in found]


def commands(block):
    """The words of each command in a block of shell."""
    lines = block.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
