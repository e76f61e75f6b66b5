"""Reading models from a folder or the Hub, adding LoRA, and writing them back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from isograd.core.errors import InputError, require


@contextmanager
def _naming(name: str, what: str, mend: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the Hub client, the parsers and safetensors each raise their own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"cannot load {what} of {name!r}: {cause}. {mend}") from error


def load_config(name: str) -> Any:
    """Quick, so it is where a wrong name is caught."""
    folder = Path(name)
    adapter_only = (folder / "adapter_config.json").exists()
    require(not adapter_only, f"{name} holds a LoRA adapter, not a whole model: export one with --merge-lora")
    with _naming(name, "the model configuration", "Give a Hub name, or a folder that holds config.json"):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    mend = "Put the tokenizer's files beside the model, or give pre-tokenised records"
    with _naming(name, "the tokenizer", mend):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given no files, transformers makes up a tokenizer of special tokens alone.
    require(len(tokenizer) > len(tokenizer.all_special_ids), f"{name} has no tokenizer. {mend}")
    return tokenizer


def check_same_vocabulary(student: str, teacher: str) -> None:
    ours, theirs = (load_config(name).get_text_config().vocab_size for name in (student, teacher))
    mend = "Distillation compares token by token: choose a teacher of the student's family"
    require(
        ours == theirs,
        f"the teacher {teacher} has a vocabulary of {theirs} tokens, the student {ours}. {mend}",
    )
    try:
        ours, theirs = (
            {id_: token for token, id_ in load_tokenizer(name).get_vocab().items()} for name in (student, teacher)
        )
    except InputError:
        return  # with no tokenizer, the size is all there is to compare
    for id_ in sorted(ours.keys() & theirs.keys()):
        if ours[id_] != theirs[id_]:
            raise InputError(
                f"the teacher {teacher} has another vocabulary: its token {id_} is {theirs[id_]!r}, "
                f"the student's {ours[id_]!r}. {mend}"
            )


def pick_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    require(device.type in ("cpu", "cuda"), f"unknown device {name!r}: use cpu, cuda or cuda:N")
    present = device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()
    require(present, f"device {name} is not on this machine: use --device cpu")
    return device


def load_stock(name: str, device: torch.device, float64: bool = False) -> Any:
    config = load_config(name)
    options: dict[str, Any] = {"dtype": torch.float32}
    if float64:
        options = {"dtype": torch.float64, "experts_implementation": "eager"}  # grouped products lack float64
    with _naming(name, "the weights", "It must be a causal language model that transformers supports"):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, config=config, trust_remote_code=False, output_loading_info=True, **options
        )
    missing = sorted(report["missing_keys"])
    require(not missing, f"{name} lacks weights that a causal language model needs: {', '.join(missing[:3])}")
    return model.to(device, torch.float64) if float64 else model.to(device)


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str] | None, dropout: float = 0.0) -> Any:
    """On the named modules, or on every linear layer but the head."""
    from peft import LoraConfig, get_peft_model  # slow to import

    names = [name for name, _ in model.named_modules()] + [name for name, _ in model.named_parameters()]
    for target in targets or ():
        found = any(f".{name}".endswith(f".{target}") for name in names)
        require(found, f"lora_targets: the model has no module named {target!r}")
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=list(targets) if targets else "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {error}") from error


def merge_lora(model: Any) -> Any:
    """The stock model with the adapter folded in. This uses the PEFT model up."""
    stock = model.float().get_base_model()
    head = stock.get_output_embeddings()
    if hasattr(head, "base_layer") or hasattr(stock.get_input_embeddings(), "base_layer"):
        # Folded into tied weights, an adapter of one side would change the other side too.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        stock.config.tie_word_embeddings = False
    return model.merge_and_unload()
