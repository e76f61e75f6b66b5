"""The settings of a PEFT LoRA adapter that isograd honours. An adapter that uses any other is refused."""

from collections.abc import Mapping
from typing import Any

from isograd.core.errors import InputError, require

# Training, sampling and merging all give what PEFT's own model gives under these.
_HONOURED = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("rank_pattern", "alpha_pattern", "fan_in_fan_out", "bias", "lora_bias", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
# These describe how the adapter was made, or apply only together with a setting that is refused.
_INERT = {
    *("peft_version", "inference_mode", "auto_mapping", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS")
# All the others change the base's weights, or freeze a part of the adapter.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")


def require_honoured(settings: Mapping[str, Any], place: object) -> None:
    """Refuse, by name, a setting under which isograd would compute another model than PEFT does.

    A setting that is unknown here, as one of a newer PEFT is, passes only if it is switched off.
    """
    task, start = settings.get("task_type"), settings.get("init_lora_weights")
    require(task in _TASKS, f"{place}: task_type is {task}. Give an adapter of a causal language model")
    require(
        start in _PLAIN_STARTS,
        f"{place}: init_lora_weights is {start}, so it is no plain LoRA on its base. Merge it in PEFT first",
    )
    for name in sorted(settings.keys() - _HONOURED - _INERT - {"task_type", "init_lora_weights"}):
        if settings[name] is not False and settings[name] not in (None, [], {}):
            raise InputError(f"{place}: {name} is set, and isograd cannot honour that. Give a plain LoRA adapter")
