"""Tell whether a user's function has changed. Comments, layout and line numbers do not count."""

import ast
import dataclasses
import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any


def hash_file_function(file: str, name: str) -> dict[str, str]:
    """Return two hashes: `code` of the whole file, and `definition` of the function and all it depends on there."""
    statements = ast.parse(Path(file).read_bytes()).body
    needed: set[str] = set()
    grown = {name}
    while grown != needed:
        needed = grown
        own = [statement for statement in statements if _names_bound(statement) & needed]
        grown = needed.union(*map(_names_in, own))
    return {"code": _hash(list(map(ast.dump, statements))), "definition": _hash(list(map(ast.dump, own)))}


def _names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def hash_callable(function: Callable[..., Any]) -> dict[str, str]:
    """Return two hashes: `definition` of its bytecode and bound settings, and `code` of nearby plain values too.

    Those may be settings or state, such as a count of calls, and nothing tells which.
    """
    definition = _describe(function)
    return {"code": _hash([definition, _plain_values_around(function)]), "definition": _hash(definition)}


def underlying_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function whose code runs when this callable is called."""
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)


def _describe(value: Any) -> object:
    """Return a description of a value to hash. Of anything that can change during a run, it holds only the type."""
    if _is_plain(value):
        return value
    if isinstance(value, tuple):
        return [_describe(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _describe(value.co_consts)
    if isinstance(value, partial):
        return _describe((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if inspect.isroutine(value):
        function = underlying_function(value)
        keyword_defaults = tuple((getattr(function, "__kwdefaults__", None) or {}).items())
        return _describe((getattr(function, "__code__", None), getattr(function, "__defaults__", ()), keyword_defaults))
    if isinstance(value, type):
        members = [member for base in value.__mro__[:-1] for _, member in sorted(vars(base).items())]
        return value.__name__, _describe(tuple(filter(inspect.isroutine, members)))
    settings: tuple[Any, ...] = ()
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("isograd."):
        # The package's own losses are known by their settings, so that an upgrade does not count as a change.
        settings = tuple((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif callable(value):
        settings = (underlying_function(value),)
    return type(value).__name__, _describe(settings)


def _plain_values_around(function: Callable[..., Any]) -> list[tuple[str, object]]:
    """Return the numbers and strings that a function takes from its closure, its module and its object."""
    while isinstance(function, partial):
        function = function.func
    values = dict(getattr(getattr(function, "__self__", function), "__dict__", {}))
    with suppress(TypeError, ValueError):  # it is built in, or a variable of its closure is not set yet
        variables = inspect.getclosurevars(underlying_function(function))
        values |= {**variables.globals, **variables.nonlocals}
    return [(name, values[name]) for name in sorted(values) if _is_plain(values[name])]


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | bytes)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
