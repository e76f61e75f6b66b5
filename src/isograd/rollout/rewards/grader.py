"""Run math-verify in a separate process, since some symbolic computations can be stopped only by killing them."""

import atexit
import json
import re
import subprocess
import sys
import threading
from importlib.util import find_spec
from typing import Any

from isograd.core.errors import needing_extra, notify, require

_DELIMITED = re.compile(r"\\boxed|\\fbox|\\\(|(?<!\\)\\\[|(?<!\\)\$.*[^\\]\$", re.DOTALL)
_SCIENTIFIC = re.compile(r"(-?\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})")
_TEXT_COMMAND = re.compile(r"\\(text\w*|mbox|mathrm)\s*\{[^}]*\}")
_PROSE = re.compile(r"(?<![\\\w])([A-Za-z]{2,}[,.:]?\s+){2}[A-Za-z]{2,}")  # three words in a row


class MathGrader:
    """Gives 1 to a reply whose answer equals the reference answer, and 0 to any other.

    It starts a fresh interpreter, since a pool would fork a trainer that has threads, or run the user's script again.
    """

    def __init__(self, seconds: float = 10.0) -> None:
        with needing_extra("math"):
            if find_spec("math_verify") is None:
                raise ModuleNotFoundError(name="math-verify")
        self._seconds = seconds
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.close)

    def __call__(self, reply: str, reference: str) -> float:
        """Grade a reply, with 0 if that takes too long. An unparsable reference is reported, and compared as text."""
        verdict = self._ask(reply, reference)
        if not verdict:
            self.close()
            notify(f"the math reward gives 0 to replies that it cannot grade in {self._seconds:g} s")
            return 0.0
        equal, readable = json.loads(verdict)
        if not readable:
            notify(
                f"the math reward cannot parse the reference answer {reference[:80]!r}, so only that very text gets 1. "
                "Write it as a number or in LaTeX, or use another reward"
            )
            same_text = reply.strip() == reference or f"\\boxed{{{reference}}}" in reply
            return float(bool(reference) and (equal or same_text))
        return float(equal)

    def _ask(self, reply: str, reference: str) -> str:
        """Return the process's verdict as JSON, or an empty string if it ran out of time."""
        if self._process is None:
            command = [sys.executable, "-m", __name__]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
            require(self._process.stdout and self._process.stdout.readline(), "math-verify failed to start")
        assert self._process.stdin is not None and self._process.stdout is not None
        deadline = threading.Timer(self._seconds, self._process.kill)
        deadline.start()
        print(json.dumps([reply, reference]), file=self._process.stdin, flush=True)
        verdict = self._process.stdout.readline()
        deadline.cancel()
        return verdict.strip()

    def close(self) -> None:
        """End the process. The next call starts a new one."""
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _parse_reference(reference: str) -> list[Any]:
    """Parse a reference. Search a worked solution for its answer, and read a bare one as LaTeX in which $ is money."""
    from math_verify import parse

    if number := _SCIENTIFIC.fullmatch(reference):  # in LaTeX, that e would be Euler's number
        reference = rf"{number[1]} \times 10^{{{int(number[2])}}}"
    if not (_DELIMITED.search(reference) or _PROSE.search(_TEXT_COMMAND.sub("", reference))):
        reference = "\\boxed{" + re.sub(r"(?<!\\)\$", r"\\$", reference) + "}"
    return parse(reference)


def _serve() -> None:
    """Grade each line of stdin. This runs in the grader's own process."""
    from math_verify import parse, verify

    print("ready", flush=True)
    for line in sys.stdin:
        reply, reference = json.loads(line)
        gold = _parse_reference(reference)
        readable = any(not isinstance(form, str) for form in gold)  # what math-verify cannot parse stays text
        print(json.dumps([verify(gold, parse(reply)), readable]), flush=True)


if __name__ == "__main__":
    _serve()
