"""Tell the audit what happened in a watched process, through the files of one folder, and end that process."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

_folder = ""


def _path(name: str) -> str:
    return os.path.join(_folder, name)


def report_to(folder: str) -> None:
    """Set the folder in which this process writes its files for the audit."""
    global _folder
    _folder = folder


def note(event: str) -> None:
    """Log an event, so that the audit can say how far the script got."""
    with open(_path("events"), "a", encoding="utf-8") as file:
        file.write(f"{event}\n")


def end(**record: Any) -> NoReturn:
    """Write `record`, and wait to be killed. Exiting sooner would fail the ranks that have yet to get here."""
    try:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
        path = _path(str(os.getpid()))
        with open(path, "w", encoding="utf-8") as file:
            json.dump(record | {"rank": rank, "ranks": ranks}, file)
        sys.stdout.flush()
        os.rename(path, f"{path}.json")
        while _audit_is_running():
            time.sleep(0.2)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


@contextmanager
def own_errors() -> Iterator[None]:
    """End the process on an error in the watcher. The script might otherwise catch it, and go on to train or save."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        end(failed=f"{type(error).__name__} with torch {torch.__version__}")


def _audit_is_running() -> bool:
    try:
        with open(_path("audit.pid"), encoding="utf-8") as file:
            os.kill(int(file.read()), 0)
    except OSError:
        return False
    return True
