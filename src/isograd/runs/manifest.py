"""Keep the list of the files that isograd wrote in a run folder. isograd deletes and overwrites no others."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, require
from isograd.runs.layout import MANIFEST
from isograd.runs.migrate import files_of_run_without_manifest, upgraded_recipe
from isograd.runtime.files import ABSENT, atomic_write, read_errors, write_errors
from isograd.runtime.json_values import to_json

DRAFT = ".isograd.draft"
_FORMAT_VERSION = 1


class Manifest:
    """Holds the contents of .isograd.json. A file is listed before it is written, so no crash leaves one unlisted.

    written: the paths that isograd wrote, relative to the run folder. An export is listed file by file.
    stored_recipe: what the run trains, and how. It is saved as it was read, so an earlier run's manifest is unchanged.
    failed_after: the step after which an error last ended the run, if one did.
    written_back: a hash of the weights that the run last copied into a Python caller's model.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.written: set[str] = set()
        self.stored_recipe: dict[str, Any] | None = None
        self.failed_after: int | None = None
        self.written_back: str | None = None
        with read_errors(folder):
            if (folder / MANIFEST).exists():
                self._read()
            else:
                self.written = files_of_run_without_manifest(folder)

    def _read(self) -> None:
        file = self._folder / MANIFEST
        try:
            stored = json.loads(file.read_bytes())
            version = stored["format_version"]
            if version == _FORMAT_VERSION:
                self.written = set(stored["written"])
                self.stored_recipe = stored["recipe"]
                self.failed_after = stored["failed_after"]
                self.written_back = stored.get("written_back")
        except (*ABSENT, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error}). Remove it") from None
        require(version == _FORMAT_VERSION, f"{file} has format {version}, from another isograd: upgrade")

    @property
    def recipe(self) -> dict[str, Any] | None:
        """Return the run's recipe in the current format, if it recorded one. `train.setup.recipe` explains it."""
        return upgraded_recipe(self.stored_recipe) if self.stored_recipe else None

    def files_in(self, name: str) -> set[str]:
        """Return the names of the files that isograd wrote in the export of this name."""
        return {path.partition("/")[2] for path in self.written if path.startswith(f"{name}/")}

    def update(self, add: Iterable[str] = (), drop: Iterable[str] = ()) -> None:
        """Add paths to the list or drop them from it, and save the manifest."""
        self.written = self.written.difference(drop).union(add)
        stored = {"format_version": _FORMAT_VERSION, "written": sorted(self.written)}
        stored |= {"failed_after": self.failed_after, "written_back": self.written_back, "recipe": self.stored_recipe}
        file = self._folder / MANIFEST
        with write_errors(file), atomic_write(self._folder / DRAFT, file) as draft:
            draft.write_text(to_json(stored), encoding="utf-8")
