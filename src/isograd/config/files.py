"""Options from YAML and flags, checked and merged; and back to YAML."""

import difflib
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from isograd.config.base import Options
from isograd.core.errors import InputError, require

# Of the run folder, which config.yaml describes.
FORMAT_VERSION = 1

T = TypeVar("T", bound=Options)


def flag(name: str) -> str:
    return "STEP" if name == "step" else "--" + name.replace("_", "-")


def fields_of(kind: type[Options]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def unknown_option(name: str, kind: type[Options], command: str, spell: Any = str) -> str:
    nearest = difflib.get_close_matches(name, fields_of(kind), n=1, cutoff=0.5)
    hint = f"Did you mean {spell(nearest[0])}?" if nearest else f"See isograd {command} --help."
    return f"isograd {command} has no option {spell(name)}. {hint}"


def resolve(kind: type[T], command: str, flags: dict[str, Any], path: str | None = None) -> T:
    """Flags win over the file."""
    earlier = Path(flags.get("output", ""), "config.yaml")
    inherited = path is None and flags.get("resume") and "output" in flags and earlier.exists()
    path = str(earlier) if inherited else path
    stored, lines = _read(Path(path), kind, command) if path else ({}, {})
    if inherited:  # the run may have moved to other machines
        stored = {name: value for name, value in stored.items() if name not in ("device", "context_parallel")}
    if flags.keys() & {"steps", "epochs"}:  # two ways to say one thing
        stored = {name: value for name, value in stored.items() if name not in ("steps", "epochs")}
    try:
        return kind.model_validate(stored | flags)
    except ValidationError as failure:
        error = failure.errors()[0]
        if not error["loc"]:
            raise InputError(error["msg"].removeprefix("Value error, ")) from None
        name = str(error["loc"][0])
        require(error["type"] != "extra_forbidden", unknown_option(name, kind, command))
        if error["type"] == "missing" and len(error["loc"]) == 1:
            raise InputError(f"{flag(name)} is required: {fields_of(kind)[name].description}") from None
        place = flag(name) if name in flags else f"{path}, line {lines[name]}: {name}"
        raise InputError(f"{place}: {error['msg'].lower()}, not {error['input']!r}") from None


def _read(path: Path, kind: type[Options], command: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The options in a file, and the line of each."""
    try:
        loader = yaml.SafeLoader(path.read_bytes())
        root = loader.get_single_node()
        require(root is None or isinstance(root, yaml.MappingNode), f"{path}: expected lines of `key: value`")
        items = [(key, loader.construct_object(value, deep=True)) for key, value in (root.value if root else ())]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path given to --config") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{place}: not valid YAML: {getattr(error, 'problem', error)}") from None
    options, lines = {}, {}
    for key, value in items:
        name, line = str(key.value).strip().lower().replace("-", "_"), key.start_mark.line + 1
        place = f"{path}, line {line}"
        if name == "format_version":
            require(value == FORMAT_VERSION, f"{place}: format {value} is from another isograd: upgrade")
            continue
        if name == "method":
            require(value == command, f"{place}: this file is for isograd {value}, not isograd {command}")
            continue
        if name.removeprefix("no_") in fields_of(kind) and name.startswith("no_"):
            require(isinstance(value, bool), f"{place}: {name} must be true or false")
            name, value = name.removeprefix("no_"), not value
        require(name in fields_of(kind), f"{place}: {unknown_option(name, kind, command)}")
        require(name not in options, f"{place}: {name} is set twice. Remove one")
        options[name], lines[name] = value, line
    return options, lines


def to_yaml(config: Options, command: str) -> str:
    options = config.model_dump(mode="json", exclude_none=True, exclude={"overwrite", "resume"})
    return yaml.safe_dump({"format_version": FORMAT_VERSION, "method": command} | options, sort_keys=False)
