"""Read the names of models on the Hub, which may be written NAME@REVISION, and fetch an adapter that one names."""

import os
import re
from contextlib import suppress
from functools import cache

from isograd.core.errors import require
from isograd.runs.layout import ADAPTER_CONFIG

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
_IN_THE_CACHE = re.compile(r"/models--([^/]+)/snapshots/(\w+)$")
_NOT_OF_AN_ADAPTER = ("*/*", "*.pt", "*.pth", "*.gguf", "*.onnx*", "pytorch_model*", "model*.safetensors")


def is_hub_name(name: str) -> bool:
    """Return whether a name has the form of one on the Hub, and no folder has it."""
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)


def split_revision(name: str) -> tuple[str, str | None]:
    """Return a model's name without its revision, and that revision. A folder has none."""
    repository, _, revision = name.partition("@")
    return (repository, revision or None) if is_hub_name(name) else (name, None)


def at_revision(name: str, revision: str) -> str:
    """Return the name that stands for --model with --revision."""
    require(is_hub_name(name), f"--revision is for a model on the Hub, and {name} is none. Remove it")
    repository, own = split_revision(name)
    require(own in (None, revision), f"--revision is {revision}, but the model is {name}. Give only one revision")
    return f"{repository}@{revision}"


def hub_name_of(name: str) -> str | None:
    """Return a model's name on the Hub, also if it is given as its folder in the Hub's cache, or else None."""
    if cached := _IN_THE_CACHE.search(name):
        return f"{cached[1].replace('--', '/')}@{cached[2]}"
    return name if is_hub_name(name) else None


@cache
def fetched_adapter(name: str) -> str | None:
    """Download the adapter that a Hub name stands for, and return its folder. Return None for anything else."""
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    repository, revision = split_revision(name)
    with suppress(Exception):  # loading it as a whole model reports whatever the Hub's client has raised
        if isinstance(try_to_load_from_cache(repository, "config.json", revision=revision), str):
            return None
        try:
            hf_hub_download(repository, "config.json", revision=revision)
        except EntryNotFoundError:
            hf_hub_download(repository, ADAPTER_CONFIG, revision=revision)
            return snapshot_download(repository, revision=revision, ignore_patterns=list(_NOT_OF_AN_ADAPTER))
    return None
