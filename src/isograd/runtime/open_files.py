"""Raise the limit on open files, since each connection takes one."""

import resource
from contextlib import suppress

_WANTED_OPEN_FILES = 65536


def raise_open_file_limit() -> None:
    """Raise the soft limit, as far as the hard one lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
