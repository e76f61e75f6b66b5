"""Choose the tokens whose embedding rows are trained together with a new LoRA adapter."""

from typing import Any

from isograd.config.options.method import MethodConfig
from isograd.core.errors import notify, require
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained
from isograd.lora.targets import LoraTargets
from isograd.lora.token_rows import untrained_tokens
from isograd.models.towers import name_of
from isograd.rollout.source import BatchSource

_SHOWN = 8
_NOT_IN_VLLM = "vLLM cannot load an adapter that trains tokens. Train them with isograd sft, and export that first"


def check_lora_tokens(config: MethodConfig, model: Pretrained, encoder: Encoder) -> None:
    """Check, before the weights load, that the tokens which must be trained can be."""
    if config.lora_whole or (config.adapter or {}).get("modules_to_save"):
        require(not getattr(config, "uses_vllm", False), "vLLM cannot load an adapter that trains modules whole")
    if config.lora_tokens:
        require(not config.adapter, "training goes on in the adapter, with the tokens that it has: remove lora_tokens")
        vocabulary, rows = encoder.tokenizer.get_vocab(), model.embedding_rows
        for token in config.lora_tokens:
            require(token in vocabulary, f"lora_tokens holds {token!r}, which is no single token of the tokenizer")
            has_row = vocabulary[token] < (rows or encoder.config.vocab_size)
            require(has_row, f"lora_tokens holds {token!r}, which has no row in the model and is not in the data")
    if (config.adapter or {}).get("trainable_token_indices"):
        require(not getattr(config, "uses_vllm", False), _NOT_IN_VLLM)
    elif config.lora_rank and (config.lora_tokens or model.embedding_rows):
        obstacle = _obstacle(config, model.skeleton())
        require(not obstacle, obstacle)


def choose_lora_tokens(
    config: MethodConfig, model: Pretrained, encoder: Encoder, stock: Any, source: BatchSource
) -> list[int]:
    """Return the ids of the tokens to train. `stock` is the loaded transformers model.

    They are those of all new embedding rows, plus --lora-tokens. Without that option, they include any added tokens in
    the data that the base model never trained.
    """
    tokenizer = encoder.tokenizer_if_any
    if tokenizer is None:
        return []
    old_rows = encoder.config.vocab_size
    new = list(range(old_rows, model.embedding_rows or 0))
    if config.lora_tokens is not None:
        return sorted({*new, *tokenizer.convert_tokens_to_ids(config.lora_tokens)})
    added = [index for index in tokenizer.get_added_vocab().values() if index < old_rows]
    never_trained = untrained_tokens(stock, added, added)
    if not encoder.seen.ids.issuperset(never_trained):
        source.finish_tokenising("any record may hold a token that the base never trained. --lora-tokens names those")
    untrained = [token for token in never_trained if token in encoder.seen.ids]
    if not untrained:
        return new
    finding = f"the base has never trained {', '.join(tokenizer.convert_ids_to_tokens(untrained[:_SHOWN]))}"
    if obstacle := _obstacle(config, stock):
        notify(f"{finding}, so the adapter may not learn to write them. {obstacle}")
        return new
    notify(f"{finding}, so their embeddings train beside the adapter. See --lora-tokens")
    return untrained + new


def _obstacle(config: MethodConfig, stock: Any) -> str:
    """Return a message that says why this run cannot train single tokens, or an empty one if it can."""
    if getattr(config, "uses_vllm", False):
        return _NOT_IN_VLLM
    with_rows = {name_of(stock, layer) for layer in (stock.get_input_embeddings(), stock.get_output_embeddings())}
    if adapted := with_rows.intersection(LoraTargets(stock).matching(config.lora_targets or ())):
        return f"PEFT cannot train single tokens beside an adapter on {min(adapted)}: remove that from --lora-targets"
    return ""
