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


def load_stock(name: str, float64: bool = False, lazy: bool = False) -> Any:
    """On the CPU. `lazy` leaves the weights in their files' dtype, mapped from disk rather than held in memory."""
    config = load_config(name)
    dtype = torch.float64 if float64 else torch.float32
    options = {"experts_implementation": "eager"} if float64 else {}  # grouped products lack float64
    with _naming(name, "the weights", "It must be a causal language model that transformers supports"):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype="auto" if lazy else dtype, trust_remote_code=False, output_loading_info=True, **options
        )
    missing = sorted(report["missing_keys"])
    require(not missing, f"{name} lacks weights that a causal language model needs: {', '.join(missing[:3])}")
    if lazy:
        from accelerate import init_empty_weights

        # Constants that the model computes, such as an embedding scale, were rounded to the files' dtype.
        with init_empty_weights(include_buffers=False):
            exact = AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
        for path, buffer in exact.named_non_persistent_buffers():
            model.get_buffer(path).data = buffer
        model.config.dtype = dtype
    return model


def add_lora(
    model: Any, rank: int, alpha: float, targets: Sequence[str] | None, dropout: float = 0.0, seed: int = 0
) -> Any:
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
        model = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {error}") from error
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = new_lora_weight(name, parameter.shape, generator)
    return model


def new_lora_weight(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """PEFT's start, under which the adapter changes nothing, but the same on any device and for any stored dtype."""
    weight = torch.zeros(shape)
    if ".lora_A." in name or ".lora_embedding_B." in name:
        weight.uniform_(-1, 1, generator=generator).mul_(shape[1] ** -0.5)
    return weight


def merge_lora(base: str, adapter: Path) -> Any:
    """The base model, loaded afresh in float32, with a saved adapter folded in."""
    from peft import PeftModel

    model = PeftModel.from_pretrained(load_stock(base), adapter, torch_device="cpu")
    stock = model.get_base_model()
    head = stock.get_output_embeddings()
    if hasattr(head, "base_layer") or hasattr(stock.get_input_embeddings(), "base_layer"):
        # Folded into tied weights, an adapter of one side would change the other side too.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        stock.config.tie_word_embeddings = False
    return model.merge_and_unload()
