"""Start the watcher. Every Python process of the command runs this module first, as `sitecustomize`."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _AfterTorch:
    """Installs the hooks once the script imports torch. An earlier import would miss the variables that it sets."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                importlib.import_module("_isograd_watcher.recorder").install(_FOLDER)

            spec.loader.exec_module = execute_and_watch
        return spec


def _run_shadowed_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _FOLDER])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_shadowed_sitecustomize()
