"""Implement `isograd view`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from isograd.config.options.view import ViewConfig
from isograd.core.errors import InputError, notify, require
from isograd.core.terminal import printable
from isograd.runs.layout import MANIFEST, METRICS, SAMPLES
from isograd.runtime.files import read_errors
from isograd.viewer.report import write_report
from isograd.viewer.server import ViewServer
from isograd.viewer.watched import WatchedRun


def main(config: ViewConfig) -> None:
    """Write the file of --html, or else serve the page until Ctrl-C."""
    folders = list(dict.fromkeys(folder for name in config.runs for folder in _run_folders(name)))
    shared = os.path.commonpath([folder.parent for folder in folders])
    runs = [WatchedRun(folder, os.path.relpath(folder, shared)) for folder in folders]
    if config.html:
        write_report(runs, Path(config.html).expanduser())
        print(printable(f"The report is in {config.html}"), file=sys.stderr)
        return
    try:
        server = ViewServer(runs, config.port or 0)
    except OSError as error:
        raise InputError(f"cannot listen on port {config.port}: {error.strerror}. Choose another --port") from None
    with server, suppress(KeyboardInterrupt):
        print(f"Open {server.address}\nCtrl-C ends the viewer.", flush=True)
        server.serve_forever()


def _run_folders(name: str) -> list[Path]:
    """Return the named run folder, or else those directly inside it."""
    folder = Path(name).expanduser().resolve()
    require(folder.is_dir(), f"{name} is no folder. Give the --output of a run")
    with read_errors(folder):
        runs = [folder] if _is_run(folder) else [path for path in sorted(folder.iterdir()) if _is_run(path)]
    for link in [run for run in runs if run.is_symlink()]:
        notify(f"{link} is a symbolic link, and is left out. To see that run, name it")
        runs.remove(link)
    require(runs, f"{name} holds no run. Give the --output of one that has started")
    return runs


def _is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (MANIFEST, METRICS, SAMPLES))
