"""Start `isograd view` and Chromium, for the tests and the benchmark."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def viewer(*runs):
    """Yield the page's address, and the process."""
    command = [sys.executable, "-m", "isograd", "view", *map(str, runs)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().removeprefix("Open ").strip(), process
        finally:
            process.terminate()


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        # No name resolves, so that neither the browser nor a page can reach another host.
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=flags)
