"""Open the model that a name leads to. It may be the result of an earlier run, such as an adapter on its base."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from typing_extensions import override

from isograd.core.errors import InputError, located, notify, require
from isograd.images.processor import PROCESSOR_FILES
from isograd.loading.fingerprint import Fingerprint, model_difference, model_fingerprint, weight_hash
from isograd.loading.origin import origin_of
from isograd.loading.outdated_model import require_newest
from isograd.loading.pretrained import Pretrained, load_errors
from isograd.lora.adapter import adapter_config, load_adapter, merge_lora
from isograd.lora.settings import require_supported_settings
from isograd.models.towers import find_towers, hide_towers, is_within
from isograd.runs.hub_names import at_revision, is_hub_name
from isograd.runs.layout import ADAPTER_CONFIG
from isograd.runs.reader import adapter_options, holds_model, model_in, options_behind
from isograd.runs.result_record import ResultRecord, record_of
from isograd.weight_formats.low_bit import round_as_quantised
from isograd.weight_formats.rounding import dtype_name

_MAX_DEPTH = 16  # a longer chain of adapters on adapters is taken to be a cycle
_WHOLE_EMBEDDING = re.compile(r"\b(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")


def open_model(
    name: str, remote_code: bool = False, tokenizer: Any = None, uses_record: bool = True, depth: int = 0
) -> Pretrained:
    """Return the source of a whole model, an adapter, or either's run folder. `Pretrained` explains the options."""
    if uses_record:
        require_newest(name)
    folder = model_in(name)
    if Path(folder).name == "best" and folder != name:
        notify(f"{name} stands for {folder}. The model after its last step is {Path(name, 'model')}")
    name, options = absolute_if_local(folder), adapter_options(folder)
    if options is None:
        is_checkpoint = Path(name).parent.name == "checkpoints" and options_behind(name) and not holds_model(Path(name))
        require(not is_checkpoint, f"{name} is a checkpoint. First make a model of it with isograd export")
        return Pretrained(name, remote_code, tokenizer, uses_record=uses_record)
    require(depth < _MAX_DEPTH, f"{name} is its own base. Correct base_model_name_or_path in adapter_config.json")
    if uses_record:
        require_supported_settings(options, Path(name, ADAPTER_CONFIG))
    base = open_model(_base_name(name, options), remote_code, uses_record=uses_record, depth=depth + 1).merged()
    quantised_as = record_of(name).quantize if uses_record else None
    return Adapter(name, remote_code, tokenizer, uses_record=uses_record, base=base, base_quantize=quantised_as)


def _base_name(name: str, options: dict[str, Any]) -> str:
    """Return the name of an adapter's base. `options` is the content of its adapter_config.json."""
    base_name = options["base_model_name_or_path"]
    if Path(base_name).name == "base" and holds_model(Path(name, "base")):  # a base saved inside moves with it
        base_name = str(Path(name, "base"))
    require(
        not Path(base_name).is_absolute() or Path(base_name).exists(),
        f"the base of the adapter {name} is gone from {base_name}. Put its new place under base_model_name_or_path "
        f"in {ADAPTER_CONFIG}",
    )
    revision = options.get("revision")
    return at_revision(base_name, revision) if revision not in (None, "main") and is_hub_name(base_name) else base_name


def absolute_if_local(name: str) -> str:
    """Make a local path absolute. An export reads the model again, and user code may change directory before that."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def base_fingerprint(source: Pretrained) -> Fingerprint:
    """Return the fingerprint by which an adapter recognises this model as its base.

    It covers only what the files hold, because computed weights, such as merged ones, vary with the machine.
    """
    if not isinstance(source, Adapter):
        fingerprint = model_fingerprint(replace(source, embedding_rows=None))
        config = {key: value for key, value in fingerprint["config"].items() if not key.endswith("_token_id")}
        return fingerprint | {"config": config}
    fingerprint = base_fingerprint(replace(source.base, as_scorer=source.as_scorer))
    depth = len(source.base.folders())
    own = {f"{key} of adapter {depth}": weight_hash(tensor) for key, tensor in source.tensors.items()}
    return fingerprint | {"weights": fingerprint["weights"] | own}


def first_model(source: Pretrained) -> Pretrained:
    """Return the whole model whose dtype and files an export of `source` keeps.

    A result with an isograd.json has kept them itself. For an older one, the chain of run folders is followed back for
    as long as the earlier models can be read.
    """
    for _ in range(_MAX_DEPTH):
        source = source.whole_model()
        earlier = None if source.record.published_dtype else options_behind(source.name).get("model")
        if not isinstance(earlier, str):
            break
        try:
            before = replace(open_model(earlier, source.remote_code, uses_record=False).whole_model(), uses_record=True)
            before.config()
        except InputError:
            break
        source = before
    return source


def published_dtype(source: Pretrained) -> str:
    """Return the dtype that a model had before any run. A run saves in float32, so its own files do not tell."""
    if source.record.published_dtype:
        return source.record.published_dtype
    first = first_model(source)
    config = first.config()
    dtype = config.dtype or config.get_text_config().dtype
    is_known = dtype in (torch.float64, torch.bfloat16, torch.float16)
    return first.record.published_dtype or (dtype_name(dtype) if is_known else "float32")


def record_from(source: Pretrained, computed_in: str | None) -> ResultRecord:
    """Return the record for a whole model that is trained or merged from `source`."""
    published, options = published_dtype(source), source.record.template_options
    history = {"origin": source.record.origin or origin_of(source), "stages": source.record.stages}
    return ResultRecord().updated(
        computed_in=computed_in, published_dtype=published, template_options=options, **history
    )


@dataclass(frozen=True)
class Adapter(Pretrained):
    """Loads the LoRA adapter in the folder `name`. Whatever that folder lacks, such as a tokenizer, comes from `base`.

    is_merged: merge the adapter into the weights, so that it loads as a plain transformers model.
    dropout: a dropout rate that replaces the adapter's own.
    """

    base: Pretrained = field(kw_only=True)
    is_merged: bool = field(default=False, kw_only=True)
    dropout: float | None = field(default=None, kw_only=True)

    @property
    @override
    def computed_in(self) -> str | None:
        return "float32" if self.is_merged and self.uses_record else self.base.computed_in

    @property
    @override
    def quantize(self) -> str | None:
        return None if self.is_merged else self.base_quantize  # merged weights have been rounded already

    @property
    @override
    def has_adapter(self) -> bool:
        return not self.is_merged

    @override
    def merged(self) -> Pretrained:
        return replace(self, is_merged=True)

    @override
    def whole_model(self) -> Pretrained:
        return self.base.whole_model()

    @override
    def folders(self) -> list[str]:
        return [self.name, *self.base.folders()]

    @override
    def config(self) -> Any:
        with located(f"the base of the adapter {self.name}"):
            config = self.base.config()
        text = config.get_text_config()
        text.vocab_size = max(text.vocab_size, self._rows_needed)  # the adapter may add rows to the embeddings
        return config

    @override
    def generation_config(self) -> Any:
        return super().generation_config() or self.base.generation_config()

    @override
    def _stored_tokenizer(self) -> Any:
        has_own = self.tokenizer_source is not None or Path(self.name, "tokenizer_config.json").exists()
        return super()._stored_tokenizer() if has_own else self.base.tokenizer()

    @property
    @override
    def processor_source(self) -> Pretrained:
        has_own = any(Path(self.name, file).exists() for file in PROCESSOR_FILES)
        return self if has_own else self.base.processor_source

    @override
    def skeleton(self) -> Any:
        from peft import get_peft_model

        stock = self._sized_base.skeleton()
        if self.is_merged:
            return stock
        with self._load_errors(), torch.device("meta"):
            config = adapter_config(stock, Path(self.name))
            config.base_model_name_or_path = None  # PEFT would warn if the name were spelt differently
            return get_peft_model(stock, config)

    def weights(self, float64: bool = False, lazy: bool = False, frozen: bool = False) -> Any:
        """Load a PEFT model in which only the adapter trains. If merged, load a plain model, and ignore `lazy`."""
        if self.is_merged:
            stock = self.base_weights(float64)
            if self.base_quantize:
                round_as_quantised(stock, self.base_quantize)
            model = self.merged_into(stock)
            self._resize_embeddings(model)
            return model.requires_grad_(not frozen)
        stock = self.base_weights(float64, lazy)
        if not self.adapts_tower(stock):
            hide_towers(stock)
        with self._load_errors():
            model = load_adapter(stock, Path(self.name), 0.0 if frozen else self.dropout)
        model.active_peft_config.base_model_name_or_path = self.base.name  # the stored one may be a relative path
        if frozen:
            return model.requires_grad_(False)
        config = model.active_peft_config
        saved_whole = [*(config.modules_to_save or ()), *(getattr(config, "modules_to_tie", None) or ())]
        for found in filter(None, map(_WHOLE_EMBEDDING.search, self.tensors)):
            require(
                found[1] in saved_whole,
                f"{self.name} also holds its base's {found[1]}, which training would lose. Run isograd export first",
            )
        return model

    def adapts_tower(self, stock: Any) -> bool:
        """Return whether some of the adapter's weights lie in a tower of its base."""
        towers = [f"base_model.model.{name}" for name in find_towers(stock)]
        return any(is_within(key, towers) for key in self.tensors)

    def base_weights(self, float64: bool = False, lazy: bool = False) -> Any:
        """Load the frozen transformers model that the adapter fits."""
        self._require_same_base()
        model = self._sized_base.weights(float64, lazy, frozen=True)
        model.generation_config = self.generation_config() or model.generation_config
        return model

    def _require_same_base(self) -> None:
        if self.record.base is None or not self.base.is_stored:
            return
        now = base_fingerprint(replace(self.base, as_scorer=self.as_scorer))
        difference = model_difference(self.record.base.model_dump(), now, set())
        require(
            not difference,
            f"{self.base.name} is not the model that the adapter {self.name} was trained on: {difference}. Restore "
            f"that model, or put its new place under base_model_name_or_path in {ADAPTER_CONFIG}",
        )

    def merged_into(self, stock: Any) -> Any:
        """Merge the adapter into a model from `base_weights`. The result takes this folder's name."""
        with self._load_errors():
            model = merge_lora(stock, Path(self.name))
        model.name_or_path = model.config.name_or_path = self.name
        return model

    @cached_property
    @override
    def side_files(self) -> list[Path]:
        return self.base.side_files

    def other_tensors(self, stock: Any, names: Collection[str]) -> dict[str, Tensor]:
        """Return the base's tensors, or the towers as `stock` holds them if this adapter has been merged into those."""
        if not (self.is_merged and self.adapts_tower(stock)):
            return self.base.other_tensors(stock, names)
        towers = {name: x for name, x in self.weights(frozen=True).state_dict().items() if name not in names}
        return self.base.other_tensors(stock, [*names, *towers]) | revert_weight_conversion(stock, towers)

    @override
    def score_weight(self) -> Tensor | None:
        own = self.tensors.get("base_model.model.score.weight")
        return self.base.score_weight() if own is None else own

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Return all tensors in the adapter's file."""
        from peft import load_peft_weights

        with self._load_errors():
            return load_peft_weights(self.name, device="cpu")

    @cached_property
    def _rows_needed(self) -> int:
        """Return how many embedding rows the adapter needs, for the tokens that it trains or the rows it saved."""
        indices = (adapter_options(self.name) or {}).get("trainable_token_indices") or []
        by_layer = indices.values() if isinstance(indices, dict) else [indices]
        for_tokens = [index + 1 for layer in by_layer for index in layer]
        saved = [len(tensor) for key, tensor in self.tensors.items() if _WHOLE_EMBEDDING.search(key)]
        return max(saved + for_tokens, default=0)

    @cached_property
    def _sized_base(self) -> Pretrained:
        rows = self.config().get_text_config().vocab_size
        is_grown = rows > self.base.config().get_text_config().vocab_size
        base = replace(self.base, embedding_rows=rows if is_grown else None, as_scorer=self.as_scorer)
        return replace(base, leaves_experts_unread=self.leaves_experts_unread and not self.is_merged)

    def _load_errors(self) -> Any:
        return load_errors("the adapter", self.name, f"It must be one that PEFT saved for {self.base.name}")
