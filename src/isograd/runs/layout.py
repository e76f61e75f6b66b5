"""Name the files and folders in a run folder. docs/runs.md says what each holds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MANIFEST = ".isograd.json"
MEMORY_LIMIT = ".isograd-memory.json"
CONFIG = "config.yaml"
CURVES = "curves.svg"  # only an earlier release's run has it
VOCABULARY = "vocabulary.json"
CHECKPOINTS = "checkpoints"
SAMPLE_IMAGES = "sample-images"
IMAGE_PATH = re.compile(rf"{SAMPLE_IMAGES}/[0-9a-f]{{16}}\.(png|jpeg|webp|gif|bmp)")
VLLM_LOG = "vllm.log"
METRICS, SAMPLES, SPEED = "metrics.jsonl", "samples.jsonl", "speed.jsonl"
LOSSES, TOKENS, ALARMS = "losses.jsonl", "tokens.jsonl", "alarms.jsonl"
LOGS = (METRICS, SAMPLES, SPEED, LOSSES, TOKENS, ALARMS)
# An export is a folder that holds a model or an adapter, in the form that transformers or PEFT loads.
EXPORTS = ("best", "merged", "model")
# The folders that a run may write, besides its exports.
OTHER_FOLDERS = (CHECKPOINTS, SAMPLE_IMAGES, "sampler", "tensorboard", "wandb")

# These files are inside an export.
ADAPTER_CONFIG = "adapter_config.json"
BEST_RECORD = "best.json"
CARD = "README.md"
MODEL_FILES = ("config.json", ADAPTER_CONFIG)


def names_written(options: Mapping[str, Any], method: str) -> set[str]:
    """Return the entries of the run folder that a run with these options writes."""
    names = {CONFIG, METRICS, SPEED, ALARMS, CHECKPOINTS, "model"}
    trains_on_records = method in ("sft", "dpo", "kto", "reward")
    if trains_on_records:
        names.add(LOSSES)
    if not trains_on_records or options.get("reward") or options.get("judge"):
        names |= {SAMPLES, SAMPLE_IMAGES, VOCABULARY}
    if options.get("log_tokens"):
        names |= {TOKENS, VOCABULARY}
    if options.get("merge_lora"):
        names.add("merged")
    if options.get("keep_best"):
        names.add("best")
    if options.get("sampler_url") or options.get("start_vllm"):
        names.add("sampler")
    if options.get("start_vllm"):
        names.add(VLLM_LOG)
    if "tensorboard" in (options.get("trackers") or ()):
        names.add("tensorboard")
    return names


def image_path(key: int, format: str) -> str:
    """Return where a run folder keeps the image that has this key."""
    return f"{SAMPLE_IMAGES}/{-key:016x}.{format}"


def run_folder_around(folder: Path) -> Path | None:
    """Return the run folder that this export or checkpoint would belong to, going by its path alone."""
    if folder.name in EXPORTS:
        return folder.parent
    if folder.parent.name == CHECKPOINTS:
        return folder.parent.parent
    return None
