"""Make an API key for a server that is given none, and keep it across restarts in a private file."""

import os
import re
import secrets
import stat
from pathlib import Path

from isograd.core.errors import InputError, require
from isograd.runtime.files import atomic_write, draft_of, read_errors, write_errors

TINKER_PREFIX = "tml-"  # the Tinker SDK refuses to send any other key
_KEY = re.compile(rf"{TINKER_PREFIX}[0-9a-f]{{64}}")
_OWNER_ONLY = 0o600
_FIX = "Delete it, and the server makes a new key. Or set ISOGRAD_API_KEY"


def key_file(state_dir: str) -> Path:
    """Return the file in which a server with this state folder keeps its own key."""
    return Path(state_dir, "api-key").absolute()


def read_or_make_key(file: Path) -> str:
    """Return the key in this file, writing it first if it is missing. The caller must hold the state folder's lock."""
    if not os.path.lexists(file):
        with write_errors(file), atomic_write(draft_of(file), file) as draft:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)  # private from the start
            with open(descriptor, "w") as opened:
                opened.write(f"{TINKER_PREFIX}{secrets.token_hex(32)}\n")
    key = _read_private_file(file).strip()
    require(_KEY.fullmatch(key), f"{file} holds no key that the server has made. {_FIX}")
    return key


def _read_private_file(file: Path) -> str:
    """Read the file, unless another account may have written or read it, since that account would know the key."""
    require(not file.is_symlink(), f"{file} is a link, which another account may have put there. {_FIX}")
    with read_errors(file):
        # Check the open descriptor, so that the file cannot be swapped after the check. A pipe must not block.
        descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                problem = "is not a plain file"
            elif status.st_uid != os.geteuid():
                problem = "belongs to another account, which may know the key"
            elif status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                problem = "is open to other accounts, which may know the key"
            else:
                return os.read(descriptor, 1024).decode(errors="replace")
        finally:
            os.close(descriptor)
    raise InputError(f"{file} {problem}. {_FIX}")
