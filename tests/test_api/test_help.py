"""Each command's help opens with an example that works, and lists every option once, under its topic."""

import re
import shlex
import subprocess
import sys

import pytest

from isograd.cli import main, parse
from isograd.config.commands import COMMANDS
from isograd.config.fields import fields_of, flag, offered_fields
from isograd.config.options.methods import METHODS
from isograd.config.topics import TOPICS


def help_of(capsys, *command):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    return capsys.readouterr().out


def example_in(text):
    return [line.strip() for line in text.partition("Example:\n")[2].partition("\n\n")[0].splitlines()]


def test_every_option_has_one_topic():
    options = {name for kind, _ in COMMANDS.values() for name in fields_of(kind)}
    assert sorted(" ".join(TOPICS.values()).split()) == sorted(options), "edit config/topics.py"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help(capsys, command):
    kind, text = COMMANDS[command][0], help_of(capsys, command)
    assert text.startswith(f"{kind.__doc__}\n\nusage: isograd {command}") and "\n" not in kind.__doc__

    lines = [line for line in example_in(text) if line.startswith("isograd") and "--config" not in line]
    assert {parse(shlex.split(line, comments=True)[1:])[0] for line in lines} == {command}

    listed = re.findall(r"^  (--[\w-]+|STEP|RUN)", text, re.MULTILINE)
    common = kind.common_options.split()
    assert 0 < len(common) <= 10 and listed[: len(common)] == [flag(name) for name in common]
    assert all(name in common for name, field in fields_of(kind).items() if field.is_required())
    assert sorted(listed) == sorted([*map(flag, offered_fields(kind)), "--config"])
    assert all(field.description for field in offered_fields(kind).values())


@pytest.mark.slow
@pytest.mark.parametrize("command", [*METHODS, "eval", "export", "inspect"])
def test_the_example_runs_on_a_tiny_model(cli, capsys, command):
    example = example_in(help_of(capsys, command))
    if "runs/my-run" in "".join(example):
        cli.run(f"sft --data {cli.write('d.jsonl', [{'text': 'abc'}])}", "runs/my-run")
    for line in example:
        if line.startswith("echo"):
            subprocess.run(line, shell=True, check=True)
        else:
            line = re.sub(r"HuggingFaceTB/\S+", str(cli.model), line)
            assert main(shlex.split(line, comments=True)[1:]) == 0


def test_the_main_help_says_where_to_start(capsys):
    text = help_of(capsys)
    assert text.index("Where to start:\n  isograd demo") < text.index("Commands:")
    assert re.findall(r"^    (\w+) ", text, re.MULTILINE) == list(COMMANDS)


def test_help_imports_nothing_heavy():
    code = "import atexit, sys, runpy; atexit.register(lambda: print(*sys.modules)); runpy.run_module('isograd')"
    for arguments in (["--version"], ["grpo", "--help"]):
        result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
        assert not {"torch", "transformers", "numpy", "pyarrow"} & set(result.stdout.splitlines()[-1].split())
