"""Add a LoRA adapter to a model, save it, load it, and merge it into its base."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import InputError, notify, require
from isograd.lora import token_rows
from isograd.lora.targets import LoraTargets, modules_named, tower_targets
from isograd.models.towers import find_towers, is_within, moved_modules, name_of, with_wrapper_names
from isograd.runs.hub_names import split_revision
from isograd.weight_formats.rounding import round_matrices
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
    whole: Sequence[str] = (),
    train_tower: str | None = None,
) -> Any:
    """Return a PEFT model with a new adapter on the named targets, or on the default ones of `LoraTargets`.

    peft_matches: let PEFT decide what the names and the default mean. Only old runs do so: see `runs/migrate.py`.
    tokens: the ids whose rows in the embeddings and the head are trained too.
    whole: the names of the modules that are trained whole.
    train_tower: the value of --train-tower. The projector trains whole, and the rest of the tower gets adapters.
    """
    from peft import get_peft_model  # slow to import

    whole_modules = modules_named(model, whole)
    available, has_towers = LoraTargets(model, without=whole_modules), bool(find_towers(model))
    if peft_matches:
        modules = list(with_wrapper_names(model, dict.fromkeys(targets))) if targets else "all-linear"
        options = available.for_peft(()) | {"target_modules": modules}
    else:
        in_tower, whole_in_tower = tower_targets(model, train_tower)
        options = available.for_peft([*_choose_targets(available, targets, dropout), *in_tower])
        whole_modules += whole_in_tower
    options["trainable_token_indices"] = token_rows.for_peft(model, tokens, whole_modules)
    if whole_modules:
        options |= _whole_for_peft(model, whole_modules)
    try:
        model = get_peft_model(model, lora_config(rank, alpha, options, dropout))
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {error}") from error
    full_names = options["target_modules"]
    if peft_matches:
        full_names = model.targeted_module_names if has_towers else None
    prepare_config_for_saving(model.peft_config["default"], full_names)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = new_lora_weight(name, parameter.shape, generator)
    return model


def _whole_for_peft(stock: Any, modules: list[str]) -> dict[str, Any]:
    """Return the keywords of a `LoraConfig` that trains these modules whole. Tied embeddings stay tied."""
    layers = stock.get_input_embeddings(), stock.get_output_embeddings()
    trains_tied = layers[0].weight is layers[1].weight and name_of(stock, layers[0]) in modules
    return {"modules_to_save": modules, "ensure_weight_tying": trains_tied}


def _choose_targets(available: LoraTargets, targets: Sequence[str] | None, dropout: float) -> list[str]:
    names = available.named(targets) if targets else available.default()
    modules = [name for name in names if name not in available.experts and name not in available.matrices]
    if dropout and modules != names:
        cause = "PEFT has no dropout for an adapter on experts or routers"
        require(not targets, f"{cause}: remove --lora-dropout, or leave them out of --lora-targets")
        notify(f"{cause}, so the experts stay frozen. Remove --lora-dropout to adapt them")
        return modules
    return names


def lora_config(rank: int, alpha: float, targets: Mapping[str, Any], dropout: float = 0.0) -> Any:
    """Return PEFT's config for an adapter. `targets` comes from `LoraTargets.for_peft`."""
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, task_type="CAUSAL_LM", **targets)


def prepare_config_for_saving(config: Any, modules: Sequence[str] | None) -> None:
    """Prepare the config of a newly added adapter for saving: restore the names in `modules`, and sort its sets.

    PEFT shortens the module names, and on loading the short ones would match more modules. It would also save its sets
    in an order that changes from one process to the next.
    """
    if modules is not None:
        config.target_modules = set(modules)
    for name, value in vars(config).items():
        if isinstance(value, set):
            setattr(config, name, sorted(value))


def new_lora_weight(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Return an initial weight with PEFT's distribution, but with the same values on any device and for any dtype."""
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
    """Change the base model that a saved adapter names."""
    repository, revision = split_revision(name)
    update_json(folder / "adapter_config.json", base_model_name_or_path=repository, revision=revision)


def adapter_config(base: Any, folder: Path) -> Any:
    """Return a saved adapter's config, ready for training on `base`.

    An adapter that was trained on a wrapper's text-only class fits the wrapper too. A reward model's adapter is loaded
    without its score, which `loading/scalar_head.py` reads.
    """
    from peft import LoraConfig

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unexpected keyword arguments")  # `require_honoured` has checked those
        config = LoraConfig.from_pretrained(folder)
    if moved_modules(base) and not isinstance(config.target_modules, str):
        in_towers = {name for name in config.target_modules if is_within(name, find_towers(base))}
        config.target_modules = in_towers | set(with_wrapper_names(base, dict.fromkeys(config.target_modules)))
    if config.task_type == "SEQ_CLS":
        config.task_type = "CAUSAL_LM"
        config.modules_to_save = sorted(set(config.modules_to_save or ()) - {"score", "classifier"}) or None
    config.inference_mode = False
    return config


def load_adapter(base: Any, folder: Path, dropout: float | None = None) -> Any:
    """Return a PEFT model around `base`, with a saved adapter that can be trained further."""
    from peft import PeftModel

    config = adapter_config(base, folder)
    modules = None if isinstance(config.target_modules, str) else list(config.target_modules or ())
    if dropout is not None:
        config.lora_dropout = dropout
    key_mapping = {rf"^{re.escape(old)}\.": f"{new}." for old, new in moved_modules(base).items()} or None
    with warnings.catch_warnings():
        # PEFT only warns, and then initialises missing weights anew and drops unexpected ones.
        warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
        warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \['base_model\.model\.score\.weight'\]")
        options: dict[str, Any] = {"key_mapping": key_mapping, "is_trainable": True, "torch_device": "cpu"}
        model = PeftModel.from_pretrained(base, folder, config=config, **options)
        narrow = [weight for weight in model.parameters() if weight.requires_grad and weight.itemsize < 4]
        if narrow:  # PEFT has rounded the adapter's biases and whole modules to the base's dtype, so load them again
            for weight in narrow:
                weight.data = weight.data.float()
            model.load_adapter(folder, model.active_adapter, **options)
    prepare_config_for_saving(model.active_peft_config, modules)
    return model


def merge_lora(base: Any, adapter: Path) -> Any:
    """Return `base` with a saved adapter merged into its weights.

    The sums are taken in float32 or wider. To save memory, the blocks of a bfloat16 base are converted one at a time
    and then rounded back stochastically. All other weights are left in float32.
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
        # Untie the head, or merging an adapter into it or into the embeddings would change both.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        stock.config.tie_word_embeddings = stock.config.get_text_config().tie_word_embeddings = False
    for block in narrow_blocks:
        _merge_narrow_block(block)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already following adapters were merged|All adapters are already merged")
        return model.merge_and_unload()


def _widen(weight: torch.Tensor) -> None:
    """Convert a weight to float32 or wider. Always copy, since merging works in place and a caller may share it."""
    weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def _merge_narrow_block(block: torch.nn.Module) -> None:
    from peft.tuners.lora import LoraLayer

    narrow = [weight for weight in block.parameters() if weight.dtype == torch.bfloat16]
    for weight in narrow:
        _widen(weight)
    for layer in block.modules():
        if isinstance(layer, LoraLayer):
            layer.merge()
    round_matrices(narrow, torch.bfloat16, computed_in="float32")
