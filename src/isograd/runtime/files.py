"""Decode text files, and write files so that a crash leaves either the old state or the new one."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from isograd.core.errors import InputError

# These errors mean that a file does not exist. Any other OSError says nothing about that, and may be temporary.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# safetensors, tokenizers and torch report an OSError as an error of their own, which holds one of these texts.
_FILE_ERROR_TEXTS = ("(os error ", "unable to open file")


def open_text(stream: io.BufferedReader, encoding: str | None = None) -> io.TextIOWrapper:
    """Decode a binary stream: as `encoding` if one is named, or else as the UTF-8, UTF-16 or UTF-32 that it is."""
    return io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)))


def write_errors(path: Path) -> AbstractContextManager[None]:
    """Turn a failure to write in this block, such as a full disk, into an `InputError` that names `path`."""
    return _file_errors(f"cannot write {path}")


def read_errors(path: Path) -> AbstractContextManager[None]:
    """Turn a failure to read in this block into an `InputError` that names `path`."""
    return _file_errors(f"cannot read {path}")


@contextmanager
def _file_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure}: {error.strerror or error}") from None
    except Exception as error:
        if not any(text in str(error) for text in _FILE_ERROR_TEXTS):
            raise
        raise InputError(f"{failure}: {error}") from None


def draft_of(path: Path) -> Path:
    """Return where to write a file or folder until it is complete: a hidden name that no user would choose."""
    return path.with_name(f".isograd-{path.name}.draft")


@contextmanager
def atomic_write(draft: Path, path: Path) -> Iterator[Path]:
    """Let the block write a file or folder to `draft`. Move it to `path` if the block succeeds, or else delete it."""
    recover(draft, path)
    try:
        yield draft
        publish(draft, path)
    except BaseException:
        with suppress(OSError):  # the first error is the one to report, and the next write cleans up too
            recover(draft, path)
        raise


def publish(draft: Path, path: Path) -> None:
    """Flush a finished file or folder to the disk, and move it from `draft` to `path`."""
    for part in [*draft.rglob("*"), draft]:
        if not part.is_symlink():
            sync(part)
    make_folder(path.parent)
    if path.is_dir():
        path.rename(_replaced(draft))  # one rename cannot replace a folder
    draft.replace(path)
    sync(path.parent)
    recover(draft, path)


def make_folder(path: Path) -> None:
    """Create a folder and its missing parents, and flush them to the disk so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def recover(draft: Path, path: Path) -> None:
    """Clean up after a write to `path`. If it stopped with no folder at `path`, put the old folder back."""
    remove(draft)
    if _replaced(draft).exists():
        if path.exists():
            discard(_replaced(draft), draft)
        else:
            _replaced(draft).rename(path)


def _replaced(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}-replaced")


def discard(path: Path, draft: Path) -> None:
    """Rename a folder to `draft` and delete it there, so that no crash leaves half of it under its own name."""
    remove(draft)
    path.rename(draft)
    remove(draft)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
