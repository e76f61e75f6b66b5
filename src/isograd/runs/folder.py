"""Write to a run folder safely: lock it, replace files atomically, and remove only what isograd itself wrote."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isograd.core.errors import InputError, notify, require
from isograd.runs.card_mark import is_users_card
from isograd.runs.checkpoint_files import check_removable, remove_checkpoints, remove_older_checkpoints
from isograd.runs.layout import (
    CARD,
    CHECKPOINTS,
    CONFIG,
    CURVES,
    EXPORTS,
    IMAGE_PATH,
    LOGS,
    MODEL_FILES,
    SAMPLE_IMAGES,
    VOCABULARY,
)
from isograd.runs.logs import LogEnds, Row, append_rows, sync_logs, truncate_logs
from isograd.runs.manifest import DRAFT as MANIFEST_DRAFT, Manifest
from isograd.runs.reader import holds_model, run_checkpoints, run_metrics, run_options
from isograd.runtime.files import atomic_write, discard, draft_of, make_folder, recover, remove, write_errors

# A run's results are removed in this order, so that what a crash leaves can always be resumed or started afresh.
_RESULTS = (CHECKPOINTS, *EXPORTS, *LOGS, SAMPLE_IMAGES, CURVES, VOCABULARY, "tensorboard")


def new_output(command: str) -> Path:
    """Create a run folder with the default name. Runs that start in the same second are numbered."""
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
    """Writes the files of one run. Creating it checks the folder, and nothing in the folder changes until `claim`.

    Only the first rank has one. `train.saving.run_writer` shares its results and errors with the others.

    names: the files and folders that the run will write.
    reuse: whether the folder may already hold a run, which is to be resumed or overwritten.
    patience: the seconds to wait for another run to let go of the folder.
    """

    def __init__(self, path: Path, names: set[str], reuse: bool, patience: float = 0) -> None:
        self.path, self._names = path, names
        existing = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
        require(existing.is_dir(), f"cannot use {path} as the run folder: {existing} is a file")
        require(os.access(existing, os.W_OK), f"cannot use {path} as the run folder: {existing} is not writable")
        self._lock = FileLock(path / ".isograd.lock", timeout=patience, thread_local=False)
        self.manifest = Manifest(path)
        self._check_no_foreign_files()
        if self.manifest.written:
            self._acquire_lock()
            self.manifest = Manifest(path)  # the run that held the lock may have written more
        written = self.manifest.written - {VOCABULARY}  # a run that fails before it logs anything has that too
        self._earlier_results = [name for name in _RESULTS if name in written and self._holds(name)]
        self._earlier_events = list(path.glob("tensorboard/events.out.tfevents.*"))
        # These writes wait for `replace_earlier_run`.
        self._deferred: list[Callable[[], None]] = []
        if self._earlier_results and not reuse:
            self.close()
            raise InputError(
                f"{path} already holds a run ({', '.join(self._earlier_results)}). Choose another --output, or pass "
                "--resume or --overwrite"
            )

    def _holds(self, name: str) -> bool:
        if name == CHECKPOINTS:
            return bool(run_checkpoints(self.path))
        return self.has_export(name) if name in EXPORTS else (self.path / name).exists()

    def has_export(self, name: str) -> bool:
        """Return whether the export of this name holds a model."""
        return holds_model(self.path / name)

    def _has_own_export(self, name: str) -> bool:
        return name in self.manifest.written and self.has_export(name)

    def _check_no_foreign_files(self) -> None:
        """Check that the run would replace no file that isograd did not write, and write through no symbolic link."""
        written, at_risk = self.manifest.written, set(self._names)
        if not written - {CONFIG}:  # if no run has written here, whatever looks like a result is another program's
            at_risk |= set(_RESULTS) - {"best"}
        foreign = {name for name in at_risk - written if os.path.lexists(self.path / name)}
        for name in (self._names | written) - {CHECKPOINTS}:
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

    def check_replaceable(self, inputs: Mapping[Path, str], overwrite: bool) -> None:
        """Check that the run would replace nothing that it reads, and that it could remove the run that it overwrites.

        `inputs` maps each path that the run reads to the flag that names it.
        """
        replaced = [self.path / name for name in (*_RESULTS, "sampler") if name in self.manifest.written]
        replaced = [path for path in replaced if path.exists()]
        for path, option in inputs.items():
            # Look at every folder on the way to the input, both with and without following symbolic links.
            as_given, resolved = Path(os.path.abspath(path)), path.resolve()
            places = [place for place in (as_given, *as_given.parents, resolved, *resolved.parents) if place.exists()]
            for entry in replaced:
                require(
                    not any(place.samefile(entry) for place in places),
                    f"{option} reads {path}, but this run would replace {entry}. Choose another --output",
                )
        if overwrite:
            check_removable(self.path)

    def is_finished(self, steps: int, saves_checkpoints: bool) -> bool:
        """Return whether a run with no checkpoint has taken all its steps. Reject a resume that would lose work."""
        self._recover()
        if self.has_export("model"):
            logged = len(run_metrics(self.path))
            require(
                logged == steps,
                f"{self.path} has a model after {logged} steps, but no checkpoint to continue from. To be made longer, "
                f"a run needs --save-every. Start a new one from --model {self.path / 'model'}",
            )
            return True
        # A run that saves checkpoints has not even reached its first, so its best/ is soon made again.
        for name in ("merged",) if saves_checkpoints else ("merged", "best"):
            require(
                not self._has_own_export(name),
                f"{self.path} has neither a checkpoint nor model/ to resume from, and starting again would remove "
                f"{name}/. Choose another --output, or pass --overwrite",
            )
        notify(f"{self.path} holds no checkpoint, so the run starts at its first step")
        return False

    def check_finished_run_options(self, options: Mapping[str, Any]) -> None:
        """Reject options that could have no effect, because the run is finished and has no checkpoint."""
        stored = run_options(self.path) or {}
        require(
            options["keep_best"] in (None, stored.get("keep_best")),
            f"the run in {self.path} is finished, so --keep-best has no models to choose from. Start a new run",
        )
        will_merge = options["merge_lora"] and not self._has_own_export("merged")
        require(
            will_merge or options["save_dtype"] in (None, stored.get("save_dtype")),
            f"the run in {self.path} is finished, so --save-dtype comes too late. Use isograd export --dtype",
        )

    def _acquire_lock(self) -> None:
        with write_errors(self.path), suppress(Timeout):
            self._lock.acquire()
        require(self._lock.is_locked, f"another run is using {self.path}. Wait for it, or choose another --output")

    def claim(self) -> None:
        """Create and lock the folder, and list the run's files in the manifest. The run may then write to it."""
        if not self._lock.is_locked:
            with write_errors(self.path):
                make_folder(self.path)
            self._acquire_lock()
            require(not Manifest(self.path).written, f"another run has started in {self.path}. Choose another --output")
            self._check_no_foreign_files()
        self.manifest.update(add=self._names)
        self._recover()

    def _recover(self) -> None:
        """Clean up after any write that a crash interrupted."""
        if not self._lock.is_locked:
            return  # no run has written here
        with write_errors(self.path):
            remove(self.path / MANIFEST_DRAFT)
            for name in self.manifest.written & {*EXPORTS, CONFIG, CURVES}:
                recover(draft_of(self.path / name), self.path / name)

    def start_afresh(self, config_text: str, recipe: dict[str, Any]) -> bool:
        """Start a run at step 0, and return whether the folder still holds the results of an earlier run.

        If it does, nothing changes until `replace_earlier_run`, so that a run which fails at once destroys nothing.
        """

        def start() -> None:
            # The options go first. Otherwise --resume after a crash could start with those of the overwritten run.
            self.replace(CONFIG, config_text)
            self._remove_earlier_run()
            self.manifest.failed_after = self.manifest.written_back = None
            self.manifest.stored_recipe = recipe
            self.manifest.update()

        if self._earlier_results:
            self._deferred.append(start)
        else:
            start()
        return bool(self._deferred)

    def replace_earlier_run(self) -> None:
        """Do the writes that were deferred: remove the earlier run, and log what this run has done so far."""
        for write in self._deferred:
            write()
        self._deferred = []

    def _remove_earlier_run(self) -> None:
        """Remove the earlier run's results. The user's own files stay, even those inside its folders."""
        self._recover()  # an attempt that has just failed may have left a draft
        with write_errors(self.path):
            for name in _RESULTS:
                if name not in self.manifest.written:
                    continue
                if name == CHECKPOINTS:
                    remove_checkpoints(self.path)
                elif name in EXPORTS:
                    self.remove_export(name)
                elif name == SAMPLE_IMAGES:
                    self._remove_images()
                elif name == "tensorboard":
                    for events in self._earlier_events:
                        events.unlink(missing_ok=True)
                else:
                    remove(self.path / name)
        self.manifest.update(drop=self.manifest.written.intersection(_RESULTS) - self._names)

    def _remove_images(self) -> None:
        for file in self.path.glob(f"{SAMPLE_IMAGES}/*"):
            if IMAGE_PATH.fullmatch(f"{SAMPLE_IMAGES}/{file.name}"):
                file.unlink()
        with suppress(OSError):  # it holds files of the user's
            (self.path / SAMPLE_IMAGES).rmdir()

    def resume(self, config_text: str, recipe: dict[str, Any], ends: LogEnds, keep_checkpoints: int) -> None:
        """Continue a run from its checkpoint: save its options, and drop whatever it logged after that checkpoint."""
        self.replace(CONFIG, config_text)
        with write_errors(self.path):
            truncate_logs(self.path, ends, self.manifest.written)
        with write_errors(self.path / CHECKPOINTS):
            remove_older_checkpoints(self.path, keep_checkpoints)  # a crash may have kept the last save from doing so
        self.manifest.stored_recipe = recipe
        self.manifest.update()

    def log(self, name: str, rows: list[Row]) -> None:
        """Append rows to one of the logs, or hold them back while the folder still holds an earlier run."""
        if self._deferred:
            self._deferred.append(partial(append_rows, self.path / name, rows))
        else:
            append_rows(self.path / name, rows)

    def store_image(self, name: str, content: Callable[[], bytes]) -> None:
        """Save an image that a log names, unless it is there already. It is held back as a log is."""

        def store() -> None:
            path = self.path / name
            if not path.exists():
                with write_errors(path):
                    path.parent.mkdir(exist_ok=True)
                    with atomic_write(draft_of(path), path) as draft:
                        draft.write_bytes(content())

        if self._deferred:
            self._deferred.append(store)
        else:
            store()

    def write_vocabulary(self, to_text: Callable[[], str]) -> None:
        """Save the tokenizer by which the logs' ids are read, if the run logs any. It is held back as a log is."""
        if VOCABULARY in self._names and self._deferred:
            self._deferred.append(partial(self.replace, VOCABULARY, to_text()))
        elif VOCABULARY in self._names:
            self.replace(VOCABULARY, to_text())

    def note_failure(self, step: int) -> None:
        """Try to record that an error ended the run after this step. It may then resume with a corrected loss."""
        if not self._deferred:
            self.manifest.failed_after = step
            with suppress(InputError):
                self.manifest.update()

    def note_write_back(self, weights_hash: str) -> None:
        """Record the weights that the run copied into the caller's model, so that a resume accepts that one change."""
        self.manifest.written_back = weights_hash
        self.manifest.update()

    def export(self, name: str, write: Callable[[Path], object]) -> None:
        """Replace an export atomically with what `write` puts in a new folder. The user's files in it are kept."""
        path, earlier_files = self.path / name, self.manifest.files_in(name)
        with write_errors(path):
            sync_logs(self.path)
            with atomic_write(draft_of(path), path) as draft:
                users_files = self._copy_users_files(name, draft)
                write(draft)
                files = set(os.listdir(draft)) - users_files
                self.manifest.update(add=_within(name, files))
        self.manifest.update(drop=_within(name, earlier_files - files))

    def remove_export(self, name: str) -> None:
        """Remove an export, but keep the user's files in it."""
        path = self.path / name
        if not path.exists():
            return
        if set(os.listdir(path)) - self._our_files_in(name):
            self.export(name, lambda _: None)
        else:
            with write_errors(path):
                discard(path, draft_of(path))
            self.manifest.update(drop=_within(name, self.manifest.files_in(name)))

    def _our_files_in(self, name: str) -> set[str]:
        return self.manifest.files_in(name) - ({CARD} if is_users_card(self.path / name / CARD) else set())

    def _copy_users_files(self, name: str, draft: Path) -> set[str]:
        path, ours = self.path / name, self._our_files_in(name)
        if path.exists():
            shutil.copytree(path, draft, symlinks=True, ignore=lambda folder, _: ours if folder == str(path) else ())
        draft.mkdir(exist_ok=True)
        return set(os.listdir(draft))

    def replace(self, name: str, text: str) -> None:
        """Write a small text file atomically."""
        path = self.path / name
        with write_errors(path), atomic_write(draft_of(path), path) as draft:
            draft.write_text(text, encoding="utf-8")

    def close(self) -> None:
        """Unlock the folder, so that other runs can use it."""
        self._lock.release()


def _within(name: str, files: Iterable[str]) -> set[str]:
    return {f"{name}/{file}" for file in files}
