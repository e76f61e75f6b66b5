"""Read options back from the config.yaml that a run wrote, to resume the run or to repeat it."""

import grp
import os
import pwd
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isograd.config.base import Options
from isograd.config.fields import flag
from isograd.config.mistakes import CODE_OPTIONS
from isograd.config.options.method import MethodConfig
from isograd.config.yaml_file import Entry, as_in_a_file, is_on, read_options

# These do not change the training, up to rounding. A resume may change them, or switch them off with None.
FREE_ON_RESUME = {
    *("output", "overwrite", "resume", "save_every", "eval_data", "eval_every", "merge_lora"),
    *("device", "shard", "context_parallel", "rank_timeout", "micro_batch_tokens", "activation_checkpointing"),
    *("expert_parallel", "replicas", "ranks", "gpu_gib"),
    *("sampler_rows", "sampler_url", "sampler_timeout", "track_mismatch", "trackers", "trust_remote_code"),
    *("data_encoding", "reward_timeout", "episode_timeout", "dry_run", "sampler_cache_gib", "compile"),
    *("keep_best", "keep_checkpoints", "save_dtype", "track_kl", "missing_reward", "start_vllm"),
    *("metrics_by", "eval_samples", "eval_temperature", "pass_reward", "mcp", "log_tokens", "image_root"),
    *("judge", "judge_model", "judge_prompt", "judge_concurrency"),  # like any reward, it may be corrected
}
# A resumed run may have moved to other machines, and only the caller can decide to trust a model's code.
_NEVER_RESUMED = ("device", "context_parallel", "expert_parallel", "replicas", "trust_remote_code")
# These name code to run, or an address that is sent a key.
NEED_TRUST = (*CODE_OPTIONS, "start_vllm", "sampler_url", "mcp", "judge")
# A new run takes these from the model that it starts from. A run that did not store them ran without them.
TAKEN_FROM_THE_MODEL = ("quantize", "template_options")


def file_options(file: Path, kind: type[Options], command: str, mistakes: list[str]) -> dict[str, Entry]:
    """Return the options that a YAML file states. The file may be the user's own, or a run's config.yaml.

    A run's file also lists the defaults that it used. Such a value counts as stated only if the current default
    differs. So any release can repeat the run, even with new flags that the stored default would conflict with.
    """
    entries = read_options(file, kind, command, mistakes)
    stated = {name: entry for name, entry in entries.items() if not entry.was_default}
    if len(stated) == len(entries) or not issubclass(kind, MethodConfig):
        return stated
    try:
        today = kind.model_validate({name: entry.value for name, entry in stated.items()}).all_defaults()
    except ValidationError:
        return entries  # the caller reports the mistake, unless a flag overrides the wrong value
    differing = {name for name, entry in entries.items() if entry.value != as_in_a_file(today.get(name))}
    return {name: entry for name, entry in entries.items() if name in stated or name in differing}


def folder_to_resume(options: Mapping[str, Any]) -> Path | None:
    """Return the run folder that these options ask to resume, or None if there is none with a config.yaml."""
    if not is_on(options.get("resume")) or not isinstance(options.get("output"), str):
        return None
    folder = Path(options["output"]).expanduser()
    return folder if os.path.exists(folder / "config.yaml") else None


def resumed_options(
    folder: Path, kind: type[Options], command: str, given: Mapping[str, Any], mistakes: list[str]
) -> dict[str, Entry]:
    """Return the options that a resumed run takes from its own config.yaml, which are the ones not `given`."""
    file = folder / "config.yaml"
    entries = dict.fromkeys(TAKEN_FROM_THE_MODEL, Entry(None, str(file))) | file_options(file, kind, command, mistakes)
    entries = {name: entry for name, entry in entries.items() if name not in (*_NEVER_RESUMED, *given)}
    # A built-in reward, which needs no trust, has no colon.
    stored = [name for name in NEED_TRUST if name in entries]
    risky = [flag(name) for name in stored if name in ("start_vllm", "mcp") or ":" in str(entries[name].value)]
    if risky and _others_can_write(file):
        mistakes.append(f"another user can write {file}, so it is not trusted. Give {' and '.join(risky)} yourself")
    return entries


def _others_can_write(file: Path) -> bool:
    status = file.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_private_group(status.st_gid, status.st_uid)


def _is_private_group(group_id: int, user_id: int) -> bool:
    """Return whether the group holds only this user. Many systems let such a group write the user's files."""
    try:
        group = grp.getgrgid(group_id)
        return group.gr_name == pwd.getpwuid(user_id).pw_name and set(group.gr_mem) <= {group.gr_name}
    except KeyError:
        return False
