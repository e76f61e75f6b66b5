"""A recipe records what a run trains, and how. A run resumes only under the same recipe, however it is spelt.

It is a dict of JSON values, stored in the manifest and in each checkpoint's state.json:

settings: the values in effect of the options that shape the training, and a digest of the data.
contents: fingerprints of the models, the tokenizer, the user's functions and, with images, the vision tower.
peft_matches: whether --lora-targets is matched by PEFT's own rules, as it was in checkpoint format 1.
lora_tokens: the ids of the tokens whose embedding rows are trained together with the adapter.
embedding_rows: the number of embedding rows after the run has added some, or None.
thinking: the template options on thinking that all records share, and that the exports therefore carry.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from isograd.config.fields import flag
from isograd.config.mistakes import CODE_OPTIONS, code_specs
from isograd.config.options.method import MethodConfig
from isograd.config.stored import FREE_ON_RESUME
from isograd.core.errors import notify, require
from isograd.loading.fingerprint import model_difference, model_fingerprint, tokenizer_fingerprint, vision_fingerprint
from isograd.loading.in_memory import LoadedModel
from isograd.loading.pretrained import Pretrained
from isograd.runtime.json_values import json_value
from isograd.train.inputs import Inputs, is_placeholder
from isograd.train.methods.base import Method
from isograd.train.setup.settings import with_absolute_paths

Recipe = dict[str, Any]

_FREE_UNLESS_BITWISE = {"share_prefixes", "threads"}
_MODELS = ("model", "reference", "teacher")
_BY_CONTENTS = {*_MODELS, "tokenizer", "chat_template", "response_template", "data", *CODE_OPTIONS, "reward_weights"}
_UNORDERED = ("stop", "stop_tokens", "lora_targets", "lora_tokens", "lora_whole", "ignore_keys")
_JUDGE = "--judge has been added or removed"
_NEW_RUN = "Restore it, or start a new run"


class History(NamedTuple):
    """Holds what has happened to a run since the state from which it resumes.

    failed: whether an error ended it. The user may then have corrected its loss.
    written_back: the `LoadedModel.trainable_hash` of the weights that it copied into a Python caller's model.
    """

    failed: bool
    written_back: str | None


def recipe_of(config: MethodConfig, inputs: Inputs, method: Method, steps: int) -> Recipe:
    """Return the recipe of this run. It reads every weight of every model once, to fingerprint them."""
    settings = with_absolute_paths(config.model_dump(mode="json", exclude={*FREE_ON_RESUME, "steps", "epochs"}))
    settings |= {"method": config.method, "data": method.source.data.digest, "max_length": inputs.encoder.max_length}
    if config.lr_decay != "constant" or config.warmup_ratio:
        settings["steps"] = steps

    tokenizer = inputs.encoder.tokenizer_if_any
    specs = [spec for option in CODE_OPTIONS for spec in code_specs(settings.get(option)) if ":" in spec]
    contents: dict[str, Any] = {
        "models": {role: model_fingerprint(source, inputs.ranks) for role, source in inputs.models.items()},
        "reward_models": [model_fingerprint(source) for source in inputs.reward_models],
        "tokenizer": None if tokenizer is None else tokenizer_fingerprint(tokenizer),
        "functions": {spec: inputs.function(spec).fingerprint() for spec in specs},
    }
    if method.source.judge:
        contents["functions"]["--judge"] = method.source.judge
    if inputs.encoder.has_images and inputs.model.is_stored:
        whole = replace(inputs.model.whole_model(), leaves_experts_unread=True).weights(lazy=True, frozen=True)
        contents["images"] = vision_fingerprint(whole, inputs.model.image_processor)
    rows = inputs.model.embedding_rows
    recipe = {"settings": settings, "contents": contents, "peft_matches": False, "embedding_rows": rows}
    return json_value(recipe | {"thinking": inputs.encoder.seen.thinking or {}})


def check_same_recipe(
    before: Recipe, now: Recipe, config: MethodConfig, inputs: Inputs, method: Method, history: History
) -> None:
    """Check that resuming with the recipe `now` continues the run that was saved with the recipe `before`."""
    earlier_method = before["settings"].get("method", config.method)
    require(earlier_method == config.method, f"cannot resume: the run is one of isograd {earlier_method}")
    require(
        before["settings"]["data"] == now["settings"]["data"],
        f"cannot resume: the contents of --data differ from those that the run was trained on. {_NEW_RUN}",
    )
    changes = _changed_settings(before, now, config, inputs.default_max_length)
    require(not changes, f"cannot resume with changed settings: {'; '.join(changes)}. Restore them, or start a new run")
    _check_functions(before, now, history.failed)
    _notify_of_changed_reward_models(before, now)
    if before["settings"].get("reference") and "reference" not in inputs.models:  # the model takes its place
        _check_model("reference", before, now, inputs.model, set())
    for role, source in inputs.models.items():
        _check_model(role, before, now, source, _weights_from_checkpoint(role, source, method, history))
    for part, earlier in (before["contents"] or {}).get("images", {}).items():
        same = now["contents"].get("images", {}).get(part, earlier) == earlier
        require(same, f"cannot resume: the {part} has changed. {_NEW_RUN}")
    if before["contents"] and before["contents"]["tokenizer"] and now["contents"]["tokenizer"]:
        for part, digest in before["contents"]["tokenizer"].items():
            same = now["contents"]["tokenizer"][part] == digest
            require(same, f"cannot resume: the tokenizer's {part} has changed. {_NEW_RUN}")


def _changed_settings(before: Recipe, now: Recipe, config: MethodConfig, default_max_length: int) -> list[str]:
    """Return a description of each setting that has changed and must not."""
    skipped = _BY_CONTENTS if config.bitwise else _BY_CONTENTS | _FREE_UNLESS_BITWISE
    if config.dtype is None:
        skipped = skipped | {"dtype"}  # it follows the device, which may have changed
    if not before["contents"]:  # the chat template can then be compared only by its name
        skipped = skipped - {"chat_template"}
    old = _in_effect(before["settings"], type(config), default_max_length)
    new = _in_effect(now["settings"], type(config), default_max_length)
    names = [name for name in before["settings"] if name in now["settings"] and name not in skipped]
    changes = [f"{flag(name)} was {old[name]}, and is now {new[name]}" for name in names if old[name] != new[name]]

    for option in CODE_OPTIONS:
        old_names, new_names = _function_names(old, option), _function_names(new, option)
        # A function that was passed as an object may be corrected under any name.
        may_be_renamed = any(map(is_placeholder, [*code_specs(old.get(option)), *code_specs(new.get(option))]))
        is_renamed = sorted(old_names) != sorted(new_names)
        if len(old_names) != len(new_names) or (is_renamed and not may_be_renamed):
            changes.append(f"{flag(option)} was {old.get(option)}, and is now {new.get(option)}")
        elif option == "reward" and _weights_by_name(old, new_names) != (new.get("reward_weights") or []):
            was, now_is = old["reward_weights"], new["reward_weights"]
            changes.append(f"--reward-weights was {was}, and is now {now_is}" if len(was) == len(now_is) else _JUDGE)
    return changes


def _in_effect(settings: Mapping[str, Any], kind: type[MethodConfig], default_max_length: int) -> dict[str, Any]:
    """Return the settings in a form in which two spellings compare equal: with defaults filled in and sets sorted."""
    config = kind.model_construct(**settings).resolved()
    values = dict(settings) | {name: json_value(value) for name, value in config}
    values["max_length"] = values["max_length"] or default_max_length
    defaults = config.loss_defaults() | {"aggregation_length": config.longest_reply or values["max_length"]}
    values |= {name: default for name, default in defaults.items() if name in values and values[name] is None}
    values |= {name: sorted(set(values[name] or ())) or None for name in _UNORDERED if name in values}
    values["template_options"] = values["template_options"] or None
    values["on_policy"] = config.ratio_is_one
    return values


def _function_names(settings: Mapping[str, Any], option: str) -> list[str]:
    return [Path(spec.rpartition(":")[2]).name.removesuffix(">") for spec in code_specs(settings.get(option))]


def _weights_by_name(settings: Mapping[str, Any], names: list[str]) -> list[float]:
    """Return the rewards' weights in the order of `names`, or in their own if one was renamed. A judge's is last."""
    weights = settings.get("reward_weights") or []
    by_name = dict(zip(_function_names(settings, "reward"), weights, strict=False))
    if by_name.keys() != set(names):
        return weights
    return [by_name[name] for name in names] + weights[len(names) :]


def _check_functions(before: Recipe, now: Recipe, failed: bool) -> None:
    """Report each of the user's functions whose code has changed, and reject a changed loss.

    A reward, a tool, an environment or an agent may be corrected at any time, but a loss only after an error.
    """
    if not before["contents"]:
        return
    old, new = before["contents"]["functions"], now["contents"]["functions"]
    for spec, fingerprint in new.items():
        if fingerprint in old.values():
            continue
        if spec == now["settings"]["loss"] and not failed:
            definitions = {old[before["settings"]["loss"]]["definition"], fingerprint["definition"]}
            require(len(definitions) == 1, f"cannot resume: {spec} has changed. {_NEW_RUN}")
        notify(f"the code of {fingerprint['name']} has changed since the checkpoint. Further steps use the new code")


def _notify_of_changed_reward_models(before: Recipe, now: Recipe) -> None:
    """Report a reward model that has changed. Like any reward, it may be replaced at any time."""
    new = now["contents"]["reward_models"]
    for earlier in (before["contents"] or {}).get("reward_models", ()):
        if all(model_difference(earlier, fingerprint, set()) for fingerprint in new):
            notify("a reward model has changed since the checkpoint. The run goes on with the new one")


def _weights_from_checkpoint(role: str, source: Pretrained, method: Method, history: History) -> set[str]:
    """Return the names of the weights that may differ, because this run itself trained the caller's model in place.

    The checkpoint replaces those weights anyway. None may differ if the starting model is also the reference.
    """
    if role != "model" or not isinstance(source, LoadedModel) or method.measures_from_start:
        return set()
    if source.trainable_hash() != history.written_back:
        return set()
    return {name for name, weight in source.module.named_parameters() if weight.requires_grad}


def _of_role(by_role: Mapping[str, Any], role: str) -> Any:
    return by_role.get(role) or by_role["model"]  # the model is its own default reference


def _check_model(role: str, before: Recipe, now: Recipe, source: Pretrained, ignored: set[str]) -> None:
    """Check that the model in this role is the one that the run began with, apart from the `ignored` weights."""
    old_path, new_path = _of_role(before["settings"], role), _of_role(now["settings"], role)
    if before["contents"]:
        earlier = _of_role(before["contents"]["models"], role)
    elif old_path == new_path:
        return
    elif Path(old_path).exists() or not Path(old_path).is_absolute():
        earlier = model_fingerprint(Pretrained(old_path, source.remote_code))
    else:
        notify(f"{old_path} is gone, and this checkpoint has no fingerprint of it. {new_path} is taken to be the same")
        return
    difference = model_difference(earlier, _of_role(now["contents"]["models"], role), ignored)
    fix = "Load it afresh, since training changes it in place" if isinstance(source, LoadedModel) else _NEW_RUN
    require(not difference, f"cannot resume: {flag(role)} is not the one that the run began with: {difference}. {fix}")
