"""Merge flags or keywords, a YAML file and a resumed run's options into one validated config."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from isograd.config.base import Options
from isograd.config.fields import fields_of, flag, plain_type
from isograd.config.hints import unknown_option
from isograd.config.mistakes import missing_files, refuse
from isograd.config.options.method import MethodConfig
from isograd.config.stored import FREE_ON_RESUME, TAKEN_FROM_THE_MODEL, file_options, folder_to_resume, resumed_options
from isograd.config.yaml_file import Entry
from isograd.runs.hub_names import at_revision
from isograd.runs.migrate import rules_of_run

T = TypeVar("T", bound=Options)

# Each pair is two ways to say one thing.
_ALTERNATIVES = [("steps", "epochs"), ("warmup_steps", "warmup_ratio"), ("sampler_url", "start_vllm")]


def resolve(
    kind: type[T],
    command: str,
    given: Mapping[str, Any],
    path: str | None = None,
    spell: Callable[[str], str] = flag,
    found: Sequence[str] = (),
) -> T:
    """Return a command's config. The options `given` override the file at `path`, which overrides a resumed run's.

    One `InputError` lists all mistakes, beginning with the ones that the caller has already `found`.
    In its message, `spell` writes the name of a given option, as a flag or as a keyword.
    """
    mistakes = list(found)
    from_file = file_options(Path(path).expanduser(), kind, command, mistakes) if path else {}
    from_file = _unless_overridden(from_file, given)
    options = {name: entry.value for name, entry in from_file.items()} | dict(given)
    options = {name: value for name, value in options.items() if value is not None or name not in TAKEN_FROM_THE_MODEL}
    resumed = folder_to_resume(options) if issubclass(kind, MethodConfig) else None
    if resumed:
        options = {name: value for name, value in options.items() if value is not None or name in FREE_ON_RESUME}
        stored = _unless_overridden(resumed_options(resumed, kind, command, options, mistakes), options)
        from_file |= stored
        options |= {name: entry.value for name, entry in stored.items()}
    if options.get("revision") and isinstance(options.get("model"), str):
        options["model"] = at_revision(options["model"], str(options.pop("revision")))

    for name, field in fields_of(kind).items():
        value_type = plain_type(field.annotation)
        if get_origin(value_type) is Literal and isinstance(options.get(name), str):
            options[name] = options[name].strip().lower()  # so that AdamW means adamw
        if options.get(name) is True and value_type in (int, float):
            mistakes.append(f"{spell(name) if name in given else name} takes a number, not True")

    def describe(error: ErrorDetails) -> str:
        name, cause = str(error["loc"][0]), _cause(error)
        if error["type"] == "extra_forbidden":
            return unknown_option(name, kind, command)
        if name not in options:
            return f"{spell(name)} is required: {fields_of(kind)[name].description}"
        place = spell(name) if name in given else f"{from_file[name].place}: {name}"
        is_secret = not fields_of(kind)[name].repr
        return f"{place}: {cause[0].lower()}{cause[1:]}" + ("" if is_secret else f", not {error['input']!r:.200}")

    try:
        config = kind.model_validate(options)
    except ValidationError as failure:
        invalid: dict[str, str] = {}  # the first error of each option
        for error in failure.errors():
            if error["loc"]:
                invalid.setdefault(str(error["loc"][0]), describe(error))
        mistakes += [*invalid.values(), *_mistakes_across(kind, options, set(invalid))]
    if mistakes:
        refuse(mistakes + missing_files(options))
    if resumed:
        config = config.with_rules(rules_of_run(resumed))
    return config.resolved()


def _mistakes_across(kind: type[Options], options: Mapping[str, Any], invalid: set[str]) -> list[str]:
    """Return the wrong combinations among the valid options. pydantic checks none while any option is invalid."""
    required = {name for name, field in fields_of(kind).items() if field.is_required()}
    valid = {name: value for name, value in options.items() if name not in invalid}
    try:
        kind.model_validate(valid | dict.fromkeys(required & invalid, "?"))
    except ValidationError as failure:
        mistakes = [line for error in failure.errors() for line in _cause(error).splitlines()]
        return [text for text in mistakes if invalid.isdisjoint(re.findall(r"\w+", text))]
    return []


def _cause(error: ErrorDetails) -> str:
    return error["msg"].removeprefix("Value error, ")


def _unless_overridden(entries: Mapping[str, Entry], stated: Collection[str]) -> dict[str, Entry]:
    """Drop the entries for which an alternative has been stated, such as a file's epochs for the flag --steps."""
    overridden = [name for names in _ALTERNATIVES if any(name in stated for name in names) for name in names]
    return {name: entry for name, entry in entries.items() if name not in overridden}
