"""Telling whether two models are the same by their contents, wherever they lie and however they are split."""

from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from isograd.models.pretrained import Pretrained
from isograd.models.towers import hide_towers
from isograd.models.weight_files import weight_files
from isograd.runtime.json_values import json_value

Fingerprint = dict[str, Any]
# They say how a model was saved or is run, and do not change what it computes.
_INCIDENTAL = ("transformers_version", "architectures", "dtype", "use_cache", "pad_token_id")


def model_fingerprint(source: Pretrained) -> Fingerprint:
    """Its configuration, and a hash of each weight's float32 values. Towers do not count."""
    if type(source) is not Pretrained:
        return _fingerprint(source)
    source.config()  # it has the best message for a wrong name
    files = [source.folder / "config.json", *weight_files(source.folder)]
    if len(files) == 1 or not all(file.exists() for file in files):
        return _fingerprint(source)  # loading downloads the weights, or says what is missing
    states = tuple((state.st_ino, state.st_size, state.st_ctime_ns) for state in map(Path.stat, files))
    return deepcopy(_fingerprint_of_files(replace(source, tokenizer_source=None), states))


@lru_cache(maxsize=8)
def _fingerprint_of_files(source: Pretrained, _states: object) -> Fingerprint:
    """A run asks for one model's fingerprint several times, and each time would read all its weights."""
    return _fingerprint(source)


def _fingerprint(source: Pretrained) -> Fingerprint:
    config = source.config().get_text_config().to_dict()
    model = hide_towers(source.weights(lazy=True, frozen=True))
    weights = dict(model.named_parameters())
    head = model.get_output_embeddings().weight
    if source.as_scorer and head is not model.get_input_embeddings().weight and _is_classifier(source.whole_model()):
        # Its files hold no head for tokens, so that one is random.
        weights = {name: weight[:0] if weight is head else weight for name, weight in weights.items()}
    return {
        "transformers": transformers.__version__,
        "config": json_value({key: x for key, x in config.items() if key not in _INCIDENTAL and key[0] != "_"}),
        "weights": {name: weight_hash(weight) for name, weight in weights.items()},
    }


def _is_classifier(source: Pretrained) -> bool:
    return source.score_weight() is not None


def weight_hash(weight: torch.Tensor) -> str:
    """Of its float32 values."""
    return xxhash.xxh3_64_hexdigest(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)


def model_difference(before: Fingerprint, now: Fingerprint, ignored: set[str]) -> str | None:
    """The first thing that differs, apart from the `ignored` weights."""
    names = before["weights"].keys() & now["weights"].keys()
    # Another release of transformers may name weights otherwise, and add keys to a configuration.
    if before["transformers"] == now["transformers"]:
        names = before["weights"].keys() | now["weights"].keys()
        for key in sorted(before["config"].keys() & now["config"].keys()):
            if before["config"][key] != now["config"][key]:
                return f"its {key} was {before['config'][key]}, and is now {now['config'][key]}"
    for name in sorted(names - ignored):
        if before["weights"].get(name) != now["weights"].get(name):
            return f"its weight {name} differs"
    return None


def tokenizer_fingerprint(tokenizer: Any) -> dict[str, str]:
    """A hash of each part that decides which tokens a record becomes."""
    parts = {
        "vocabulary": (sorted(tokenizer.get_vocab().items()), tokenizer.bos_token_id, tokenizer.eos_token_id),
        "chat template": tokenizer.chat_template,
    }
    return {name: xxhash.xxh3_64_hexdigest(ascii(part).encode()) for name, part in parts.items()}
