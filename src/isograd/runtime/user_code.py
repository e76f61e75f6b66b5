"""Load the user's own functions, from their files or from a Python call, and report their errors."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from isograd.core.errors import InputError, located, require, require_known
from isograd.runtime.code_fingerprint import hash_callable, hash_file_function, underlying_function
from isograd.runtime.redaction import redact
from isograd.runtime.tool import Tool

_user_folders: set[str] = set()  # those that were added to sys.path


@dataclass(frozen=True)
class UserFunction:
    """Holds a user's reward, loss, tool, environment class or agent, and its name in messages and metrics."""

    function: Callable[..., Any]
    name: str
    file: str | None  # where it is defined, if that is known
    label: str
    is_from_spec: bool = False  # it was named as FILE.py:FUNCTION, not passed as an object

    @classmethod
    def load(cls, spec: str) -> Self:
        """Load the function that FILE.py:FUNCTION or MODULE:FUNCTION names."""
        source, _, name = spec.rpartition(":")
        is_file = source.endswith(".py")
        is_module = all(map(str.isidentifier, source.split(".")))
        require((is_file or is_module) and name, f"{spec!r} must have the form FILE.py:FUNCTION or MODULE:FUNCTION")
        source = os.path.expanduser(source)
        require(not is_file or Path(source).is_file(), f"cannot read {source}: no such file. Check the path")
        with user_code_errors(spec, source):
            module = _run_file(Path(source).resolve(), Path(source).read_bytes()) if is_file else _import(source)
        if not callable(getattr(module, name, None)):
            functions = [key for key, value in vars(module).items() if _is_function_or_own_class(value, module)]
            with located(source):
                require_known("function", name, functions)
        if is_file:
            return cls(getattr(module, name), name, source, spec, is_from_spec=True)
        return replace(cls.of(getattr(module, name), name), label=spec)

    @classmethod
    def of(cls, function: Callable[..., Any], name: str) -> Self:
        """Wrap any callable under this name."""
        inner = function.function if isinstance(function, Tool) else function
        parts = vars(inner).values() if inspect.isclass(inner) else [underlying_function(inner)]
        code = next((part.__code__ for part in parts if hasattr(part, "__code__")), None)
        return cls(function, name, code.co_filename if code else None, name)

    def errors(self) -> AbstractContextManager[None]:
        """Report whatever is raised in this block as an error of this function. See `user_code_errors`."""
        return user_code_errors(self.label, self.file)

    def fingerprint(self) -> dict[str, str]:
        """Return the function's name, and hashes that tell whether its code has changed."""
        if self.is_from_spec:
            assert self.file is not None
            return {"name": self.name, **hash_file_function(self.file, self.name)}
        return {"name": self.name, **hash_callable(self.function)}


def name_of(function: Callable[..., Any]) -> str:
    """Return the name of a function, or that of a callable object's class."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _is_function_or_own_class(value: object, module: ModuleType) -> bool:
    return inspect.isfunction(value) or (inspect.isclass(value) and value.__module__ == module.__name__)


def _import(name: str) -> ModuleType:
    """Import a module that is installed, or else one in the working directory."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        _make_neighbours_importable(Path.cwd())
    return importlib.import_module(name)


@cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Run a user's file as a module, only once, so that its functions share their state."""
    spec = importlib.util.spec_from_file_location(f"isograd_user_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _make_neighbours_importable(path.parent)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _make_neighbours_importable(folder: Path) -> None:
    """Let a user's file import those beside it: after installed packages, but before an earlier file's neighbours."""
    others = _user_folders - {str(folder)}
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)  # lazy modules would import on getattr
        package = name.partition(".")[0]
        is_from_another = isinstance(file, str) and any(file.startswith(os.path.join(x, package)) for x in others)
        if is_from_another and PathFinder.find_spec(package, [str(folder)]):
            del sys.modules[name]
    if str(folder) in _user_folders or str(folder) not in sys.path:
        _user_folders.add(str(folder))
        sys.path[:] = [entry for entry in sys.path if entry not in _user_folders] + [str(folder), *sorted(others)]


@contextmanager
def user_code_errors(label: str, file: str | None) -> Iterator[None]:
    """Turn whatever the user's code raises, `exit()` included, into one `InputError` with their file and line.

    A client's error may quote the key that it was given, so the message is redacted.
    """
    process = os.getpid()
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if os.getpid() != process:  # in a child that the code forked, which must not carry on as the trainer
            os._exit(_exit_code(error))
        spellings = (file, str(Path(file).resolve())) if file else ()
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename in spellings]
        place = f" at {file}, line {lines[-1]}" if lines else ""
        if isinstance(error, InputError):
            raise InputError(f"{label}{place}: {redact(str(error))}") from error
        message = f"{label} raised {type(error).__name__}{place}: {redact(str(error))}"
        raise InputError(message.removesuffix(": ")) from error


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    traceback.print_exception(error)
    return 1
