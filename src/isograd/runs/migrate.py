"""Bring what older releases stored up to date as it is read, so that the rest of isograd sees only current formats.

A resumed run must also continue exactly as it began. `RunRules` lists the ways in which that differs from a new run.

Two migrations need a model's tensors, and so live beside them: `models.towers.with_wrapper_names` renames the weights
of old checkpoints, and `loading.outdated_model` tells whether a model that records no step is a run's newest.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isograd.runs.layout import (
    ADAPTER_CONFIG,
    ALARMS,
    CONFIG,
    CURVES,
    EXPORTS,
    LOSSES,
    MANIFEST,
    METRICS,
    SAMPLES,
    SPEED,
    VOCABULARY,
    names_written,
)
from isograd.runs.reader import options_behind, run_options

RUN_FORMAT = 3


@dataclass(frozen=True)
class RunRules:
    """Holds the rules by which a run trains. All are on for a new run, and off for a resumed run of format 1.

    checks_options: reject an option that would have no effect, and a loss that ignores --lag.
    checks_data: reject a record that would not be trained on or rewarded as its author meant.
    repairs_data: read margins, and switch thinking on for records with reasoning. Leave out pairs whose sides are the
        same, a README that a pattern matches, and held-out prompts that are also trained on. Read a text file whose
        name only starts like that of a README or a licence, and a folder's files in any compression.
    holds_out_whole_prompts: make --eval-split keep the records of one prompt together, and ignore the seed.
    fills_in_missing_rewards: train on an episode that has no reward, even without --missing-reward.
    reads_result_records: load a model as its isograd.json says.
    tells_norms_by_name: give a norm or a bias no weight decay, even if it has several dimensions.

    These are off in format 2 too:

    follows_the_sampler: replay the sampler's supports and routes, and correct for vLLM or int8, by default.
    shows_whole_episodes: with tools, give a reward in verl's form all that followed the prompt, not the last reply.
    splits_long_text: split plain text that is too long, and do not cut it.
    checks_more_data: read conversations that are stored as JSON text or in a request, and reject a question that
        would run into its answer.
    """

    format_version: int = RUN_FORMAT
    checks_options: bool = True
    checks_data: bool = True
    repairs_data: bool = True
    holds_out_whole_prompts: bool = True
    fills_in_missing_rewards: bool = True
    reads_result_records: bool = True
    tells_norms_by_name: bool = True
    follows_the_sampler: bool = True
    shows_whole_episodes: bool = True
    splits_long_text: bool = True
    checks_more_data: bool = True


FORMAT_1_RULES = RunRules(1, *(False for _ in fields(RunRules)[1:]))
_SINCE_FORMAT_3 = ("follows_the_sampler", "shows_whole_episodes", "splits_long_text", "checks_more_data")
_EARLIER_RULES = {1: FORMAT_1_RULES, 2: RunRules(2, **dict.fromkeys(_SINCE_FORMAT_3, False))}


def rules_of_run(run: Path) -> RunRules:
    """Return the rules by which the run in this folder began."""
    options = run_options(run) or {}
    return _EARLIER_RULES.get(options.get("format_version", RUN_FORMAT), RunRules())


def upgraded_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a stored recipe with every key of the current format. `train.setup.recipe` explains the keys.

    A checkpoint of format 1 has no `contents`, since it identified its models and functions by their paths alone.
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
        "limit": None,
        "lora_tokens": None,
        "lora_whole": None,
        "max_turns": None,
        "min_lr": None,
        "overlong": "split",
        "overlong_buffer": None,
        "quantize": None,
        "replay_routes": None,
        "system": None,
        "template_options": None,
        "train_tower": None,
        "warmup_ratio": None,
    }
    return keys_added_since | recipe | {"settings": options_added_since | recipe["settings"]}


def upgraded_checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state.json in the current format. Format 1 was saved only after its step was logged."""
    return {"unlogged": None, "temporary": False} | upgraded_recipe(state)


# These are the files that transformers, PEFT and isograd write into an export.
_EXPORTED_FILES = (
    *("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "value_head.safetensors", "best.json", "isograd.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)


def files_of_run_without_manifest(run: Path) -> set[str]:
    """Work out from config.yaml which files of a folder isograd wrote. Return none if it is not a run folder."""
    options = run_options(run)
    if options is None:
        return set()
    if not (run / SPEED).exists() and not (run / METRICS).exists():
        # Either the run failed in its first step, or config.yaml is a copy and nothing else here comes from it.
        return {CONFIG, SAMPLES} if (run / SAMPLES).exists() else {CONFIG}
    written = names_written(options, options.get("method", ""))
    if options.get("format_version") == 1:
        written = written - {ALARMS, LOSSES, VOCABULARY} | {CURVES}
    for export in written.intersection(EXPORTS):
        patterns = list(_EXPORTED_FILES)
        if (run / export / ADAPTER_CONFIG).exists():
            patterns.append("README.md")  # PEFT's model card
        for file in (run / export).glob("*"):
            if any(fnmatch(file.name, pattern) for pattern in patterns):
                written.add(f"{export}/{file.name}")
    return written


def record_of_result_without_one(result: Path) -> dict[str, Any]:
    """Return the fields of isograd.json for a result of run format 1, as far as its run folder reveals them."""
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
        config = {key: value for key, value in stored["config"].items() if not key.endswith("_token_id")}
        config.pop("vocab_size", None)
        # A fingerprint with no version of transformers is compared only on the keys that both sides have.
        return {"transformers": "", "config": config, "weights": weights}
    return None
