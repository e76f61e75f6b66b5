"""Read a whole model from a folder or the Hub."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file, logging

from isograd.core.errors import InputError, notify, require
from isograd.core.out_of_memory import is_out_of_memory
from isograd.images.processor import ImageProcessor, load_processor
from isograd.loading.template_defaults import set_template_defaults
from isograd.loading.without_experts import can_leave_unread, load_without_experts
from isograd.models.moe.routing import router_shape
from isograd.models.towers import find_towers, hide_towers, is_within, is_wrapper, name_of
from isograd.runs.hub_names import split_revision
from isograd.runs.result_record import RECORD_FILE, ResultRecord, record_of
from isograd.weight_formats.mxfp4_fp8 import dequantising_options, without_fp8
from isograd.weight_formats.safetensors_files import is_loaded_exactly, stored_tensor, unloaded_tensors, weight_files

_CAUSAL_ONLY = "It must be a causal language model that transformers supports"
# An export never copies hidden files, subfolders, or the weights, model card and scores from before the training.
_NOT_SIDE_FILES = (
    *(".*", "*/*", "*.index.json", "model.*safetensors", "*-of-*.safetensors", "consolidated*", "value_head.*"),
    *("best.json", RECORD_FILE, "README*", "*_results.json", "trainer_state.json"),
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.nemo"),
)


@dataclass(frozen=True)
class Pretrained:
    """Describes where a model comes from and how to load it. Nothing is read until it is asked for.

    remote_code: allow code that comes with the model to run.
    tokenizer_source: a name or a loaded tokenizer that replaces the model's own.
    embedding_rows: cut or pad the embeddings and the head to this size.
    as_scorer: load it as a reward model, which needs no language-model head.
    uses_record: load it as its isograd.json says. This carries `RunRules.reads_result_records` of `runs/migrate.py`.
    base_quantize: the quantisation of these weights with which an adapter on them was trained.
    image_options: the settings that replace those of the model's own processor.
    leaves_experts_unread: load a mixture with placeholders for its experts, as `models/moe/unread.py` describes.
    """

    name: str
    remote_code: bool = False
    tokenizer_source: Any = None
    embedding_rows: int | None = None
    as_scorer: bool = False
    uses_record: bool = True
    base_quantize: str | None = None
    image_options: Mapping[str, Any] | None = field(default=None, compare=False)
    leaves_experts_unread: bool = False

    @property
    def _repository(self) -> str:
        return split_revision(self.name)[0]

    @property
    def _revision(self) -> str:
        return split_revision(self.name)[1] or "main"

    @cached_property
    def record(self) -> ResultRecord:
        """Return how the model was trained. The record is empty unless isograd wrote the model."""
        return record_of(self.name) if self.uses_record else ResultRecord()

    @property
    def computed_in(self) -> str | None:
        """Return the dtype in which the weights, other than an adapter's own, were trained or merged."""
        return self.record.computed_in

    @property
    def quantize(self) -> str | None:
        """Return how the loaded weights must be quantised to give the model that was trained."""
        return self.base_quantize

    def with_base_quantised(self, kind: str | None) -> "Pretrained":
        """Return a source whose base weights are quantised in this way, however it was trained."""
        return replace(self, base_quantize=kind)

    @property
    def is_stored(self) -> bool:
        """Return whether the weights are read from files."""
        return True

    @property
    def has_adapter(self) -> bool:
        """Return whether `weights` gives a PEFT model."""
        return False

    def merged(self) -> "Pretrained":
        """Return a source of the same model with any adapter merged into its weights."""
        return self

    def whole_model(self) -> "Pretrained":
        """Return the source of the whole model beneath any adapters."""
        return self

    def folders(self) -> list[str]:
        """Return the folders or Hub names from which its files are read."""
        return [self.name]

    def score_weight(self) -> torch.Tensor | None:
        """Return a sequence classifier's last layer, of shape [labels, hidden], or None for any other model."""
        config = self.config()
        if config.num_labels != 1 and "ForSequenceClassification" not in str(config.architectures):
            return None
        with load_errors("the weights", self.name, _CAUSAL_ONLY):
            self._fetch_safetensors()
            return stored_tensor(self.folder, "score.weight")

    def config(self) -> Any:
        """Load the model's config. This is quick, so it is where a wrong name is caught."""
        fix = "Give a Hub name, or a folder that holds config.json"
        with load_errors("the model configuration", self.name, fix):
            config = AutoConfig.from_pretrained(
                self._repository, revision=self._revision, trust_remote_code=self.remote_code
            )
        kernel = str(config._attn_implementation or config.get_text_config()._attn_implementation)
        require(
            self.remote_code or "/" not in kernel,
            f"the config.json of {self.name} names code on the Hub as its attn_implementation: {kernel}. Remove that "
            "key or, to run the code, pass --trust-remote-code",
        )
        return config

    def generation_config(self) -> Any:
        """Load the model's generation config, or return None if it has none."""
        try:
            return GenerationConfig.from_pretrained(self._repository, revision=self._revision)
        except OSError as error:
            file = Path(self.name, GENERATION_CONFIG_NAME)
            require(not file.exists(), f"cannot read {file}, which names the stop tokens: {_first_line(error)}. Fix it")
            return None

    def tokenizer(self) -> Any:
        """Load a new tokenizer, which the caller may change. Its template defaults to the options from training."""
        return set_template_defaults(self._stored_tokenizer(), self.record.template_options)

    def _stored_tokenizer(self) -> Any:
        source = self.name if self.tokenizer_source is None else self.tokenizer_source
        if not isinstance(source, str):
            return copy.deepcopy(source)
        fix = "Put the tokenizer's files beside the model, name it with --tokenizer, or give pre-tokenised records"
        with load_errors("the tokenizer", source, fix):
            repository, revision = split_revision(source)
            tokenizer = AutoTokenizer.from_pretrained(repository, revision=revision, trust_remote_code=self.remote_code)
        # Given no files, transformers makes up a tokenizer of special tokens alone.
        require(len(tokenizer) > len(tokenizer.all_special_ids), f"{source} has no tokenizer. {fix}")
        return tokenizer

    @property
    def takes_images(self) -> bool:
        """Return whether the model has a vision tower, going by its config."""
        config = self.config()
        has_placeholder = isinstance(getattr(config, "image_token_id", None), int)
        if not (has_placeholder and is_wrapper(config)):
            return False
        causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, "")  # for Gemma, that is the wrapper
        return self._auto_class(config) is AutoModelForImageTextToText or causal_class.endswith("ConditionalGeneration")

    @property
    def processor_source(self) -> "Pretrained":
        """Return the model that has the files of this one's processor."""
        return self

    @cached_property
    def image_processor(self) -> ImageProcessor:
        """Load the processor that turns images into this model's tokens and pixels."""
        require(self.takes_images, f"{self.name} is a model for text alone. Use one that reads images")
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING  # slow to import

        config, source = self.config(), self.processor_source
        fix = "Put its preprocessor_config.json beside it, and check any --image-options"
        with load_errors("the image processor", source.name, fix):
            hub_options = {"revision": source._revision, "trust_remote_code": self.remote_code}
            kind = PROCESSOR_MAPPING[type(config)]
            stock = load_processor(kind, source._repository, self.image_options or {}, **hub_options)
            return ImageProcessor(stock, config.image_token_id)

    def skeleton(self) -> Any:
        """Build the model on the meta device, with no weights loaded and its towers hidden."""
        config = self.config()
        with load_errors("the weights", self.name, _CAUSAL_ONLY), torch.device("meta"):
            model = self._auto_class(config).from_config(config, trust_remote_code=self.remote_code)
        self._require_text_model(model)
        if self.embedding_rows is not None:
            model.resize_token_embeddings(self.embedding_rows, mean_resizing=False)
        return hide_towers(model)

    def weights(self, float64: bool = False, lazy: bool = False, frozen: bool = False) -> Any:
        """Load the model on the CPU. With `lazy`, the weights stay in their stored dtype and are memory-mapped."""
        config = self.config()
        dtype = torch.float64 if float64 else torch.float32
        options: dict[str, Any] = {"trust_remote_code": self.remote_code}
        if float64:
            options["experts_implementation"] = "eager"  # grouped matmuls lack float64
        model = self._read(config, "auto" if lazy else dtype, options)
        if lazy and not is_loaded_exactly(model, self.folder, dtype):
            model, lazy = self._read(config, dtype, options), False
        if lazy:
            from accelerate import init_empty_weights

            # Constants that the model computes, such as an embedding scale, were rounded to the files' dtype.
            with init_empty_weights(include_buffers=False):
                exact = self._auto_class(config).from_config(config, dtype=dtype, **options)
            for path, buffer in exact.named_non_persistent_buffers():
                model.get_buffer(path).data = buffer
            model.config.dtype = dtype
        self._resize_embeddings(model)
        return model.requires_grad_(False) if frozen else model

    @cached_property
    def folder(self) -> Path:
        """Return the folder of the model's files. For a Hub model, it is the cached revision that was loaded first."""
        with load_errors("the files", self.name, "Give a Hub name, or a folder that holds config.json"):
            return Path(cached_file(self._repository, CONFIG_NAME, revision=self._revision)).parent

    @cached_property
    def side_files(self) -> list[Path]:
        """Return the files other than weights that an export copies. For a Hub model, fetch any that are missing."""
        try:
            if not Path(self.name).exists() and self.folder.parent.name == "snapshots" and not constants.HF_HUB_OFFLINE:
                self._fetch_side_files()
            files = sorted(set(self.folder.iterdir()) - set(weight_files(self.folder)))
        except (OSError, InputError) as error:
            notify(f"the export lacks the other files of {self.name}, which cannot be read: {error}")
            return []
        return [file for file in files if file.is_file() and not any(map(Path(file.name).match, _NOT_SIDE_FILES))]

    def other_tensors(self, stock: Any, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Return the stored tensors beyond these weights of `stock`, such as towers and extra prediction layers."""
        return without_fp8(unloaded_tensors(stock, names, self.folder), self.config())

    def _fetch_side_files(self) -> None:
        try:
            snapshot_download(self._repository, revision=self.folder.name, ignore_patterns=list(_NOT_SIDE_FILES))
        except Exception as error:  # the Hub client raises many kinds of error
            notify(f"the export gets only the cached files of {self.name}, since the Hub fails: {_first_line(error)}")

    def _auto_class(self, config: Any) -> Any:
        """Return the auto class that builds the model as it is published, with its wrapper if it has one."""
        is_text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
        has_own_code = self.remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        if is_wrapper(config) and not is_text_class and not has_own_code:
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    def _read(self, config: Any, dtype: torch.dtype | str, options: dict[str, Any]) -> Any:
        dequantising = dequantising_options(config, self.name)
        with load_errors("the weights", self.name, _CAUSAL_ONLY), _quiet() if self.as_scorer else nullcontext():
            model, report = self._read_without_experts(config, dtype, options | dequantising) or (
                self._auto_class(config).from_pretrained(
                    self._repository,
                    revision=self._revision,
                    dtype=dtype,
                    output_loading_info=True,
                    **options,
                    **dequantising,
                )
            )
        if dequantising:  # transformers removes this key only from a wrapper's own config
            vars(model.config.get_text_config()).pop("quantization_config", None)
        self._require_text_model(model)
        unused = list(find_towers(model))
        if self.as_scorer:
            unused.append(name_of(model, model.get_output_embeddings()))
        missing = sorted(name for name in report["missing_keys"] if not is_within(name, unused))
        require(not missing, f"{self.name} lacks weights that a causal language model needs: {', '.join(missing[:3])}")
        _ = self.folder  # cache it, since the Hub may have a newer revision by the time of the export
        return model

    def _read_without_experts(self, config: Any, dtype: Any, options: dict[str, Any]) -> tuple[Any, Any] | None:
        """Return what `from_pretrained` would, but with the experts unread, or None if that is not possible."""
        if not (self.leaves_experts_unread and router_shape(config.get_text_config())):
            return None
        self._fetch_safetensors()
        skeleton, files = replace(self, embedding_rows=None).skeleton(), weight_files(self.folder)
        if not can_leave_unread(skeleton, files):
            return None
        if dtype == "auto":
            dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
        model, report = load_without_experts(skeleton, files, copy.deepcopy(config), dtype, options)
        model.name_or_path = model.config.name_or_path = self._repository
        model.generation_config = self.generation_config() or model.generation_config
        return model, report

    def _fetch_safetensors(self) -> None:
        if not Path(self.name).exists():
            snapshot_download(self._repository, revision=self.folder.name, allow_patterns="model*.safetensors*")

    def _require_text_model(self, model: Any) -> None:
        images = inspect.signature(model.forward).parameters.get("pixel_values")
        needs_images = images is not None and images.default is inspect.Parameter.empty
        require(
            not needs_images and model.get_output_embeddings() is not None,
            f"{self.name} is a {type(model).__name__}, which does not predict text from text alone. {_CAUSAL_ONLY}",
        )

    @torch.no_grad()
    def _resize_embeddings(self, model: Any) -> None:
        """Resize the embeddings. New rows get the mean of the others, so their tokens are no likelier than average."""
        if self.embedding_rows is None:
            return
        rows = model.config.get_text_config().vocab_size
        model.resize_token_embeddings(self.embedding_rows, mean_resizing=False)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            for weight in module.parameters(recurse=False):
                weight[rows:] = weight[:rows].mean(0)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers, which would report a classifier's score as unexpected and its head as missing."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


@contextmanager
def load_errors(what: str, name: str, fix: str) -> Iterator[None]:
    """Turn any failure in this block into an `InputError` that names the model."""
    try:
        yield
    except Exception as error:  # the Hub client, the parsers and safetensors each raise their own
        cause = _first_line(error)
        if "trust_remote_code" in str(error):
            cause, fix = "it needs code of its own", "Read that code and, to run it, pass --trust-remote-code"
        if is_out_of_memory(error):
            fix = "Memory has run out: the files are mapped whole, so raise any limit on the address space (ulimit -v)"
        raise InputError(f"cannot load {what} of {name!r}: {cause}. {fix}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
