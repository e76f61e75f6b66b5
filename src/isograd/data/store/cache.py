"""Manage the cache on disk: a folder for each large data set, which later runs reuse and the oldest of which go."""

import fcntl
import os
import re
import secrets
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from isograd.core.errors import InputError, notify
from isograd.runtime.files import write_errors

_DEFAULT_GIB = 20
_IN_USE = "in-use"  # each process that reads an entry holds a shared lock on this file, whose time is the last use
_DRAFT = "draft-"
_ENTRY_NAME = re.compile(rf"({_DRAFT})?[0-9a-f]{{32}}")


class CacheEntry:
    """Holds one folder of the cache, which no process evicts while this object lives.

    key: a hash of all that decides the folder's contents. Without one it is a draft, which is deleted in the end.
    """

    def __init__(self, key: str | None) -> None:
        self._root, is_lasting = _usable_root()
        self.folder = self._root / (key if key and is_lasting else _DRAFT + secrets.token_hex(16))
        with write_errors(self._root), _locked(self._root):
            self._hold()
            _evict(self._root)

    def keep_as(self, key: str) -> None:
        """Give a finished draft its key. If another run has done so first, use that run's folder instead."""
        with write_errors(self._root), _locked(self._root):
            if not (self._root / key).exists():
                self.folder.rename(self._root / key)
            self._release()
            self.folder = self._root / key
            self._hold()

    def _hold(self) -> None:
        self.folder.mkdir(exist_ok=True)
        descriptor = os.open(self.folder / _IN_USE, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)
        self._release = weakref.finalize(self, _let_go, self.folder, descriptor, os.getpid())


def _let_go(folder: Path, descriptor: int, process: int) -> None:
    if folder.name.startswith(_DRAFT) and os.getpid() == process:  # and not in a child that user code has forked
        shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


def _usable_root() -> tuple[Path, bool]:
    """Return the cache's folder and True or, if that cannot be used, one among the temporary files and False."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "isograd")
    root = Path(os.path.expanduser(os.environ.get("ISOGRAD_CACHE") or default), "tokens").absolute()
    try:
        _make_private(root)
    except OSError as error:
        notify(f"tokens are not kept for later runs: {root}: {error.strerror}. Set ISOGRAD_CACHE to another folder")
        root = Path(tempfile.gettempdir(), f"isograd-tokens-{os.geteuid()}")
        with write_errors(root):
            _make_private(root)
        return root, False
    return root, True


def _make_private(root: Path) -> None:
    """Create a folder that only this user can read, since it holds their data, or write, since it holds pickles."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(0, "another user can write it")
    (root / "lock").touch()


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    with (root / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _evict(root: Path) -> None:
    """Delete the drafts of dead runs, and then the least recently used entries until the rest fit the limit."""
    entries = [path for path in root.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
    room = _limit_in_bytes()
    for entry in sorted(entries, key=_last_use, reverse=True):
        with suppress(FileNotFoundError):  # its own run has just deleted it, or renamed a file in it
            room -= sum(file.stat().st_size for file in entry.iterdir())
        if room < 0 or entry.name.startswith(_DRAFT):
            with suppress(BlockingIOError, FileNotFoundError), (entry / _IN_USE).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry, ignore_errors=True)


def _last_use(entry: Path) -> float:
    with suppress(FileNotFoundError):
        return (entry / _IN_USE).stat().st_mtime
    return 0.0


def _limit_in_bytes() -> float:
    given = os.environ.get("ISOGRAD_CACHE_GIB") or _DEFAULT_GIB
    try:
        return float(given) * 2**30
    except ValueError:
        raise InputError(f"ISOGRAD_CACHE_GIB must be a number, not {given!r}") from None
