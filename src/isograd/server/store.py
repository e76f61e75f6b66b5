"""Keep the server's checkpoints in its state folder, which is laid out as follows.

checkpoints/MODEL/KIND/NAME.safetensors   one file, so that one rename publishes it; its header describes it
checkpoints/MODEL/KIND/NAME.expires       the time at which it is deleted, if any
checkpoints/MODEL/KIND/NAME.files/        for external_weights, the exported folder
scratch/                                  drafts and sampler snapshots, cleared at start
api-key                                   the key, if the server has made one

A checkpoint exists once its .safetensors file does, so that file is written last and deleted first. Files that the
server did not write are left alone.
"""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from isograd.core.errors import InputError, require, require_known
from isograd.runtime.files import atomic_write, make_folder, publish, remove, sync, write_errors
from isograd.server.checkpoint_file import MAX_TIME, read_header, write_checkpoint

KINDS = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:+=@ -]{0,127}")
_SCRATCH_NAME = re.compile(r"isograd-[0-9a-f]{32}")


class MissingError(InputError):
    """Reports a model, checkpoint or request that does not exist. It is answered with a 404."""


def check_name(what: str, name: str) -> str:
    """Return `name` after checking that it is safe as a file name. `what` describes it in the error."""
    rule = "must be up to 128 letters, digits or _.:+=@- and not start with a dot"
    require(_NAME.fullmatch(name), f"{what} {name[:140]!r} {rule}")
    return name


@dataclass(frozen=True)
class CheckpointKey:
    """Names a checkpoint. Its parts are checked, so it cannot point outside the state folder."""

    model_id: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        check_name("the model id", self.model_id)
        require_known("kind of checkpoint", self.kind, KINDS)
        check_name("the checkpoint name", self.name)

    @classmethod
    def parse(cls, path: str) -> "CheckpointKey":
        """Parse a path such as `tinker://MODEL/weights/NAME`."""
        match = re.fullmatch(r"(?:tinker|xorl)://([^/]+)/([^/]+)/([^/]+)", path)
        if match is None:
            raise InputError(f"{path[:200]!r} is not a checkpoint path such as tinker://MODEL/weights/NAME")
        return cls(*match.groups())

    def path(self, scheme: str = "tinker") -> str:
        """Return the path by which clients name the checkpoint."""
        return f"{scheme}://{self.model_id}/{self.kind}/{self.name}"


class Store:
    """Manages the checkpoints and scratch files. Only the store that `writes` locks the folder; other ranks read.

    inputs: the folders of the models that the server has loaded. An export among them is never deleted or replaced.
    """

    def __init__(self, folder: str, writes: bool = True, inputs: Sequence[str] = ()) -> None:
        self._inputs = {Path(name).resolve() for name in inputs}
        self._root, self._scratch = Path(folder, "checkpoints"), Path(folder, "scratch")
        # Otherwise the sweep could find a checkpoint expired, and then delete the one that has just replaced it.
        self._changing = threading.RLock()
        if not writes:
            return
        try:
            self.make_folders()
            self._folder_lock = FileLock(Path(folder, "lock"), thread_local=False)
            self._folder_lock.acquire(blocking=False)  # for the life of the server
            self._clean_up_after_crash()
        except Timeout:
            raise InputError(f"another server is using {folder}: give this one its own --state-dir") from None
        except OSError as error:
            raise InputError(f"cannot use {folder} as --state-dir: {error.strerror}") from None

    def make_folders(self) -> None:
        """Create the store's folders, private to this account. A folder that exists keeps its permissions."""
        for folder in (self._root.parent, self._root, self._scratch):
            if not folder.is_dir():
                make_folder(folder.parent)
                folder.mkdir(mode=0o700, exist_ok=True)
                sync(folder.parent)

    def file(self, key: CheckpointKey) -> Path:
        """Return a checkpoint's file, or raise `MissingError` if it does not exist or has expired."""
        if not self._exists(key):
            raise MissingError(f"there is no checkpoint {key.path()}")
        return self._path(key)

    def exported(self, key: CheckpointKey) -> dict[str, Path]:
        """Return the files of an export, by name."""
        self.file(key)
        require(key.kind == "external_weights", "only weights saved with save_weights_external can be downloaded")
        files = {file.name: file for file in sorted(self._path(key, "files").glob("*")) if file.is_file()}
        require(files, f"the export {key.name} has lost its files: delete it, and save it again")
        return files

    def listing(self, model_id: str | None = None) -> list[tuple[CheckpointKey, dict[str, Any]]]:
        """Return the readable checkpoints of one model or of all, newest first, each with its header."""
        pattern = "*" if model_id is None else check_name("the model id", model_id)
        found = []
        for key in self._keys(pattern, "safetensors"):
            with suppress(InputError, OSError):  # it was just deleted, or is damaged, which a load reports
                file = self.file(key)
                found.append((key, read_header(file) | {"size_bytes": file.stat().st_size}))
        return sorted(found, key=lambda entry: entry[1]["time"], reverse=True)

    def save(
        self,
        key: CheckpointKey,
        tensors: dict[str, Tensor],
        header: dict[str, Any],
        overwrite: bool,
        export: Callable[[Path], None] | None = None,
    ) -> None:
        """Write a checkpoint, which is on the disk when this returns. `export` fills its exported folder."""
        with self._changing, write_errors(self._path(key)):
            self._require_not_input(key)
            if self._exists(key):
                require(overwrite, f"the checkpoint {key.name!r} exists: choose another name, or delete it")
            else:
                self._remove(key)  # an expired checkpoint, or the remains of a crash
            self._finish_or_roll_back(key)
            try:
                self._write_file(self._draft(key, "file"), tensors, header)
                if export is not None:
                    self._swap_export(key, export)
                remove(self._path(key, "expires"))  # first, or a crash could leave the new one with the old expiry
                publish(self._draft(key, "file"), self._path(key))
            finally:
                with suppress(OSError):  # the next change to this checkpoint, or the next start, tries again
                    self._finish_or_roll_back(key)

    def autosave(
        self, model_id: str, instance: str, tensors: dict[str, Tensor], header: dict[str, Any]
    ) -> CheckpointKey:
        """Write the checkpoint `autosave` or, if that name is taken, `autosave-2` and so on.

        `instance` distinguishes this model from earlier ones with the same id, whose autosaves are never replaced.
        """
        with self._changing:
            key = self._own_autosave(model_id, instance) or self._unused_autosave(model_id)
            self.save(key, tensors, header | {"autosave": instance}, overwrite=True)
        return key

    def write_snapshot(self, tensors: dict[str, Tensor], header: dict[str, Any]) -> Path:
        """Write a scratch file in the format of a checkpoint, and return it. The caller must delete it."""
        file = self._new_scratch()
        with write_errors(self._scratch):
            self._write_file(file, tensors, header)
        return file

    def link_snapshot(self, key: CheckpointKey) -> Path:
        """Return a hard link to a checkpoint, which survives its deletion or replacement. The caller deletes it."""
        link = self._new_scratch()
        with write_errors(self._scratch):
            os.link(self.file(key), link)
        return link

    def delete(self, key: CheckpointKey) -> None:
        """Remove a checkpoint, with its export and expiry."""
        with self._changing, write_errors(self.file(key)):
            self._require_not_input(key)
            self._remove(key)

    def expiry(self, key: CheckpointKey) -> float | None:
        """Return the Unix time at which a checkpoint expires, or None. A damaged expiry file counts as none."""
        try:
            expiry = float(self._path(key, "expires").read_text())
        except (OSError, ValueError):
            return None
        return expiry if 0 < expiry < MAX_TIME else None

    def expire_in(self, key: CheckpointKey, seconds: int | None) -> None:
        """Set a checkpoint's time to live. None keeps it for ever."""
        expiry_file = self._path(key, "expires")
        with self._changing, write_errors(expiry_file):
            self.file(key)
            if seconds is None:
                remove(expiry_file)
            else:
                with atomic_write(self._new_scratch(), expiry_file) as draft:
                    draft.write_text(str(time.time() + seconds))

    def delete_expired(self) -> None:
        """Remove every checkpoint whose time is up. One that cannot be removed does not stop the others."""
        for key in self._keys("*", "expires"):
            try:
                with self._changing:
                    if self._has_expired(key):
                        self._remove(key)
            except OSError as error:
                logging.getLogger("isograd").error("could not delete the expired %s: %s", key.path(), error)

    def _clean_up_after_crash(self) -> None:
        for key in {*self._keys("*", "safetensors"), *self._keys("*", "files")}:
            if key.kind == "external_weights":
                self._finish_or_roll_back(key)
        for leftover in self._scratch.iterdir():
            if _SCRATCH_NAME.fullmatch(leftover.name):
                remove(leftover)

    def _write_file(self, file: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
        """Write inside a scratch folder, so that a restart can clear safetensors' own temporary file too."""
        folder = self._new_scratch()
        try:
            folder.mkdir()
            write_checkpoint(folder / "file", tensors, header)
            (folder / "file").rename(file)
        finally:
            with suppress(OSError):  # the next start removes it
                remove(folder)

    def _swap_export(self, key: CheckpointKey, export: Callable[[Path], None]) -> None:
        """Put a new export in place, and keep the old one until `_finish_or_roll_back` has run."""
        new, folder = self._draft(key, "new export"), self._path(key, "files")
        new.mkdir()
        export(new)
        if folder.exists():
            folder.rename(self._draft(key, "old export"))
        publish(new, folder)

    def _finish_or_roll_back(self, key: CheckpointKey) -> None:
        """Clean up after a save or deletion, however far it got, so that the export matches the checkpoint's file."""
        file, old, folder = self._draft(key, "file"), self._draft(key, "old export"), self._path(key, "files")
        if key.kind == "external_weights" and file.exists():  # the checkpoint's file is still a draft
            if old.exists():
                remove(folder)
                old.rename(folder)
            elif not self._path(key).exists():
                remove(folder)
        for leftover in (file, old, self._draft(key, "new export")):
            if leftover.exists():
                remove(leftover)

    def _path(self, key: CheckpointKey, suffix: str = "safetensors") -> Path:
        return self._root / key.model_id / key.kind / f"{key.name}.{suffix}"

    def _new_scratch(self) -> Path:
        return self._scratch / f"isograd-{uuid.uuid4().hex}"

    def _draft(self, key: CheckpointKey, part: str) -> Path:
        """Return a scratch path that depends only on the arguments, so that a restart finds what a crash has left."""
        name = uuid.uuid5(uuid.NAMESPACE_URL, f"{key.path()}/{part}")
        return self._scratch / f"isograd-{name.hex}"

    def _is_input(self, key: CheckpointKey) -> bool:
        folder = self._path(key, "files").resolve()
        return any(path.is_relative_to(folder) for path in self._inputs)

    def _require_not_input(self, key: CheckpointKey) -> None:
        require(not self._is_input(key), f"the export {key.name!r} is the server's --model or --teacher, so it stays")

    def _exists(self, key: CheckpointKey) -> bool:
        return self._path(key).is_file() and not self._has_expired(key)

    def _has_expired(self, key: CheckpointKey) -> bool:
        expiry = self.expiry(key)
        return expiry is not None and expiry <= time.time() and not self._is_input(key)

    def _own_autosave(self, model_id: str, instance: str) -> CheckpointKey | None:
        return next((key for key, header in self.listing(model_id) if header.get("autosave") == instance), None)

    def _unused_autosave(self, model_id: str) -> CheckpointKey:
        names = ("autosave" if number == 1 else f"autosave-{number}" for number in count(1))
        keys = (CheckpointKey(model_id, "weights", name) for name in names)
        return next(key for key in keys if not self._exists(key))

    def _remove(self, key: CheckpointKey) -> None:
        self._finish_or_roll_back(key)
        if key.kind == "external_weights" and self._path(key).is_file():
            self._path(key).rename(self._draft(key, "file"))  # this tells a restart to remove the export too
        else:
            self._path(key).unlink(missing_ok=True)
        if key.kind == "external_weights":
            remove(self._path(key, "files"))
        self._finish_or_roll_back(key)
        self._path(key, "expires").unlink(missing_ok=True)

    def _keys(self, model_pattern: str, suffix: str) -> list[CheckpointKey]:
        keys = []
        for file in self._root.glob(f"{model_pattern}/*/*.{suffix}"):
            with suppress(InputError):  # a stray file, with a name that no checkpoint can have
                keys.append(CheckpointKey(file.parent.parent.name, file.parent.name, file.stem))
        return keys
