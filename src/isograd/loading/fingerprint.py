"""Tell whether two models are the same by their contents, wherever they are stored and however they are sharded."""

from collections import defaultdict
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from isograd.core.ranks import Ranks
from isograd.images.processor import ImageProcessor
from isograd.loading.pretrained import Pretrained
from isograd.models.moe.unread import in_pieces, is_unread
from isograd.models.towers import hide_towers, tower_weights
from isograd.runtime.json_values import json_value
from isograd.weight_formats.safetensors_files import weight_files

Fingerprint = dict[str, Any]
# These config keys say how a model was saved or is run. They do not change what it computes.
_INCIDENTAL = ("transformers_version", "architectures", "dtype", "use_cache", "pad_token_id")
_ADAPTER_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")  # the other settings show in the weights
_NOT_STORED = "not stored"  # replaces the hash of a weight that is initialised randomly at each load
_ALONE = Ranks()
_known: dict[Hashable, Fingerprint] = {}


def model_fingerprint(source: Pretrained, ranks: Ranks = _ALONE) -> Fingerprint:
    """Return a model's config and a hash of each of its weights. Vision and audio towers are left out.

    ranks: if given, all must call this. Those of each host then share the work of reading the experts.
    """
    key = _key_of_files(source)
    # A run asks several times, and it takes a read of all the weights.
    if not all(ranks.gather(key in _known)):
        fingerprint = _fingerprint(source, ranks)
        if key is None:
            return fingerprint
        _known[key] = fingerprint
    return deepcopy(_known[key])


def _key_of_files(source: Pretrained) -> Hashable | None:
    """Return a value that changes whenever the model's files do, or None if there is no such value."""
    if type(source) is not Pretrained:
        return None
    source.config()  # raises the clearest error for a wrong name
    files = [source.folder / "config.json", *weight_files(source.folder)]
    if len(files) == 1 or not all(file.exists() for file in files):
        return None  # loading downloads the weights, or says what is missing
    file_states = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, files))
    return replace(source, tokenizer_source=None, leaves_experts_unread=False), file_states


def _fingerprint(source: Pretrained, ranks: Ranks) -> Fingerprint:
    config = source.config().get_text_config().to_dict()
    model = hide_towers(replace(source, leaves_experts_unread=True).weights(lazy=True, frozen=True))
    if source.has_adapter:
        config |= {f"adapter's {name}": getattr(model.active_peft_config, name) for name in _ADAPTER_SCALE_SETTINGS}
    head = model.get_output_embeddings().weight
    is_tied = head is model.get_input_embeddings().weight
    lacks_head = source.as_scorer and not is_tied and source.whole_model().score_weight() is not None  # a classifier
    essential = {key: value for key, value in config.items() if key not in _INCIDENTAL and not key.startswith("_")}
    of_experts, hashes = _hashes_of_unread_experts(model, ranks), {}
    for name, weight in model.named_parameters():
        hashes[name] = _NOT_STORED if lacks_head and weight is head else of_experts.get(name) or weight_hash(weight)
    return {"transformers": transformers.__version__, "config": json_value(essential), "weights": hashes}


def _hashes_of_unread_experts(model: Any, ranks: Ranks) -> dict[str, str]:
    """Return their `weight_hash` by name. Each host reads them all, since it may have its own copy of the files."""
    unread, host = [(name, module) for name, module in model.named_modules() if is_unread(module)], ranks.own_host
    hashers: dict[str, Any] = defaultdict(xxhash.xxh3_64)
    for prefix, module in unread[host.index(ranks.rank) :: len(host)]:
        for _, weights in in_pieces(module, range(module.num_experts)):
            for name, weight in weights.items():
                hashers[f"{prefix}.{name}"].update(_as_bytes(weight))
    shares = ranks.gather({name: hasher.hexdigest() for name, hasher in hashers.items()})
    return {name: digest for rank in host for name, digest in shares[rank].items()}


def vision_fingerprint(stock: Any, processor: ImageProcessor) -> dict[str, Any]:
    """Return all that decides an image's features: the processor's settings, and a hash of the tower's weights."""
    hashes = "".join(map(weight_hash, tower_weights(stock)))
    return {"image processor": processor.settings, "vision tower": xxhash.xxh3_64_hexdigest(hashes.encode())}


def weight_hash(weight: torch.Tensor) -> str:
    """Return a hash of a weight's values in float32."""
    return xxhash.xxh3_64_hexdigest(_as_bytes(weight))


def _as_bytes(weight: torch.Tensor) -> memoryview:
    return weight.detach().to("cpu", torch.float32).contiguous().numpy().data


def model_difference(before: Fingerprint, now: Fingerprint, ignored: set[str]) -> str | None:
    """Describe the first difference between two fingerprints, apart from the `ignored` weights, or return None."""
    # Another release of transformers may name weights otherwise, and add keys to a configuration.
    is_same_release = before["transformers"] == now["transformers"]
    for key in sorted(before["config"].keys() & now["config"].keys()):
        old, new = before["config"][key], now["config"][key]
        if old != new and (is_same_release or _contradict(old, new)):
            return f"its {key} was {old}, and is now {new}"
    names = before["weights"].keys() & now["weights"].keys()
    if is_same_release:
        names = before["weights"].keys() | now["weights"].keys()
    for name in sorted(names - ignored):
        if now["weights"].get(name) not in (before["weights"].get(name), _NOT_STORED):
            return f"its weight {name} differs"
    return None


def _contradict(old: Any, new: Any) -> bool:
    """Return whether two values of a setting conflict. A value that only one side gives is not a conflict."""
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_contradict(old[key], new[key]) for key in old.keys() & new.keys())
    return old is not None and new is not None and old != new


def tokenizer_fingerprint(tokenizer: Any) -> dict[str, str]:
    """Return a hash of each part of a tokenizer that decides which tokens a record becomes."""
    parts = {
        "vocabulary": (sorted(tokenizer.get_vocab().items()), tokenizer.bos_token_id, tokenizer.eos_token_id),
        "chat template": tokenizer.chat_template,
    }
    return {name: xxhash.xxh3_64_hexdigest(ascii(part).encode()) for name, part in parts.items()}
