"""List the zoo's configurations, and write a tiny random checkpoint of each, in the form that its family is published.

A configuration's name is a model type of transformers, with `:VARIANT` after it if it departs from the default.
"""

import dataclasses
import re
from itertools import count, cycle, islice

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

_POPULAR_BY_MAKER = (
    "llama llama4",
    "qwen2 qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe qwen3_vl qwen4 qwen4_moe",
    "gemma2 gemma3_text gemma3 gemma3n_text gemma4_text gemma4 gemma4:moe gemma4_unified",
    "gpt2 gpt_oss",
    "deepseek_v3 deepseek_v32 deepseek_v4",
    "glm4 glm4_moe glm4_moe_lite glm_moe_dsa glm5_next",
    "mistral ministral ministral3 mistral3 mistral4 mixtral",
    "phi3 phi3:longrope phimoe",
    "olmo2 olmo3 olmoe olmo_hybrid",
    "granite granitemoehybrid",
    "lfm2 lfm2_moe lfm3",
    "minimax minimax_m2",
    "kimi_linear kimi_k25",
    "hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4",
    "ernie4_5 ernie4_5_moe",
    "smollm3 nemotron_h falcon_h1 cohere2 seed_oss exaone4 mimo_v2_flash gpt_neox opt mamba2 jamba",
)
POPULAR = sorted(name for names in _POPULAR_BY_MAKER for name in names.split())
SELECTIONS = {"popular": POPULAR, "all": sorted({*POPULAR, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES})}

VOCABULARY = 128
UNLOADED_TENSOR = "mtp.fc.weight"  # stands for an extra prediction layer
_LAYERS = 4
_WINDOW = 12  # longer than the probe's sequences and shorter than the zoo's, as a real window is
_MOST_WEIGHTS = 30_000_000

# (pattern of options' names, their value in a tiny model). The first that matches counts.
_SIZES = (
    (r"(\w+_)?vocab_size(_per_layer_input)?", VOCABULARY),
    (r"(original_)?max_position_embeddings|max_seq_len|n_ctx|n_positions", 256),
    # Widths
    (r"hidden_size|hidden_size_global|d_model|n_embd|emb_dim|\w*embedding_size|mamba_d_ssm|\w+_dims|\w+_dim_base", 64),
    (r"(backbone|out|projection|projector)_hidden_size|mm_embed_dim|projector_\w+put_dim|vision_output_dim", 64),
    (r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|feed_forward_size", 48),
    (r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size|block_multiple_of", 16),
    # Attention
    (r"qk_rope_head_dim|rotary_dim", 8),
    (r"v_head_dim", 12),
    (r"(?!qk_head)\w*head_dim|dim_head|kv_channels", 16),
    (r"\w*num_key_value_heads|linear_num_key_heads|o_groups", 2),
    (r"\w*attention_heads|n_heads?|num_heads?|linear_num_(value_)?heads", 4),
    (r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention|attention_chunk_size", _WINDOW),
    (r"floor_scale|log_scaling_n_floor|rel_extent", _WINDOW),
    # Sparse attention. With few heads an indexer's scores tie at zero, and its choice is arbitrary.
    (r"index(er)?_n_heads", 32),
    (r"index_topk|indexer_budget", _WINDOW),
    (r"index_(block_size|compression|kpool|num_local_tokens|topk_blocks)|indexer_compress_ratio", 4),
    (r"index_num_(heads|sink_tokens)", 2),
    (r"indexer_kv_heads", 1),
    # Recurrent layers
    (r"\w*state_size|mamba_d_state|(mamba_)?chunk_size|block_size", 16),
    (r"n_mamba_heads|mamba_(n|num)_heads", 8),
    # Mixtures
    (r"(n|num)_(local_|routed_)?experts|moe_num_experts", 8),
    (r"zero_expert_num", 4),
    (r"num_experts_per_tok|moe_k|moe_topk|n_groups?", 2),
    (r"topk_group|n_shared_experts|first_k_dense_replace|num_dense_layers", 1),
    # Depth, and the pattern of layers
    (r"(n|num)_(hidden_|encoder_|decoder_)?layers?|encoder_layers|decoder_layers|num_blocks|depth", _LAYERS),
    (r"attn_layer_period|max_window_layers|no_rope_layer_interval|num_kv_shared_layers", 2),
    (r"attn_layer_offset", 1),
)
_SIZED_IF_UNSET = r"head_dim|num_key_value_heads|sliding_window|num_experts_per_tok|n_\w+_experts|\w+_group|indexer_\w+"
# Features that a family has only if they are switched on.
_FEATURES = {
    "is_decoder": True,
    "use_sliding_window": True,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "logits_scaling": 2.0,
    "lm_head_multiplier": 0.5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
# Further options of a text model, by its model type or by a configuration's name.
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma3": {"final_logit_softcapping": None},  # its wrapper would ignore it
    "gemma4:moe": {"enable_moe_block": True, "moe_intermediate_size": 16, "num_experts": 8, "top_k_experts": 2},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_moe": {"moe_topk": 2, "num_experts": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "phi3:longrope": {"original_max_position_embeddings": 48, "rope_parameters": _LONG_ROPE},
}


def auto_class(name):
    """Return the transformers auto class that loads this configuration as it is published."""
    is_wrapped = name.partition(":")[0] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def publish(name, folder):
    """Write a tiny checkpoint, with a tokenizer, a processor's file, and a tensor that transformers does not load."""
    config = _tiny_config(CONFIG_MAPPING[name.partition(":")[0]](), name)
    with torch.device("meta"):
        size = auto_class(name).from_config(config).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"the zoo cannot make this family tiny: it still has {size:,} weights")
    torch.manual_seed(0)
    model = auto_class(name).from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if weight.is_floating_point():  # a weight of exactly 0 or 1 could hide an error
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)

    file = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {UNLOADED_TENSOR: torch.randn(4, 4).bfloat16()}, file, {"format": "pt"})
    letters = Tokenizer(models.BPE({chr(0x100 + index): index for index in range(VOCABULARY)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=chr(0x102)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def _tiny_config(default, name):
    """Return a shrunken copy of a family's default configuration, which keeps each kind of layer."""
    kind, options = type(default), {}
    special_ids = count(VOCABULARY - 1, -1)
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    for option, value in defaults.items():
        if option in kind.sub_configs:
            options[option] = _tiny_config(getattr(default, option, None) or kind.sub_configs[option](), name)
        elif option in _FEATURES:
            options[option] = _FEATURES[option]
        elif option.endswith(("token_id", "token_index")) and isinstance(value, int) and value > 2:
            options[option] = next(special_ids)
        elif size := _tiny_size(option, value):
            options[option] = size
        elif option.endswith(("_type", "_types")):
            by_layer = getattr(default, option, None)
            if isinstance(by_layer, list) and len(by_layer) > _LAYERS:
                options[option] = list(islice(cycle(dict.fromkeys(by_layer)), _LAYERS))
    if "kv_lora_rank" in defaults:  # latent attention has no groups, and calls its rotary width head_dim
        options |= {key: size for key, size in {"num_key_value_heads": 4, "head_dim": 8}.items() if key in options}
    if "vocab_size" in defaults:
        options |= _EXCEPTIONS.get(kind.model_type, {}) | _EXCEPTIONS.get(name, {})
    return kind(**options)


def _tiny_size(option, default):
    """Return an option's value in a tiny model, or None if the option is not a size."""
    is_size = re.fullmatch(_SIZED_IF_UNSET, option) if default is None else type(default) is int and default > 1
    if not is_size:
        return None
    return next((size for pattern, size in _SIZES if re.fullmatch(pattern, option)), None)
