"""Writing so that a crash leaves either the old state or the new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from isograd.core.errors import InputError

# What a file that is not there raises. Any other OSError says nothing about the file, and may pass.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# In the errors by which safetensors, tokenizers and torch report an OSError.
_FILE_ERROR_TEXTS = ("(os error ", "unable to open file")


def write_errors(path: Path) -> AbstractContextManager[None]:
    """A full disk, or a folder that cannot be written, becomes an `InputError` that names `path`."""
    return _file_errors(f"cannot write {path}")


def read_errors(path: Path) -> AbstractContextManager[None]:
    """The same for a failure to read."""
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
    """Where a file or a folder is written until it is whole. The name is hidden, and none that a user would choose."""
    return path.with_name(f".isograd-{path.name}.draft")


@contextmanager
def atomic_write(draft: Path, path: Path) -> Iterator[Path]:
    """Write a file or a folder to `draft` in this block. It becomes `path` if the block ends well, and goes if not."""
    recover(draft, path)
    try:
        yield draft
        publish(draft, path)
    except BaseException:
        with suppress(OSError):  # the first error is the one to report, and the next write cleans up too
            recover(draft, path)
        raise


def publish(draft: Path, path: Path) -> None:
    """Move a finished file or folder into place."""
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
    """Create it and those above it, if they are missing, so that they outlast a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def recover(draft: Path, path: Path) -> None:
    """Clean up after a write. If it ended with neither the old folder nor the new one in place, the old is back."""
    remove(draft)
    if _replaced(draft).exists():
        if path.exists():
            discard(_replaced(draft), draft)
        else:
            _replaced(draft).rename(path)


def _replaced(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}-replaced")


def discard(path: Path, draft: Path) -> None:
    """Remove a folder by way of the name `draft`, so that no crash leaves a part of it under its own."""
    remove(draft)
    path.rename(draft)
    remove(draft)


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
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
