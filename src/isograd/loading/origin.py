"""Find the public name and the licence of a model that training starts from."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, metadata_load

from isograd.loading.pretrained import Pretrained
from isograd.runs.hub_names import hub_name_of, split_revision
from isograd.runs.layout import CARD
from isograd.runs.result_record import Origin


def origin_of(source: Pretrained) -> Origin:
    """Describe a model that has no recorded origin. An adapter with no licence has that of its base."""
    names = list(filter(None, source.folders()))  # a model that was built in memory has none
    on_hub = hub_name_of(names[0]) if names else None
    licence = next(filter(None, map(_licence_of, names)), {})
    return Origin(name=on_hub or Path([*names, source.name][0]).name, is_on_hub=bool(on_hub), licence=licence)


def _licence_of(name: str) -> dict[str, str]:
    with suppress(Exception):  # there may be no card, and the parser raises many kinds of error
        metadata = metadata_load(Path(name, CARD) if Path(name).exists() else _card_on_hub(name)) or {}
        return {key: x for key, x in metadata.items() if key.startswith("license") and isinstance(x, str)}
    return {}


@cache
def _card_on_hub(name: str) -> str:
    repository, revision = split_revision(name)
    with suppress(Exception):  # the Hub's client raises many kinds of error
        return hf_hub_download(repository, CARD, revision=revision)
    return ""
