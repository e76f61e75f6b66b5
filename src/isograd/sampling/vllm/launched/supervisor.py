"""Run a command, and end it with all its children when the trainer has gone, even if that was killed.

Usage: python supervisor.py TRAINER_PID COMMAND ...
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_POLL_SECONDS = 0.2
_SECONDS_TO_END = 10


def supervise(trainer: int, command: list[str]) -> int:
    """Return the command's exit code once it has ended: by itself, at a SIGTERM, or after the trainer."""
    is_asked_to_end = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_asked_to_end.set())
    server = subprocess.Popen(command, process_group=0)
    while server.poll() is None and os.getppid() == trainer and not is_asked_to_end.is_set():
        time.sleep(_POLL_SECONDS)

    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_SECONDS_TO_END)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)  # also its workers, which would keep the GPU's memory
    code = server.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2:]))
