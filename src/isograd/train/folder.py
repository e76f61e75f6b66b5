"""The run folder."""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, require
from isograd.engine.durable import remove

_RESULTS = ("metrics.jsonl", "samples.jsonl", "model", "merged")


def default_output(command: str) -> str:
    return time.strftime(f"runs/{command}-%Y%m%d-%H%M%S")


class RunFolder:
    """Creating one only checks it. Nothing is written or removed until `start`."""

    def __init__(self, path: str, overwrite: bool) -> None:
        self.path = Path(path)
        existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        require(existing.is_dir(), f"cannot use {path} as the run folder: {existing} is a file")
        require(os.access(existing, os.W_OK), f"cannot use {path} as the run folder: {existing} is not writable")
        found = [name for name in _RESULTS if (self.path / name).exists()]
        config = self.path / "config.yaml"
        # A run that failed before its first step leaves only our own config.yaml, which need not be kept.
        if config.exists() and not config.read_bytes().startswith(b"format_version:"):
            found.append(config.name)
        require(
            overwrite or not found,
            f"{path} already holds a run ({', '.join(found)}). Choose another --output, or pass --overwrite",
        )

    def start(self, config_text: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for name in _RESULTS:
                remove(self.path / name)
            (self.path / "config.yaml").write_text(config_text, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            for row in rows:
                # JSON has no NaN or infinity.
                plain = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
                file.write(json.dumps(plain, ensure_ascii=False, default=str) + "\n")
