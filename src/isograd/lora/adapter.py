"""Adding a LoRA adapter, saving it, and folding it in."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import InputError, notify, require
from isograd.lora import token_rows
from isograd.lora.targets import LoraTargets
from isograd.models.towers import find_towers, moved_modules, with_wrapper_names
from isograd.weight_formats.rounding import narrow_matrices
from isograd.weight_formats.safetensors_files import update_json


def add_lora(
    model: Any,
    rank: int,
    alpha: float,
    targets: Sequence[str] | None,
    dropout: float = 0.0,
    seed: int = 0,
    peft_matches: bool = False,
    tokens: Collection[int] = (),
) -> Any:
    """On the named targets, or on the default ones: see `LoraTargets`.

    peft_matches: PEFT decides what the names and the default mean, as it did for a run of checkpoint format 1.
    tokens: the ids whose rows in the embeddings and the head train too.
    """
    from peft import get_peft_model  # slow to import

    adaptable, has_towers = LoraTargets(model), bool(find_towers(model))
    if peft_matches:
        modules = list(with_wrapper_names(model, dict.fromkeys(targets))) if targets else "all-linear"
        options = adaptable.for_peft(()) | {"target_modules": modules}
    else:
        options = adaptable.for_peft(_chosen(adaptable, targets, dropout))
    options["trainable_token_indices"] = token_rows.for_peft(model, tokens)
    try:
        model = get_peft_model(model, lora_config(rank, alpha, options, dropout))
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {error}") from error
    if not peft_matches:
        settle_config(model.peft_config["default"], options["target_modules"])
    else:
        settle_config(model.peft_config["default"], model.targeted_module_names if has_towers else None)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = new_lora_weight(name, parameter.shape, generator)
    return model


def _chosen(adaptable: LoraTargets, targets: Sequence[str] | None, dropout: float) -> list[str]:
    names = adaptable.named(targets) if targets else adaptable.default()
    modules = [name for name in names if name not in adaptable.experts and name not in adaptable.matrices]
    if dropout and modules != names:
        cause = "PEFT has no dropout for an adapter on experts or routers"
        require(not targets, f"{cause}: remove --lora-dropout, or leave them out of --lora-targets")
        notify(f"{cause}, so the experts stay frozen. Remove --lora-dropout to adapt them")
        return modules
    return names


def lora_config(rank: int, alpha: float, targets: Mapping[str, Any], dropout: float = 0.0) -> Any:
    """PEFT's description of an adapter. `targets` come from `LoraTargets.for_peft`."""
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, task_type="CAUSAL_LM", **targets)


def settle_config(config: Any, modules: Sequence[str] | None) -> None:
    """Make the config of an adapter that has just been added fit for saving.

    PEFT has shortened the names of its `modules`, and would take the short ones for more when it loads the adapter.
    And it would save its sets in an order that changes from one process to the next.
    """
    if modules is not None:
        config.target_modules = set(modules)
    for name, value in vars(config).items():
        if isinstance(value, set):
            setattr(config, name, sorted(value))


def new_lora_weight(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """PEFT's start, under which the adapter changes nothing, but the same on any device and for any stored dtype."""
    weight = torch.zeros(shape)
    if ".lora_A." in name or ".lora_embedding_B." in name:
        weight.uniform_(-1, 1, generator=generator).mul_(shape[1] ** -0.5)
    return weight


def save_adapter(model: Any, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Write a PEFT model's active adapter, with these values for its weights."""
    adapter = model.active_adapter
    model.save_pretrained(folder, state_dict=weights, selected_adapters=[adapter], save_embedding_layers=False)
    if adapter != "default":  # PEFT gives any other adapter a subfolder
        for file in list((folder / adapter).iterdir()):
            file.rename(folder / file.name)
        (folder / adapter).rmdir()


def set_base_name(folder: Path, name: str) -> None:
    """Make a saved adapter name another base."""
    update_json(folder / "adapter_config.json", base_model_name_or_path=name, revision=None)


def adapter_config(base: Any, folder: Path) -> Any:
    """That of a saved adapter, for training it on `base`. An adapter of a wrapper's text-only class fits too.

    A reward model's adapter loads without its score: see `heads`.
    """
    from peft import LoraConfig

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unexpected keyword arguments")  # `require_honoured` has seen to those
        config = LoraConfig.from_pretrained(folder)
    if moved_modules(base) and not isinstance(config.target_modules, str):
        config.target_modules = set(with_wrapper_names(base, dict.fromkeys(config.target_modules)))
    if config.task_type == "SEQ_CLS":
        config.task_type = "CAUSAL_LM"
        config.modules_to_save = sorted(set(config.modules_to_save or ()) - {"score", "classifier"}) or None
    config.inference_mode = False
    return config


def load_adapter(base: Any, folder: Path, dropout: float | None = None) -> Any:
    """A PEFT model round `base`, with a saved adapter that can be trained further."""
    from peft import PeftModel

    config = adapter_config(base, folder)
    modules = None if isinstance(config.target_modules, str) else list(config.target_modules or ())
    if dropout is not None:
        config.lora_dropout = dropout
    key_mapping = {rf"^{re.escape(old)}\.": f"{new}." for old, new in moved_modules(base).items()} or None
    with warnings.catch_warnings():
        # PEFT would go on with new weights for the missing ones, and without the unexpected ones.
        warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
        warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \['base_model\.model\.score\.weight'\]")
        options: dict[str, Any] = {"key_mapping": key_mapping, "is_trainable": True, "torch_device": "cpu"}
        model = PeftModel.from_pretrained(base, folder, config=config, **options)
        if narrow := [weight for weight in model.parameters() if weight.requires_grad and weight.itemsize < 4]:
            # PEFT has rounded the adapter's biases and whole modules to the type of the base.
            for weight in narrow:
                weight.data = weight.data.float()
            model.load_adapter(folder, model.active_adapter, **options)
    settle_config(model.active_peft_config, modules)
    return model


def merge_lora(base: Any, adapter: Path) -> Any:
    """`base`, with a saved adapter folded in.

    The sums are taken in float32 or wider. To save memory, the blocks of a bfloat16 base are widened one at a time and
    narrowed again, stochastically. All else is left in float32.
    """
    blocks = [module for module in base.modules() if isinstance(module, GradientCheckpointingLayer)]
    narrow_blocks = blocks if base.dtype == torch.bfloat16 else []
    widened_later = {weight for block in narrow_blocks for weight in block.parameters()}
    for weight in set(base.parameters()) - widened_later:
        _widen(weight)
    model = load_adapter(base, adapter)
    stock = model.get_base_model()
    head = stock.get_output_embeddings()
    if hasattr(head, "base_layer") or hasattr(stock.get_input_embeddings(), "base_layer"):
        # Folded into tied weights, an adapter of one side would change the other side too.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        stock.config.tie_word_embeddings = stock.config.get_text_config().tie_word_embeddings = False
    for block in narrow_blocks:
        _merge_narrow_block(block)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already following adapters were merged|All adapters are already merged")
        return model.merge_and_unload()


def _widen(weight: torch.Tensor) -> None:
    """Always a copy: the merge writes in place, and a Python caller's model may share the weight."""
    weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def _merge_narrow_block(block: torch.nn.Module) -> None:
    from peft.tuners.lora import LoraLayer

    narrow = [weight for weight in block.parameters() if weight.dtype == torch.bfloat16]
    for weight in narrow:
        _widen(weight)
    for layer in block.modules():
        if isinstance(layer, LoraLayer):
            layer.merge()
    narrow_matrices(narrow, torch.bfloat16, computed_in="float32")
