"""Convert an export to GGUF, with llama.cpp's own converter."""

import shutil
import subprocess
import sys
from pathlib import Path

from isograd.core.errors import InputError, require

_CONVERTERS = ("convert_hf_to_gguf.py", "llama-convert-hf-to-gguf")
_TYPES = {"float32": "f32", "float64": "f32", "bfloat16": "bf16", "float16": "f16"}
_LINES_OF_AN_ERROR = 3
_HOW_TO_INSTALL = (
    "Clone https://github.com/ggml-org/llama.cpp, run pip install sentencepiece, and add the clone's folder to PATH"
)


def find_converter() -> list[str]:
    """Return the command that runs the converter. The script itself runs in this Python, which has torch."""
    path = next(filter(None, map(shutil.which, _CONVERTERS)), None)
    if path is None:
        raise InputError(f"a GGUF file needs llama.cpp's {_CONVERTERS[0]}, which is not on PATH. {_HOW_TO_INSTALL}")
    return [sys.executable, path] if path.endswith(".py") else [path]


def convert(converter: list[str], model: Path, file: Path, dtype: str, name: str) -> None:
    """Write the model in a folder as a GGUF file that calls it `name`."""
    options = ["--outfile", str(file), "--outtype", _TYPES[dtype], f"--model-name={name}"]
    done = subprocess.run(
        [*converter, str(model), *options], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    cause = " ".join(done.stderr.strip().splitlines()[-_LINES_OF_AN_ERROR:])[-600:]
    fix = "Install that module" if "ModuleNotFoundError" in cause else "A newer llama.cpp may know this model"
    require(done.returncode == 0 and file.is_file(), f"llama.cpp's converter has failed: {cause}. {fix}")
