"""Define `isograd.sft` and the other calls, which take their commands' flags as keywords."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from isograd.api.arguments import split_arguments
from isograd.api.signatures import with_signature
from isograd.commands import eval as evaluation, export as exporting
from isograd.commands.chat import Chat
from isograd.config.base import Options
from isograd.config.options.methods import METHODS as CONFIGS
from isograd.config.options.trained import ChatConfig, EvalConfig, ExportConfig
from isograd.config.resolve import resolve
from isograd.core.errors import require
from isograd.train.methods.registry import METHODS
from isograd.train.run import train
from isograd.train.saving.results import Result

if TYPE_CHECKING:
    from isograd.api import keywords  # a generated stub, from which editors complete the keywords

Config = TypeVar("Config", bound=Options)


def _train(method: str, given: Mapping[str, Any]) -> Result:
    arguments = split_arguments(given)
    config = resolve(CONFIGS[method], method, arguments.options, arguments.config_file, spell=str)
    return train(METHODS[method], config, arguments.objects, arguments.callbacks)


def _configured(kind: type[Config], command: str, given: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """Return the config of a call that does not train, and the Python objects that it was given."""
    require("callbacks" not in given, f"isograd {command} takes no steps, and so no callbacks")
    arguments = split_arguments(given)
    return resolve(kind, command, arguments.options, arguments.config_file, spell=str), arguments.objects


@with_signature
def sft(**options: "Unpack[keywords.SFT]") -> Result:
    """Fine-tune a model on chats, prompts with completions, text or token ids.

    It needs `model` and `data`. The other keywords are the flags of the command.

        isograd.sft(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=[{"text": "Hello."}], lora_rank=8)
    """
    return _train("sft", options)


@with_signature
def dpo(**options: "Unpack[keywords.DPO]") -> Result:
    """Train a model on pairs of a chosen and a rejected reply.

    It needs `model` and `data`. The other keywords are the flags of the command.

        isograd.dpo(model=model, data=[{"prompt": "2 + 2 = ", "chosen": "4", "rejected": "5"}], beta=0.1)
    """
    return _train("dpo", options)


@with_signature
def kto(**options: "Unpack[keywords.KTO]") -> Result:
    """Train a model on single replies, each labelled as desirable or not.

    It needs `model` and `data`. The other keywords are the flags of the command.

        isograd.kto(model=model, data=[{"prompt": "2 + 2 = ", "completion": "5", "label": False}, ...])
    """
    return _train("kto", options)


@with_signature
def reward(**options: "Unpack[keywords.RewardModel]") -> Result:
    """Train a reward model on pairs of a chosen and a rejected reply. Its result can be passed as `reward`.

    It needs `model` and `data`. The other keywords are the flags of the command.

        judge = isograd.reward(model=model, data=[{"prompt": "2 + 2 = ", "chosen": "4", "rejected": "5"}])
    """
    return _train("reward", options)


@with_signature
def grpo(**options: "Unpack[keywords.GRPO]") -> Result:
    """Train a model by RL without a critic: GRPO, Dr. GRPO, DAPO, GSPO, CISPO, RLOO or REINFORCE++.

    It needs `model`, `data`, and one of `reward`, `env` and `agent`. The other keywords are the flags of the command.

        isograd.grpo(model=model, data=prompts, reward=lambda completions: [-len(text) for text in completions])
    """
    return _train("grpo", options)


@with_signature
def ppo(**options: "Unpack[keywords.PPO]") -> Result:
    """Train a model by RL with a value head and generalised advantage estimation.

    It needs `model`, `data`, and one of `reward`, `env` and `agent`. The other keywords are the flags of the command.

        isograd.ppo(model=model, data="problems.jsonl", reward="exact_match")
    """
    return _train("ppo", options)


@with_signature
def distill(**options: "Unpack[keywords.Distill]") -> Result:
    """Train a student to match a teacher on the student's own replies.

    It needs `model`, `data` and `teacher`. The other keywords are the flags of the command.

        isograd.distill(model=student, teacher=teacher, data=prompts)
    """
    return _train("distill", options)


@with_signature
def eval(**options: "Unpack[keywords.Eval]") -> dict[str, float]:
    """Return a dict with a model's loss on held-out data or, given a reward, its mean reward and pass@k.

    It needs `model` and `data`. The other keywords are the flags of the command.

        isograd.eval(model="runs/grpo", data="held_out.jsonl", reward="math", samples=8)["pass@8"]
    """
    return evaluation.evaluate(*_configured(EvalConfig, "eval", options))


@with_signature
def export(**options: "Unpack[keywords.Export]") -> Path | str:
    """Write a whole model that transformers or vLLM can serve, and return its path, or its address if it has none.

    It needs `model`, and `output` or `push`. The other keywords are the flags of the command.

        isograd.export(model="runs/grpo", output="my-model")
    """
    config, objects = _configured(ExportConfig, "export", options)
    require(not objects, "export reads a model from its folder. Give the result of the run that trained it")
    return exporting.export(config)


@with_signature
def chat(**options: "Unpack[keywords.Chat]") -> Chat:
    """Load a model, and return a `Chat` with it.

    It needs `model`. The other keywords are the flags of the command.

        print(isograd.chat(model="runs/grpo").say("What is 17 + 25?"))
    """
    return Chat(*_configured(ChatConfig, "chat", options))
