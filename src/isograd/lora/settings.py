"""Check that a PEFT LoRA adapter uses only settings that isograd supports."""

from collections.abc import Mapping
from typing import Any

from isograd.core.errors import InputError, require

# With these settings, training, sampling and merging all agree with PEFT's own model.
_HONOURED = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("rank_pattern", "alpha_pattern", "fan_in_fan_out", "bias", "lora_bias", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
# These describe how the adapter was made, or apply only together with a setting that is rejected.
_INERT = {
    *("peft_version", "inference_mode", "auto_mapping", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS")
# Every other value of init_lora_weights changes the base's weights, or freezes a part of the adapter.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")


def require_supported_settings(settings: Mapping[str, Any], place: object) -> None:
    """Raise an error that names any setting with which isograd would compute a different model than PEFT does.

    An unknown setting, such as one from a newer PEFT, is accepted only if it is switched off.
    """
    task, init = settings.get("task_type"), settings.get("init_lora_weights")
    require(task in _TASKS, f"{place}: task_type is {task}. Give an adapter of a causal language model")
    require(
        init in _PLAIN_INITIALISATIONS,
        f"{place}: init_lora_weights is {init}, so it is not a plain LoRA adapter. Merge it in PEFT first",
    )
    for name in sorted(settings.keys() - _HONOURED - _INERT - {"task_type", "init_lora_weights"}):
        if settings[name] is not False and settings[name] not in (None, [], {}):
            raise InputError(f"{place}: {name} is set, and isograd does not support it. Give a plain LoRA adapter")
