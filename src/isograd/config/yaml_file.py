"""Read and write options as a YAML file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from isograd import __version__
from isograd.config.base import Options
from isograd.config.fields import fields_of
from isograd.config.hints import unknown_option
from isograd.core.errors import InputError, located, require
from isograd.runs.migrate import RUN_FORMAT

_KNOWN_FORMATS = [str(version) for version in range(1, RUN_FORMAT + 1)]
_LEFT_TO_DEFAULTS = "left_to_defaults"
_MAX_BYTES = 2**20
# A web page gives no-break spaces for spaces. Inside a value they may be meant, and stay.
_AS_SPACES = str.maketrans("\u00a0\u2007\u202f", "   ")
_AROUND_A_VALUE = re.compile(r"^\ufeff?[^\S\n]*(-|[\w-]+:)?[^\S\n]*|(?<=\S)[^\S\n]+(?=#|$)", re.MULTILINE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Entry(NamedTuple):
    """Holds an option's value as text, and the file and line that set it."""

    value: Any
    place: str
    was_default: bool = False  # the file is a run's config.yaml, and that run left the option at its default


def to_yaml(options: Mapping[str, Any], defaults: Mapping[str, Any], command: str, run_format: int) -> str:
    """Return the text of a run's config.yaml. `defaults` are the values of the options that were not stated."""
    heading = {"format_version": run_format, "isograd_version": __version__, "method": command}
    text = yaml.safe_dump({**heading, **options, **defaults}, sort_keys=False)
    return text + yaml.safe_dump({_LEFT_TO_DEFAULTS: list(defaults)}, default_flow_style=None)


def as_in_a_file(value: Any) -> Any:
    """Return the value as `read_options` would read it back from a file."""
    node = yaml.compose(yaml.safe_dump(value), yaml.SafeLoader)
    assert node is not None
    return _as_text(node)


def read_options(path: Path, kind: type[Options], command: str, mistakes: list[str]) -> dict[str, Entry]:
    """Return the options that a file sets. A key may be spelt like its flag, including the --no- form.

    A message for each wrong key is added to `mistakes`. A file that is wrong as a whole raises `InputError`.
    """
    options: dict[str, Entry] = {}
    known, skipped = fields_of(kind), kind.skipped_keys()
    heading: dict[str, Any] = {}  # what a run writes about itself, beside its options
    for key, node in _key_value_nodes(path):
        name = "_".join(str(key.value).lower().replace("-", " ").split())
        place = f"{path}, line {key.start_mark.line + 1}"
        if name in ("format_version", "isograd_version", "method", _LEFT_TO_DEFAULTS) and name not in known:
            with located(place):
                heading[name] = _as_text(node)
                _check_heading(name, heading[name], command)
        elif name.removeprefix("no_") not in skipped:
            try:
                name, value = _option(name, node, kind, command)
                require(name not in options, f"{name} is set twice. Remove one")
                options[name] = Entry(value, place)
            except InputError as error:
                mistakes.append(f"{place}: {error}")
    if "format_version" in heading:
        options.pop("trust_remote_code", None)  # the run may be someone else's, and trust comes only from the caller
    defaults = heading.get(_LEFT_TO_DEFAULTS) or ()
    return {name: entry._replace(was_default=name in defaults) for name, entry in options.items()}


def is_on(value: Any) -> bool:
    """Return whether the value of a switch, from a flag or a file, means on."""
    return str(value).lower() == "1" or _BOOLEANS.get(str(value).lower(), False)


def _check_heading(name: str, value: Any, command: str) -> None:
    if name == "format_version":
        require(value in _KNOWN_FORMATS, f"format {value} is from another isograd. Upgrade isograd to read it")
    elif name == "method":
        require(str(value).strip().lower() == command, f"this file is for isograd {value}, not isograd {command}")


def _option(name: str, node: yaml.Node, kind: type[Options], command: str) -> tuple[str, Any]:
    known = fields_of(kind)
    if name.startswith("no_") and name.removeprefix("no_") in known:
        value = str(_as_text(node)).lower()
        require(value in _BOOLEANS, f"{name} must be true or false")
        return name.removeprefix("no_"), not _BOOLEANS[value]
    if name not in known:
        raise InputError(unknown_option(name, kind, command))
    return name, _with_types(node) if name in ("template_options", "image_options") else _as_text(node)


def _key_value_nodes(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the file's keys and values as YAML nodes, which keep their line numbers and any repeated key."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        require(len(text) <= _MAX_BYTES, f"{path} is above the limit of 1 MiB for a file of options")
        decoded = yaml.reader.Reader(text).buffer.removesuffix("\0")
        root = yaml.compose(_AROUND_A_VALUE.sub(lambda found: found[0].translate(_AS_SPACES), decoded), yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path given to --config") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: byte {error.position} is not text ({error.reason}). Save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    if root is None:
        return []
    is_mapping = isinstance(root, yaml.MappingNode) and all(isinstance(key, yaml.ScalarNode) for key, _ in root.value)
    require(is_mapping, f"{path}: expected lines of `key: value`")
    return root.value


def _with_types(node: yaml.Node) -> Any:
    """Return the node's value with YAML's own types, for an option that does not declare the types of its values."""
    try:
        return yaml.SafeLoader("").construct_document(node)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {getattr(error, 'problem', error)}") from None


def _as_text(node: yaml.Node, nested: bool = False) -> Any:
    """Return the node's value as text, like a flag's. YAML's types would make 1e-5 a word, 010 eight and `no` false."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    require(not nested, "expected a value or a flat list: options are not nested")
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, nested=True) for item in node.value]
    return {_as_text(key, nested=True): _as_text(value, nested=True) for key, value in node.value}
