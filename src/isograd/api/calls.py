"""`isograd.sft` and its siblings. Each takes the flags of its command as keywords, and the same path from there."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, Unpack, get_type_hints

from isograd.api.arguments import split_arguments
from isograd.api.keywords import (
    ChatKeywords,
    DistillKeywords,
    DPOKeywords,
    EvalKeywords,
    ExportKeywords,
    GRPOKeywords,
    KTOKeywords,
    PPOKeywords,
    RewardModelKeywords,
    SFTKeywords,
)
from isograd.commands import eval as evaluation, export as exporting
from isograd.commands.chat import Chat
from isograd.config.base import Options
from isograd.config.commands import COMMANDS
from isograd.config.options.methods import METHODS as CONFIGS
from isograd.config.options.trained import ChatConfig, EvalConfig, ExportConfig
from isograd.config.resolve import resolve
from isograd.core.errors import require
from isograd.train.methods.registry import METHODS
from isograd.train.run import train
from isograd.train.saving.results import Result

Call = TypeVar("Call", bound=Callable[..., Any])
Config = TypeVar("Config", bound=Options)


def _with_signature(keywords: type) -> Callable[[Call], Call]:
    """Editors read the keywords from the annotation. `help` and notebooks read them from the signature."""

    def decorate(call: Call) -> Call:
        fields = COMMANDS[call.__name__][0].model_fields
        defaults = {name: field.default for name, field in fields.items() if not field.is_required()}
        parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=annotation)
            for name, annotation in get_type_hints(keywords).items()
        ]
        vars(call)["__signature__"] = inspect.Signature(parameters, return_annotation=get_type_hints(call)["return"])
        return call

    return decorate


def _train(method: str, keywords: Mapping[str, Any]) -> Result:
    arguments = split_arguments(keywords)
    config = resolve(CONFIGS[method], method, arguments.options, arguments.config_file, spell=str)
    return train(METHODS[method], config, arguments.objects, arguments.callbacks)


def _configured(kind: type[Config], command: str, keywords: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """For a call that does not train: its config, and its Python objects."""
    require("callbacks" not in keywords, f"isograd {command} takes no steps, and so no callbacks")
    arguments = split_arguments(keywords)
    return resolve(kind, command, arguments.options, arguments.config_file, spell=str), arguments.objects


@_with_signature(SFTKeywords)
def sft(**options: Unpack[SFTKeywords]) -> Result:
    """Supervised fine-tuning on chats, prompts with completions, text, or token ids.

    Needs `model` and `data`. Every flag of `isograd sft` is a keyword. Bad input raises `InputError`.

        isograd.sft(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=[{"text": "Hello."}], lora_rank=8)
    """
    return _train("sft", options)


@_with_signature(DPOKeywords)
def dpo(**options: Unpack[DPOKeywords]) -> Result:
    """Preference tuning on pairs of a chosen and a rejected reply.

    Needs `model` and `data`. Every flag of `isograd dpo` is a keyword. Bad input raises `InputError`.

        isograd.dpo(model=model, data=[{"prompt": "2 + 2 = ", "chosen": "4", "rejected": "5"}], beta=0.1)
    """
    return _train("dpo", options)


@_with_signature(KTOKeywords)
def kto(**options: Unpack[KTOKeywords]) -> Result:
    """Preference tuning on single replies, each with a label that says whether it is desirable.

    Needs `model` and `data`. Every flag of `isograd kto` is a keyword. Bad input raises `InputError`.

        isograd.kto(model=model, data=[{"prompt": "2 + 2 = ", "completion": "5", "label": False}, ...])
    """
    return _train("kto", options)


@_with_signature(RewardModelKeywords)
def reward(**options: Unpack[RewardModelKeywords]) -> Result:
    """Train a reward model on pairs of a chosen and a rejected reply. The keyword `reward` takes the result.

    Needs `model` and `data`. Every flag of `isograd reward` is a keyword. Bad input raises `InputError`.

        judge = isograd.reward(model=model, data=[{"prompt": "2 + 2 = ", "chosen": "4", "rejected": "5"}])
    """
    return _train("reward", options)


@_with_signature(GRPOKeywords)
def grpo(**options: Unpack[GRPOKeywords]) -> Result:
    """Reinforcement learning without a critic: GRPO, Dr. GRPO, DAPO, GSPO, CISPO, RLOO, REINFORCE++.

    Needs `model`, `data`, and `reward`, `env` or `agent`. Every flag of `isograd grpo` is a keyword.
    Bad input raises `InputError`.

        isograd.grpo(model=model, data=prompts, reward=lambda completions: [-len(text) for text in completions])
    """
    return _train("grpo", options)


@_with_signature(PPOKeywords)
def ppo(**options: Unpack[PPOKeywords]) -> Result:
    """Reinforcement learning with a value head and generalised advantage estimation.

    Needs `model`, `data`, and `reward`, `env` or `agent`. Every flag of `isograd ppo` is a keyword.
    Bad input raises `InputError`.

        isograd.ppo(model=model, data="problems.jsonl", reward="exact_match")
    """
    return _train("ppo", options)


@_with_signature(DistillKeywords)
def distill(**options: Unpack[DistillKeywords]) -> Result:
    """On-policy distillation: the student samples, and moves towards the teacher on its own replies.

    Needs `model`, `data` and `teacher`. Every flag of `isograd distill` is a keyword. Bad input raises `InputError`.

        isograd.distill(model=student, teacher=teacher, data=prompts)
    """
    return _train("distill", options)


@_with_signature(EvalKeywords)
def eval(**options: Unpack[EvalKeywords]) -> dict[str, float]:
    """Measure a model on held-out data: its loss or, with a reward, the mean reward and pass@k.

    Needs `model` and `data`. Every flag of `isograd eval` is a keyword. Bad input raises `InputError`.

        isograd.eval(model="runs/grpo", data="held_out.jsonl", reward="math", samples=8)["pass@8"]
    """
    return evaluation.evaluate(*_configured(EvalConfig, "eval", options))


@_with_signature(ExportKeywords)
def export(**options: Unpack[ExportKeywords]) -> Path:
    """Write a whole model that transformers or vLLM can serve, and return its folder.

    Needs `model` and `output`. Every flag of `isograd export` is a keyword. Bad input raises `InputError`.

        isograd.export(model="runs/grpo", output="my-model")
    """
    config, objects = _configured(ExportConfig, "export", options)
    require(not objects, "export reads a model from its folder. Give the result of the run that trained it")
    return exporting.export(config)


@_with_signature(ChatKeywords)
def chat(**options: Unpack[ChatKeywords]) -> Chat:
    """Load a model to talk to.

    Needs `model`. Every flag of `isograd chat` is a keyword. Bad input raises `InputError`.

        print(isograd.chat(model="runs/grpo").say("What is 17 + 25?"))
    """
    return Chat(*_configured(ChatConfig, "chat", options))
