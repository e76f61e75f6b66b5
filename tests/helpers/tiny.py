"""Tiny random models, a character tokenizer, and very uneven batches."""

import string

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from isograd import Example

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 96
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "qwen3": _SIZES | {"head_dim": 8},
    "gemma2": _SIZES
    | {
        "head_dim": 8,
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gpt2": {"n_embd": 16, "n_head": 4},
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
OTHERS = {
    "granite": _SIZES | {"logits_scaling": 8.0},
    "cohere": _SIZES | {"logit_scale": 0.25},
    "phi": _SIZES | {"partial_rotary_factor": 0.5},  # its head has a bias
    "mistral": _SIZES | {"sliding_window": 5},
    "lfm2": _SIZES | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 16, "n_head": 4},
    "mamba": {"hidden_size": 16, "state_size": 4},
    "phimoe": _SIZES | {"num_local_experts": 4, "sliding_window": 12},
    "gpt_oss": _SIZES | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 12},
    "qwen3_moe": _SIZES | {"head_dim": 8, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "deepseek_v3": _SIZES
    | {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "nemotron": _SIZES,
    "stablelm": _SIZES | {"partial_rotary_factor": 0.5},
    "falcon": {"hidden_size": 16, "num_attention_heads": 4},
    "jetmoe": {"hidden_size": 16, "intermediate_size": 24, "num_key_value_heads": 2, "kv_channels": 4},
    "gemma4_text": _SIZES
    | {
        "head_dim": 4,
        "global_head_dim": 8,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4},
    "hyperclovax": _SIZES | {"logits_scaling": 2.0},
    "llama4_text": _SIZES
    | {"head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 2, "no_rope_layer_interval": 2}
    | {"attention_chunk_size": 12, "floor_scale": 10},
    "phi3": _SIZES
    | {"original_max_position_embeddings": 20}
    | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 4.0]}},
    "qwen3_5_text": _SIZES
    | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4},
    "mamba2": {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 2, "chunk_size": 8},
    "bamba": _SIZES
    | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "minimax": _SIZES
    | {"head_dim": 4, "num_local_experts": 2, "block_size": 8, "layer_types": ["linear_attention", "full_attention"]},
}


def model(family="llama", dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    common = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 512}
    common |= {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(family, **common | (FAMILIES | OTHERS)[family] | changes)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if name.endswith(("bias", "sinks")):
                parameter.normal_(std=0.2)
            elif name.endswith("A_log"):  # a state that fades slowly, so that its loss would show
                parameter.uniform_(-3, -1)
    return built.to(dtype).eval()


def value_head(stock):
    """A critic for this model, zero at first."""
    head = torch.nn.Linear(stock.config.get_text_config().hidden_size, 1)
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    return head


def tokenizer(template=CHATML, merges=()):
    symbols = ["<|pad|>", "<|start|>", "<|end|>", *("".join(pair) for pair in merges)]
    symbols += list("\n " + string.ascii_letters + string.digits + string.punctuation)
    vocabulary = {symbol: index for index, symbol in enumerate(symbols[:VOCABULARY])}
    core = Tokenizer(models.BPE(vocabulary, list(merges)))
    core.decoder = decoders.Fuse()
    special = {"pad_token": "<|pad|>", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save(folder, family="llama", **options):
    model(family, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def with_lora(stock, targets):
    from peft import LoraConfig, get_peft_model

    # Not the usual zero start, under which an adapter that is left out would go unnoticed.
    config = LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    return get_peft_model(stock, config).to(stock.dtype)


def ragged(seed=0, weights=True):
    """Shared prefixes, a duplicate, a prefix of another, gaps in the labels, and rows with nothing scored."""
    random = np.random.default_rng(seed)
    system, question = random.integers(3, VOCABULARY, 6), random.integers(3, VOCABULARY, 4)
    starts = [[*system, *question], [*system, *question], [*system], [], [*system, *question], [*system], [], []]
    rows = [
        np.array([*start, *random.integers(3, VOCABULARY, size)])
        for start, size in zip(starts, [1, 23, 4, 2, 6, 3, 40, 1], strict=True)
    ]
    rows += [rows[1][:15], rows[4]]
    examples = []
    for index, (ids, start) in enumerate(zip(rows, [10, 10, 7, 0, 10, 99, 0, 0, 3, 10], strict=True)):
        labels = np.where((np.arange(len(ids)) >= start) & (np.arange(len(ids)) % 7 != 5), ids, -100)
        weight = [1.0, 0.5, 2.0, 1.0, 0.0][index // 2] if weights else 1.0
        examples.append(Example.from_labels(ids, labels, weight, group=index % 3))
    return examples
