"""The run folder: who may use it, and what may be removed from it."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from isograd.core.errors import InputError, require
from isograd.runs import manifest
from isograd.runs.checkpoint_files import (
    check_removable,
    remove_checkpoints,
    remove_older_checkpoints,
    stored_checkpoints,
)
from isograd.runs.layout import LOGS
from isograd.runs.manifest import Manifest
from isograd.runs.layout import EXPORTS
from isograd.runs.reader import holds_model
from isograd.runs.layout import MODEL_FILES
from isograd.runtime.files import atomic_write, discard, draft_of, make_folder, recover, remove, sync, write_errors

# In the order in which a run is removed. At each point, what is left can still be resumed or started afresh.
_RESULTS = ("checkpoints", *EXPORTS, *LOGS, "curves.svg", "tensorboard")


def new_output(command: str) -> Path:
    """Make a folder with the default name. Runs that start in the same second are numbered."""
    name = time.strftime(f"runs/{command}-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = Path(name if number == 1 else f"{name}-{number}")
        with write_errors(path):
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
    return path


class RunFolder:
    """Only the first rank has one. Creating it checks the folder, and nothing in it changes until `claim`.

    names: the entries that the run will write.
    reuse: the folder may hold a run already, which is to be resumed or overwritten.
    """

    def __init__(self, path: Path, names: set[str], reuse: bool) -> None:
        self.path, self._names = path, names
        existing = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
        require(existing.is_dir(), f"cannot use {path} as the run folder: {existing} is a file")
        require(os.access(existing, os.W_OK), f"cannot use {path} as the run folder: {existing} is not writable")
        self._lock = FileLock(path / ".isograd.lock", blocking=False, thread_local=False)
        self.manifest = Manifest(path)
        self._refuse_foreign_files()
        if self.manifest.written:
            self._acquire()
            self.manifest = Manifest(path)  # the run that held the lock may have written more
        self.earlier_results = [name for name in _RESULTS if name in self.manifest.written and self._holds(name)]
        self._earlier_events = list(path.glob("tensorboard/events.out.tfevents.*"))
        if self.earlier_results and not reuse:
            self.close()
            raise InputError(
                f"{path} already holds a run ({', '.join(self.earlier_results)}). Choose another --output, or pass "
                "--resume or --overwrite"
            )

    def _holds(self, name: str) -> bool:
        if name == "checkpoints":
            return bool(stored_checkpoints(self.path / name))
        return self.has_export(name) if name in EXPORTS else (self.path / name).exists()

    def has_export(self, name: str) -> bool:
        """Whether one of the `EXPORTS` holds a model."""
        return holds_model(self.path / name)

    def _refuse_foreign_files(self) -> None:
        written = self.manifest.written
        # A folder that is not a run's, but looks like one, is some other program's.
        at_risk = self._names if written - {"config.yaml"} else self._names | (set(_RESULTS) - {"best"})
        foreign = {name for name in at_risk - written if os.path.lexists(self.path / name)}
        for name in (self._names | written) - {"checkpoints"}:
            if "/" not in name and (self.path / name).is_symlink():
                foreign.add(name)
        for name in self._names & set(EXPORTS):
            for file in set(MODEL_FILES) - self.manifest.files_in(name):
                if name not in foreign and (self.path / name / file).exists():
                    foreign.add(name)
        require(
            not foreign,
            f"{self.path} holds {', '.join(sorted(foreign))}, which isograd did not write and will not replace. "
            "Choose another --output, or move that away",
        )

    def refuse_inputs_inside(self, inputs: Mapping[Path, str]) -> None:
        """Refuse to replace anything that the run reads. `inputs` gives the option that names each path."""
        replaced = [self.path / name for name in (*_RESULTS, "sampler") if name in self.manifest.written]
        replaced = [path for path in replaced if path.exists()]
        for path, option in inputs.items():
            # Both the way there and the place itself, whatever links lie between.
            spellings = (Path(os.path.abspath(path)), path.resolve())
            places = [place for spelling in spellings for place in (spelling, *spelling.parents) if place.exists()]
            for entry in replaced:
                require(
                    not any(place.samefile(entry) for place in places),
                    f"{option} reads {path}, but this run would replace {entry}. Choose another --output",
                )

    def _acquire(self) -> None:
        with write_errors(self.path), suppress(Timeout):
            self._lock.acquire()
        require(self._lock.is_locked, f"another run is using {self.path}. Wait for it, or choose another --output")

    def claim(self) -> None:
        """Lock the folder, creating it if need be, and put the run's names in the manifest."""
        if not self._lock.is_locked:
            with write_errors(self.path):
                make_folder(self.path)
            self._acquire()
            require(not Manifest(self.path).written, f"another run has started in {self.path}. Choose another --output")
            self._refuse_foreign_files()
        self.manifest.update(add=self._names)

    def recover(self) -> None:
        """Clean up after the writes that a crash cut short."""
        if not self._lock.is_locked:
            return  # no run has written here
        with write_errors(self.path):
            remove(self.path / manifest.DRAFT)
            for name in self.manifest.written & {*EXPORTS, "config.yaml", "curves.svg"}:
                recover(self._draft(name), self.path / name)

    def check_clearable(self) -> None:
        """Refuse now what `clear` could not remove."""
        check_removable(self.path / "checkpoints")

    def clear(self) -> None:
        """Remove the earlier run. The user's own files stay where they are, also inside its folders."""
        self.recover()  # an attempt that has just failed may have left a draft
        with write_errors(self.path):
            for name in _RESULTS:
                if name not in self.manifest.written:
                    continue
                if name == "checkpoints":
                    remove_checkpoints(self.path / name)
                elif name in EXPORTS:
                    self.remove_export(name)
                elif name == "tensorboard":
                    for events in self._earlier_events:
                        events.unlink(missing_ok=True)
                else:
                    remove(self.path / name)
        self.manifest.update(drop=self.manifest.written.intersection(_RESULTS) - self._names)

    def remove_older_checkpoints(self, keep: int) -> None:
        """What a crash kept the last save from removing."""
        root = self.path / "checkpoints"
        with write_errors(root):
            remove_older_checkpoints(root, keep)

    def export(self, name: str, write: Callable[[Path], object]) -> None:
        """Replace one of the `EXPORTS` by what `write` puts in a new folder, and by the user's files from the old."""
        path, earlier = self.path / name, self.manifest.files_in(name)
        with write_errors(path):
            for log in LOGS:  # a model in the folder means that its steps are logged
                if (self.path / log).exists():
                    sync(self.path / log)
            with atomic_write(self._draft(name), path) as draft:
                users = self._copy_users_files(name, draft)
                write(draft)
                files = set(os.listdir(draft)) - users
                self.manifest.update(add=_within(name, files))
        self.manifest.update(drop=_within(name, earlier - files))

    def remove_export(self, name: str) -> None:
        """Remove one of the `EXPORTS`, but not the user's files in it."""
        path = self.path / name
        if not path.exists():
            return
        if set(os.listdir(path)) - self.manifest.files_in(name):
            self.export(name, lambda _: None)
        else:
            with write_errors(path):
                discard(path, self._draft(name))
            self.manifest.update(drop=_within(name, self.manifest.files_in(name)))

    def _copy_users_files(self, name: str, draft: Path) -> set[str]:
        path, ours = self.path / name, self.manifest.files_in(name)
        if path.exists():
            shutil.copytree(path, draft, symlinks=True, ignore=lambda folder, _: ours if folder == str(path) else ())
        draft.mkdir(exist_ok=True)
        return set(os.listdir(draft))

    def replace(self, name: str, text: str) -> None:
        """Write a small file in one step."""
        with write_errors(self.path / name), atomic_write(self._draft(name), self.path / name) as draft:
            draft.write_text(text, encoding="utf-8")

    def _draft(self, name: str) -> Path:
        return draft_of(self.path / name)

    def close(self) -> None:
        """Let other runs use the folder."""
        self._lock.release()


def _within(name: str, files: Iterable[str]) -> set[str]:
    return {f"{name}/{file}" for file in files}
