"""Bring what older releases stored up to date as it is read, so that the rest of isograd sees only today's formats.

A resumed run must also go on exactly as it began. `RunRules` lists the ways in which that differs from a new run.

Two migrations need a model's tensors, and so live beside them: `models.towers.with_wrapper_names` renames the weights
of old checkpoints, and `loading.newest` tells whether a model that does not record its step is a run's newest.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isograd.runs.layout import ADAPTER_CONFIG, EXPORTS, MANIFEST, names_written
from isograd.runs.reader import options_behind, run_options

RUN_FORMAT = 2


@dataclass(frozen=True)
class RunRules:
    """The rules by which a run trains. A new run has them all on, and a resumed run of format 1 has them all off.

    checks_options: an option that would have no effect, or a loss that ignores --lag, is refused.
    checks_data: a record that would not be trained on or rewarded as it is meant is refused.
    repairs_data: margins are read, and thinking is switched on for records with reasoning. Pairs whose sides are the
        same, a pattern's README and held-out prompts that are also trained on are left out. A text file whose name
        only starts like a README's or a licence's is read.
    holds_out_whole_prompts: --eval-split keeps the records of one prompt together, and ignores the seed.
    fills_in_missing_rewards: an episode with no reward is trained on, even without --missing-reward.
    reads_result_records: a model is loaded as its isograd.json says.
    tells_norms_by_name: a norm or a bias gets no weight decay even if it has several dimensions.
    """

    format_version: int = RUN_FORMAT
    checks_options: bool = True
    checks_data: bool = True
    repairs_data: bool = True
    holds_out_whole_prompts: bool = True
    fills_in_missing_rewards: bool = True
    reads_result_records: bool = True
    tells_norms_by_name: bool = True


FORMAT_1_RULES = RunRules(1, *(False for _ in fields(RunRules)[1:]))


def rules_of_run(run: Path) -> RunRules:
    """Return the rules by which the run in this folder began."""
    options = run_options(run) or {}
    return FORMAT_1_RULES if options.get("format_version") == 1 else RunRules()


def upgraded_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a stored recipe with every key of today's. `train.setup.recipe` explains the keys.

    A checkpoint of format 1 has no `contents`, since it knew its models and functions by their paths alone.
    """
    keys_added_since: dict[str, Any] = {
        "contents": None,
        "peft_matches": True,
        "lora_tokens": [],
        "embedding_rows": None,
        "thinking": {},
    }
    options_added_since = {
        "chat_template": None,
        "data_weights": None,
        "dynamic_sampling": False,
        "eval_split": None,
        "ignore_keys": None,
        "lag": 0,
        "lora_tokens": None,
        "max_turns": None,
        "overlong_buffer": None,
        "quantize": None,
        "template_options": None,
    }
    return keys_added_since | recipe | {"settings": options_added_since | recipe["settings"]}


def upgraded_checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state.json with every key of today's. Format 1 was saved only once its step was logged."""
    return {"unlogged": None, "temporary": False} | upgraded_recipe(state)


# What transformers and PEFT write into an export.
_EXPORTED_FILES = (
    *("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "value_head.safetensors", "best.json", "isograd.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)


def files_of_run_without_manifest(run: Path) -> set[str]:
    """Work out from config.yaml which files of a folder isograd wrote. A folder that is no run's has none."""
    options = run_options(run)
    if options is None:
        return set()
    if not (run / "speed.jsonl").exists() and not (run / "metrics.jsonl").exists():
        # Either the run failed in its first step, or config.yaml is a copy and nothing else here comes from it.
        return {"config.yaml", "samples.jsonl"} if (run / "samples.jsonl").exists() else {"config.yaml"}
    written = names_written(options, options.get("method", ""))
    for export in written.intersection(EXPORTS):
        patterns = list(_EXPORTED_FILES)
        if (run / export / ADAPTER_CONFIG).exists():
            patterns.append("README.md")  # PEFT's model card
        for file in (run / export).glob("*"):
            if any(fnmatch(file.name, pattern) for pattern in patterns):
                written.add(f"{export}/{file.name}")
    return written


def record_of_result_without_one(result: Path) -> dict[str, Any]:
    """Return the fields of isograd.json for a result of run format 1, as far as its run folder tells them."""
    options = options_behind(str(result))
    if not options:
        return {}
    is_adapter = (result / ADAPTER_CONFIG).exists()
    return {
        "computed_in": "float32" if result.name == "merged" else options.get("dtype", "float32"),
        "template_options": options.get("template_options") or {},
        "quantize": options.get("quantize") if is_adapter else None,
        "base": _base_fingerprint_in_recipe(result.parent) if is_adapter else None,
    }


def _base_fingerprint_in_recipe(run: Path) -> dict[str, Any] | None:
    """Return the fingerprint of the model that a run began with, without any adapter that the model had."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        recipe = json.loads((run / MANIFEST).read_bytes())["recipe"]
        stored = recipe["contents"]["models"]["model"]
        if recipe["settings"]["model"].startswith("<python:"):
            return None  # the fingerprint is that of the caller's copy, which may have been cast
        is_grown = recipe.get("embedding_rows") or any("trainable_tokens" in name for name in stored["weights"])
        weights = {}
        for name, digest in stored["weights"].items():
            # Rows may have been added to the embeddings, and an adapter may have brought biases of its own.
            is_in_layer = ".layers." in name or ".h." in name
            if not name.endswith(".bias") and (is_in_layer or not is_grown):
                weights[name.removeprefix("base_model.model.").replace(".base_layer", "")] = digest
        config = {key: x for key, x in stored["config"].items() if key != "vocab_size" and not key.endswith("_token_id")}
        # With no version of transformers, only what both sides name is compared.
        return {"transformers": "", "config": config, "weights": weights}
    return None
