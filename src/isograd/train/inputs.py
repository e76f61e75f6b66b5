"""Resolve what a run's options name: its models, its data and the user's functions.

The config holds only text. Where a Python call passes an object, such as a model, the config holds a placeholder.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from isograd.config.fields import flag
from isograd.config.mistakes import CODE_OPTIONS, code_specs
from isograd.config.options.method import MethodConfig
from isograd.core.errors import located, notify, require
from isograd.core.ranks import Ranks
from isograd.data.base import DataSet
from isograd.data.read.in_memory import InMemory
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.build import Loader
from isograd.loading.in_memory import LoadedModel
from isograd.loading.open_model import Adapter, absolute_if_local, open_model
from isograd.loading.pretrained import Pretrained
from isograd.loading.teacher_vocabulary import with_vocabulary_of
from isograd.runtime.signals import StopRequest
from isograd.runtime.user_code import UserFunction

_PREFIX = "<python:"


def placeholder(name: str) -> str:
    """Return the text that stands for a Python object in a config and in config.yaml."""
    return f"{_PREFIX}{name}>"


def is_placeholder(value: object) -> bool:
    """Return whether an option's value stands for a Python object."""
    return isinstance(value, str) and value.startswith(_PREFIX)


def _name_in(text: str) -> str:
    return text.removeprefix(_PREFIX).removesuffix(">")


def source_of(
    name: str, objects: Mapping[str, Any], remote_code: bool, tokenizer: str | None = None, uses_record: bool = True
) -> Pretrained:
    """Open the named model with the named tokenizer, without loading weights. Either name may be a placeholder."""
    tokenizer_source = objects.get(tokenizer, absolute_if_local(tokenizer)) if tokenizer else None
    if name not in objects:
        return open_model(name, remote_code, tokenizer_source, uses_record)
    with located(_name_in(name)):
        return LoadedModel(type(objects[name]).__name__, remote_code, tokenizer_source, module=objects[name])


def policy_source(config: MethodConfig, objects: Mapping[str, Any]) -> Pretrained:
    """Open the model that --model names, in the form in which this run trains it."""
    source = source_of(
        config.model, objects, config.trust_remote_code, config.tokenizer, config.rules.reads_result_records
    )
    source = replace(source, image_options=config.image_options)
    if isinstance(source, Adapter) and config.lora_rank:
        source = replace(source, dropout=config.lora_dropout).with_base_quantised(config.quantize)
    elif isinstance(source, Adapter):
        source = source.merged()
    return replace(source, as_scorer=True) if config.method == "reward" else source


def _is_base_of(model: Pretrained, other: Pretrained) -> bool:
    """Return whether `model` is an adapter whose base is the full model `other`."""
    if not isinstance(model, Adapter) or other.has_adapter:
        return False
    return Path(model.base.name).resolve() == Path(other.name).resolve()


class Inputs:
    """Holds everything that a method needs to set itself up. Creating it is quick, and loads no weights.

    objects: the Python objects of the call, by placeholder.
    output: the run folder.
    models: the policy's pretrained model under `model`, and any other under its role, `teacher` or `reference`.
    reward_models: the models that --reward names.
    stop: records whether a signal has asked the run to end.
    """

    def __init__(self, config: MethodConfig, objects: Mapping[str, Any], ranks: Ranks, output: Path) -> None:
        for option, value in config:
            for item in code_specs(value):
                require(
                    not is_placeholder(item) or item in objects,
                    f"this run's {option} was a Python object, which config.yaml cannot hold: give {option} again",
                )
        self._config, self._objects = config, objects
        self.ranks, self.output, self.stop = ranks, output, StopRequest()
        self.loader = Loader(
            config, ranks, config.bitwise, config.quantize, config.quantize_others, self.may_see_images
        )

        self.models = {"model": policy_source(config, objects)}
        self.reward_models: list[Pretrained] = []
        if isinstance(self.model, LoadedModel) and self.model.has_adapter:
            require(
                not config.lora_rank,
                "the model has an adapter, which is what will train: remove lora_rank. "
                "To resume a run that has lora_rank, pass the model that it began with",
            )
        response_template = getattr(config, "response_template", None)
        self.encoder = Encoder(
            self.model, config.max_length, config.chat_template, config.template_options, response_template
        )
        if config.tokenizer:
            _ = self.encoder.tokenizer  # a tokenizer that was asked for must load, even if no record needs it

    @property
    def model(self) -> Pretrained:
        """Return the pretrained model that the policy starts from."""
        return self.models["model"]

    def may_see_images(self) -> bool:
        """Return whether the data has images, or tools or an agent could show the model some."""
        return self.encoder.has_images or (getattr(self._config, "has_turns", False) and self.encoder.takes_images)

    def check_images(self) -> None:
        """Check, once the data is read, that the run's options and models suit its images or its lack of them."""
        config = self._config
        if config.image_options:
            _ = self.model.image_processor  # which checks the options
        if config.train_tower:
            require(self.may_see_images(), "train_tower needs images, and this run has none: remove it")
            require(
                not self.model.has_adapter,
                "training goes on in the adapter, with the parts of the tower that it has: remove train_tower",
            )
            require(
                not (config.lora_rank and getattr(config, "uses_vllm", False)),
                "vLLM cannot sample from an adapter that holds a projector: remove train_tower or lora_rank",
            )
        if not self.encoder.has_images:
            return
        own = self.model.image_processor.settings
        for role, source in self.models.items():
            theirs = source.image_processor.settings
            differing = [f"{x}={own.get(x)}" for x in sorted(own | theirs) if own.get(x) != theirs.get(x)]
            require(
                not differing,
                f"the {role} must see each image as the model does, but their image processors differ: only the model "
                f"has {', '.join(differing)}. Give that in --image-options, or use one of the same family",
            )

    def add_missing_rows(self) -> None:
        """Give every model new embedding rows if the tokenised data holds tokens that only the tokenizer knows."""
        rows = self.encoder.config.vocab_size
        if max(self.encoder.seen.ids, default=0) < rows:
            return
        needed, tokenizer = self.encoder.tokenizer_size, self.encoder.tokenizer
        example = tokenizer.convert_ids_to_tokens(max(self.encoder.seen.ids))
        cause = f"the model has no row for {needed - rows} of the tokenizer's tokens, such as {example}"
        require(not isinstance(self.model, LoadedModel), f"{cause}. First call resize_token_embeddings({needed})")
        require(not self.model.has_adapter, f"{cause}, and an adapter cannot grow. First run isograd export")
        notify(f"{cause}. They get new rows, which start as the mean of the others")
        for role, source in self.models.items():
            self.models[role] = replace(source.merged(), embedding_rows=needed)

    def reward_model(self, name: str) -> Pretrained:
        """Open a reward model that --reward names, and add it to `reward_models`."""
        source = replace(self._source_of(name), as_scorer=True)
        require(
            source.score_weight() is not None,
            f"{name} is no reward model: it has no score. Give a run of isograd reward, or a sequence classifier",
        )
        self.reward_models.append(source)
        return source

    def add_model(self, name: str, role: str) -> Pretrained:
        """Open a teacher or a reference, and add it to `models`. Its length limit then applies to the policy too."""
        source = replace(self._source_of(name), image_options=self._config.image_options)
        if role == "reference" and _is_base_of(self.model, source):  # as the adapter's own run had it
            source = source.with_base_quantised(self.model.quantize)
        source = self.models[role] = with_vocabulary_of(self.model, source, role)
        self.encoder.max_length = min(self.encoder.max_length, Encoder(source).max_length)
        return source

    def _source_of(self, name: str) -> Pretrained:
        return source_of(
            name, self._objects, self._config.trust_remote_code, uses_record=self._config.rules.reads_result_records
        )

    def function(self, spec: str) -> UserFunction:
        """Return the user's function or class that a FILE.py:NAME or a placeholder names."""
        if spec in self._objects:
            return UserFunction.of(self._objects[spec], _name_in(spec))
        return UserFunction.load(spec)

    @property
    def default_max_length(self) -> int:
        """Return the default of --max-length, which is the shortest length limit among the models."""
        return min(Encoder(source).max_length for source in self.models.values())

    def paths(self, data_sets: Iterable[DataSet[Any]]) -> dict[Path, str]:
        """Return every file and folder that the run reads, each with the flag that names it."""
        config = self._config
        named = [(role, folder) for role, source in self.models.items() for folder in source.folders()]
        named += [("reward", folder) for source in self.reward_models for folder in source.folders()]
        named += [("data", file) for data in data_sets for file in data.files]
        for option in ("tokenizer", "chat_template", "response_template", "judge_prompt"):
            named.append((option, getattr(config, option, None) or ""))
        for option in CODE_OPTIONS:
            named += [(option, spec.rpartition(":")[0]) for spec in code_specs(getattr(config, option, None))]

        paths = {Path(name).expanduser(): flag(option) for option, name in named if name and not is_placeholder(name)}
        # A model's folder may consist of symbolic links to files elsewhere.
        for folder in [path for path in paths if path.is_dir()]:
            paths |= {file: paths[folder] for file in folder.iterdir() if file.is_symlink() and file.is_file()}
        return {path: option for path, option in paths.items() if path.exists()}

    @property
    def in_memory(self) -> dict[str, InMemory]:
        """Return the entries of `data` and `eval_data` that are records in memory rather than files."""
        entries = [*self._config.data, *(self._config.eval_data or ())]
        return {entry: InMemory(_name_in(entry), self._objects[entry]) for entry in entries if entry in self._objects}
