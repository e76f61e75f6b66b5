"""Compute the key of a cache entry, which covers all that decides what a data set's records become."""

import datetime
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import xxhash

import isograd
from isograd.data.tokenize.encoder import Encoder
from isograd.runtime.files import read_errors

_PACKAGES = ("transformers", "tokenizers", "jinja2", "numpy", "pyarrow")
_OWN_CODE = ("data", "templates", "sequences", "images", "runtime")  # the packages of isograd that read and tokenise
_PROBE_TEXT = " A probe,\n of 12 words \N{SNOWMAN}"


def settings_key(settings: object, encoder: Encoder) -> str | None:
    """Hash a data set's settings, the tokenizer and the code. Return None for a tokenizer that cannot be described."""
    root = Path(isograd.__path__[0])
    code = [file.read_bytes() for package in _OWN_CODE for file in sorted((root / package).rglob("*.py"))]
    parts = [settings, encoder.settings, isograd.__version__, code, [version(package) for package in _PACKAGES]]
    if (tokenizer := encoder.tokenizer_if_any) is not None:
        if not (hasattr(tokenizer, "backend_tokenizer") and type(tokenizer).__module__.startswith("transformers.")):
            return None  # its own code decides the ids
        # The probes come first, since encoding resets the backend's padding and truncation.
        parts.append([tokenizer.encode(text) for text in (_PROBE_TEXT, *tokenizer.all_special_tokens)])
        parts += [type(tokenizer).__name__, tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]
        parts += [tokenizer.chat_template, encoder.template.options, encoder.stops]
        parts.append(getattr(tokenizer, "sanitize_control_tokens", False))
        if "strftime_now" in str(tokenizer.chat_template):
            parts.append(datetime.date.today())
    return hash_of(parts)


def files_key(paths: Sequence[str]) -> str:
    """Hash the files' contents."""
    digest = xxhash.xxh3_128()
    for path in map(Path, paths):
        with read_errors(path), path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
            digest.update(b"%d;" % file.tell())
    return digest.hexdigest()


def hash_of(value: object) -> str:
    """Hash a value that `repr` shows whole."""
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
