"""Which files of a run folder isograd wrote. It deletes and overwrites no others."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, require
from isograd.runs.reader import run_options
from isograd.runtime.files import ABSENT, atomic_write, read_errors, write_errors
from isograd.runtime.json_values import to_json

FILE = ".isograd.json"
DRAFT = ".isograd.draft"
_FORMAT_VERSION = 1
EXPORTS = ("best", "merged", "model")
# What transformers and PEFT write. For a folder with no manifest, there is only this to go by.
_EXPORTED_FILES = (
    *("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "value_head.safetensors", "best.json", "isograd.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)


def names_written(options: Mapping[str, Any], method: str) -> set[str]:
    """The entries of the run folder that a run with these options writes."""
    names = {"config.yaml", "metrics.jsonl", "speed.jsonl", "curves.svg", "checkpoints", "model"}
    if method not in ("sft", "dpo", "kto", "reward"):
        names.add("samples.jsonl")
    if options.get("merge_lora"):
        names.add("merged")
    if options.get("keep_best"):
        names.add("best")
    if options.get("sampler_url"):
        names.add("sampler")
    if "tensorboard" in (options.get("trackers") or ()):
        names.add("tensorboard")
    return names


class Manifest:
    """A name enters it before its file is written, so that a crash leaves nothing unaccounted for.

    written: paths within the run folder. An export is listed file by file.
    recipe: what the run trains, and how. See `train.recipe`.
    failed_after: the step after which an error last ended the run, if one did.
    written_back: a hash of the weights with which the run last left a Python caller's model.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.written: set[str] = set()
        self.recipe: dict[str, Any] | None = None
        self.failed_after: int | None = None
        self.written_back: str | None = None
        with read_errors(folder):
            if (folder / FILE).exists():
                self._read()
            else:
                self._infer()

    def _read(self) -> None:
        file = self._folder / FILE
        try:
            stored = json.loads(file.read_bytes())
            version = stored["format_version"]
            if version == _FORMAT_VERSION:
                self.written = set(stored["written"])
                self.recipe, self.failed_after = stored["recipe"], stored["failed_after"]
                self.written_back = stored.get("written_back")
        except (*ABSENT, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error}). Remove it") from None
        require(version == _FORMAT_VERSION, f"{file} has format {version}, from another isograd: upgrade")

    def _infer(self) -> None:
        """From config.yaml, if it is a run's."""
        if (options := run_options(self._folder)) is None:
            return
        self.written = {"config.yaml"}
        if not (self._folder / "speed.jsonl").exists() and not (self._folder / "metrics.jsonl").exists():
            if (self._folder / "samples.jsonl").exists():  # the run failed in its first step
                self.written.add("samples.jsonl")
            return  # anything else is not from this config.yaml, which may be a copy
        self.written = names_written(options, options.get("method", ""))
        for name in self.written & set(EXPORTS):
            patterns = list(_EXPORTED_FILES)
            if (self._folder / name / "adapter_config.json").exists():
                patterns.append("README.md")  # PEFT's model card
            files = [file.name for file in (self._folder / name).glob("*")]
            self.written |= {f"{name}/{file}" for file in files if any(fnmatch(file, x) for x in patterns)}

    def files_in(self, name: str) -> set[str]:
        """Of an export, the entries that isograd wrote."""
        return {path.partition("/")[2] for path in self.written if path.startswith(f"{name}/")}

    def update(self, add: Iterable[str] = (), drop: Iterable[str] = ()) -> None:
        """Change the list, and store the manifest."""
        self.written = self.written.difference(drop).union(add)
        stored = {"format_version": _FORMAT_VERSION, "written": sorted(self.written)}
        stored |= {"failed_after": self.failed_after, "written_back": self.written_back, "recipe": self.recipe}
        file = self._folder / FILE
        with write_errors(file), atomic_write(self._folder / DRAFT, file) as draft:
            draft.write_text(to_json(stored), encoding="utf-8")
