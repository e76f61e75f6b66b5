"""Parse the command line and run a command. Nothing heavy is imported until the command runs."""

import argparse
import importlib
import io
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from isograd import __version__
from isograd.config.base import Options
from isograd.config.commands import COMMANDS
from isograd.config.fields import flag
from isograd.config.flags import Parser, add_flags, introduction
from isograd.config.hints import unknown_option
from isograd.config.resolve import resolve
from isograd.core.errors import InputError, Interrupted, Notice
from isograd.runtime.redaction import without_login

_INTRODUCTION = """Post-training for language models: one batch, one gradient, however it is cut.

usage: isograd COMMAND [options]

Where to start:
  isograd demo            train a small model, in about five minutes on a CPU
  isograd sft --help      fine-tune on your own data; each command's help opens with an example
  isograd grpo --help     train by RL, with a reward
  isograd audit --help    check another trainer"""
_SIGNAL_EXIT = 128  # plus the signal's number, as shells report it


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. If a signal stops the run, exit with that signal's code."""
    try:
        command, config = parse(arguments)
        _, module = COMMANDS[command]
        with warnings.catch_warnings():
            _tidy_messages()
            return importlib.import_module(f"isograd.{module}").main(config) or 0
    except InputError as error:
        print(f"isograd: error: {error}", file=sys.stderr)
        return 2
    except Interrupted as interrupt:
        if interrupt.finished:
            return 0
        raise SystemExit(_SIGNAL_EXIT + interrupt.number) from None
    except KeyboardInterrupt:
        return _SIGNAL_EXIT + signal.SIGINT


def parse(arguments: Sequence[str] | None) -> tuple[str, Options]:
    """Return the command's name and its config."""
    parser = Parser(prog="isograd", usage=argparse.SUPPRESS, description=_INTRODUCTION)
    parser.add_argument("--version", action="version", version=f"isograd {__version__}")
    commands = parser.add_subparsers(title="Commands", prog="isograd", dest="command", required=True, metavar="COMMAND")
    for name, (kind, _) in COMMANDS.items():
        subparser = commands.add_parser(name, help=kind.__doc__, usage=argparse.SUPPRESS, add_help=False)
        subparser.description = introduction(name, kind)
        add_flags(subparser, kind)

    arguments, script = _split_off_script(list(sys.argv[1:] if arguments is None else arguments))
    namespace, unknown = parser.parse_known_args(arguments)
    flags: dict[str, Any] = vars(namespace) | ({"script": script} if script else {})
    command, config_file = flags.pop("command"), flags.pop("config", None)
    kind, _ = COMMANDS[command]
    return command, resolve(kind, command, flags, config_file, found=_unknown_arguments(unknown, kind, command))


def _split_off_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split `isograd audit --live -- COMMAND` into isograd's arguments and the script's command."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    is_live = arguments[:1] == ["audit"] and "--live" in arguments[:end]
    return (arguments[:end], arguments[end + 1 :]) if is_live else (arguments, [])


def _unknown_arguments(arguments: Sequence[str], kind: type[Options], command: str) -> list[str]:
    """Return a message for each unknown flag. The words after such a flag are taken to be its values."""
    mistakes: list[str] = []
    for argument in arguments:
        if re.match(r"-+[^-\d.]", argument):
            as_typed = argument.partition("=")[0]  # its value may be a secret
            mistakes.append(unknown_option(as_typed, kind, command, flag))
        elif not mistakes:
            mistakes.append(f"unexpected argument {without_login(argument)!r}. See isograd {command} --help")
    return mistakes


def _tidy_messages() -> None:
    """Print notices as plain lines, escape what stdout cannot encode, and silence two noisy loggers."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            show_others(message, category, *where, **more)
        elif os.environ.get("RANK", "0") == "0":
            print(f"note: {message}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # covers lone surrogates, as stderr does by default
    warnings.showwarning = show
    warnings.simplefilter("default", Notice)
    logging.getLogger("torchao").setLevel(logging.ERROR)  # PEFT imports it, and it warns of unneeded CUDA libraries
    logging.getLogger("torch.utils._pytree").disabled = True
