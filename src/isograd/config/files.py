"""Options from YAML and flags, checked and merged; and back to YAML."""

import difflib
import types
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from isograd.config.base import Options
from isograd.config.methods import METHODS
from isograd.core.errors import InputError, located, require

# Of the run folder, which config.yaml describes.
FORMAT_VERSION = 1
_MOST_BYTES = 2**20
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

T = TypeVar("T", bound=Options)


def flag(name: str) -> str:
    return "STEP" if name == "step" else "--" + name.replace("_", "-")


def fields_of(kind: type[Options]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def plain_type(annotation: Any) -> Any:
    """Without `| None` and constraints."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation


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
    options = stored | flags
    for name, field in fields_of(kind).items():
        if get_origin(plain_type(field.annotation)) is Literal and isinstance(options.get(name), str):
            options[name] = options[name].strip().lower()  # AdamW
    try:
        return kind.model_validate(options)
    except ValidationError as failure:
        error = failure.errors()[0]
        cause = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            raise InputError(cause) from None
        name = str(error["loc"][0])
        require(error["type"] != "extra_forbidden", unknown_option(name, kind, command))
        if error["type"] == "missing" and len(error["loc"]) == 1:
            raise InputError(f"{flag(name)} is required: {fields_of(kind)[name].description}") from None
        place = flag(name) if name in flags else f"{path}, line {lines[name]}: {name}"
        raise InputError(f"{place}: {cause[0].lower()}{cause[1:]}, not {error['input']!r:.200}") from None


def _read(path: Path, kind: type[Options], command: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The options in a file, and the line of each."""
    options: dict[str, Any] = {}
    lines, known = {}, fields_of(kind)
    # `inspect` reads a training command's file, of which only the options for data concern it.
    passed_over = {name for other in METHODS.values() for name in fields_of(other)} if command == "inspect" else set()
    for key, node in _entries(path):
        name, line = "_".join(str(key.value).lower().replace("-", " ").split()), key.start_mark.line + 1
        with located(f"{path}, line {line}"):
            value = _as_text(node)
            if name == "format_version":
                require(value == str(FORMAT_VERSION), f"format {value} is from another isograd: upgrade")
            elif name == "method" and name not in known:
                require(value == command, f"this file is for isograd {value}, not isograd {command}")
            elif name in known or name.removeprefix("no_") not in passed_over:
                if name.startswith("no_") and name.removeprefix("no_") in known:
                    require(str(value).lower() in _SWITCH, f"{name} must be true or false")
                    name, value = name.removeprefix("no_"), not _SWITCH[value.lower()]
                if name not in known:
                    raise InputError(unknown_option(name, kind, command))
                require(name not in options, f"{name} is set twice. Remove one")
                options[name], lines[name] = value, line
    return options, lines


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        require(len(text) <= _MOST_BYTES, f"{path} is above the limit of 1 MiB for a file of options")
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path given to --config") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: byte {error.position} is not text ({error.reason}). Save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    entries = root.value if root else []
    usable = not root or (isinstance(root, yaml.MappingNode) and all(key.id == "scalar" for key, _ in entries))
    require(usable, f"{path}: expected lines of `key: value`")
    return entries


def _as_text(node: yaml.Node, nested: bool = False) -> Any:
    """Values stay text, as those of flags do. YAML's own types would make 1e-5 a word, 010 eight and `no` false."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    require(not nested, "expected a value or a flat list: options are not nested")
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, nested=True) for item in node.value]
    return {_as_text(key, nested=True): _as_text(value, nested=True) for key, value in node.value}


def to_yaml(config: Options, command: str) -> str:
    options = config.model_dump(mode="json", exclude_none=True, exclude={"overwrite", "resume"})
    return yaml.safe_dump({"format_version": FORMAT_VERSION, "method": command} | options, sort_keys=False)
