"""The command line. Nothing heavy is imported until a command runs."""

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
from isograd.config.fields import POSITIONAL, flag, unknown_option
from isograd.config.flags import Parser, add_flags
from isograd.config.resolve import resolve
from isograd.core.errors import InputError, Interrupted, Notice
from isograd.runtime.redaction import without_login

_AUDIT_USAGE = "isograd audit STEP [options]\n       isograd audit --live [options] -- COMMAND"
_SIGNAL_EXIT = 128  # plus the signal's number, as shells report it


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. A signal that stops a run exits, as it would have unhandled."""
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
    """The command's name, and its config."""
    parser = Parser(prog="isograd", description="One batch, one gradient, however it is cut.")
    parser.add_argument("--version", action="version", version=f"isograd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (kind, _) in COMMANDS.items():
        usage = _AUDIT_USAGE if POSITIONAL in kind.model_fields else f"isograd {name} [options]"
        add_flags(commands.add_parser(name, help=kind.__doc__, description=kind.__doc__, usage=usage), kind)

    arguments, script = _split_off_script(list(sys.argv[1:] if arguments is None else arguments))
    namespace, unknown = parser.parse_known_args(arguments)
    flags: dict[str, Any] = vars(namespace) | ({"script": script} if script else {})
    command, config_file = flags.pop("command"), flags.pop("config", None)
    kind, _ = COMMANDS[command]
    return command, resolve(kind, command, flags, config_file, found=_unknown_arguments(unknown, kind, command))


def _split_off_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """What follows -- in `isograd audit --live -- COMMAND` is the command's own, flags and all."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    is_live = arguments[:1] == ["audit"] and "--live" in arguments[:end]
    return (arguments[:end], arguments[end + 1 :]) if is_live else (arguments, [])


def _unknown_arguments(arguments: Sequence[str], kind: type[Options], command: str) -> list[str]:
    """A message for each flag. What follows one is taken to be its value."""
    mistakes: list[str] = []
    for argument in arguments:
        if re.match(r"-+[^-\d.]", argument):
            as_typed = argument.partition("=")[0]  # its value may be a secret
            name = as_typed.lstrip("-")
            mistakes.append(unknown_option(name, kind, command, flag).replace(flag(name), as_typed, 1))
        elif not mistakes:
            mistakes.append(f"unexpected argument {without_login(argument)!r}. See isograd {command} --help")
    return mistakes


def _tidy_messages() -> None:
    """Notices as plain lines. torchao, which PEFT imports if it can, reports CUDA libraries that it does not need."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            show_others(message, category, *where, **more)
        elif os.environ.get("RANK", "0") == "0":
            print(f"note: {message}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it
    warnings.showwarning = show
    warnings.simplefilter("default", Notice)
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").disabled = True
