"""What a run trains, and how. A run resumes only under the same recipe, however its options are spelt.

settings: the options that shape the training, by their values in effect, and a digest of the data.
contents: fingerprints of the models, the tokenizer and the user's functions.
peft_matches: see `add_lora`.
lora_tokens, embedding_rows: the ids whose rows train beside the adapter, and the rows that a run adds up to, if any.
thinking: the template options on thinking that all records have, and that the results therefore carry.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isograd.config.fields import flag
from isograd.config.mistakes import CODE_OPTIONS
from isograd.config.options.methods import MethodConfig
from isograd.config.stored import FREE_ON_RESUME
from isograd.core.errors import notify, require
from isograd.loading.fingerprint import model_difference, model_fingerprint, tokenizer_fingerprint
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
_UNORDERED = ("stop", "stop_tokens", "lora_targets", "lora_tokens", "ignore_keys")
_NEW_RUN = "Restore it, or start a new run"


class History(NamedTuple):
    """What has happened to a run since the state that it resumes from.

    failed: an error ended it, so its loss may have been fixed.
    written_back: the `LoadedModel.trainable_hash` with which it left a Python caller's model.
    """

    failed: bool
    written_back: str | None


def recipe_of(config: MethodConfig, inputs: Inputs, method: Method, steps: int) -> Recipe:
    """As JSON values. It reads every weight of every model once."""
    settings = with_absolute_paths(config.model_dump(mode="json", exclude={*FREE_ON_RESUME, "steps", "epochs"}))
    settings |= {"method": config.method, "data": method.source.data.digest, "max_length": inputs.encoder.max_length}
    if config.lr_decay != "constant":
        settings["steps"] = steps

    tokenizer = inputs.encoder.tokenizer_if_any
    specs = [spec for option in CODE_OPTIONS for spec in _specs(settings, option) if ":" in spec]
    contents = {
        "models": {role: model_fingerprint(source) for role, source in inputs.models.items()},
        "reward_models": [model_fingerprint(source) for source in inputs.reward_models],
        "tokenizer": None if tokenizer is None else tokenizer_fingerprint(tokenizer),
        "functions": {spec: inputs.function(spec).fingerprint() for spec in specs},
    }
    rows = inputs.model.embedding_rows
    recipe = {"settings": settings, "contents": contents, "peft_matches": False, "embedding_rows": rows}
    return json_value(recipe | {"thinking": inputs.encoder.common_thinking or {}})


def check_same_recipe(
    before: Recipe, now: Recipe, config: MethodConfig, inputs: Inputs, method: Method, history: History
) -> None:
    """Refuse a real change."""
    earlier_method = before["settings"].get("method", config.method)
    require(earlier_method == config.method, f"cannot resume: the run is one of isograd {earlier_method}")
    require(
        before["settings"]["data"] == now["settings"]["data"],
        f"cannot resume: the contents of --data differ from those that the run was trained on. {_NEW_RUN}",
    )
    changes = _changed_settings(before["settings"], now["settings"], config, inputs, bool(before["contents"]))
    require(not changes, f"cannot resume with changed settings: {'; '.join(changes)}. Restore them, or start a new run")
    _check_functions(before, now, history.failed)
    _notify_of_changed_reward_models(before, now)
    if before["settings"].get("reference") and "reference" not in inputs.models:  # the model stands in for it
        _check_model("reference", before, now, inputs.model, set())
    for role, source in inputs.models.items():
        _check_model(role, before, now, source, _weights_from_checkpoint(role, source, method, history))
    if before["contents"] and before["contents"]["tokenizer"] and now["contents"]["tokenizer"]:
        for part, digest in before["contents"]["tokenizer"].items():
            same = now["contents"]["tokenizer"][part] == digest
            require(same, f"cannot resume: the tokenizer's {part} has changed. {_NEW_RUN}")


def _changed_settings(
    before: Mapping[str, Any], now: Mapping[str, Any], config: MethodConfig, inputs: Inputs, has_contents: bool
) -> list[str]:
    skipped = _BY_CONTENTS if config.bitwise else _BY_CONTENTS | _FREE_UNLESS_BITWISE
    if config.dtype is None:
        skipped = skipped | {"dtype"}  # it follows the device, which may have changed
    if not has_contents:  # the chat template can then be compared only by its name
        skipped = skipped - {"chat_template"}
    old, new = (_in_effect(settings, type(config), inputs) for settings in (before, now))
    names = [name for name in before if name in now and name not in skipped]
    changes = [f"{flag(name)} was {old[name]}, and is now {new[name]}" for name in names if old[name] != new[name]]

    for option in CODE_OPTIONS:
        old_names, new_names = (_function_names(settings, option) for settings in (old, new))
        # A function that was passed as an object may be fixed under any name.
        passed = any(map(is_placeholder, [*_specs(old, option), *_specs(new, option)]))
        if len(old_names) != len(new_names) or (sorted(old_names) != sorted(new_names) and not passed):
            changes.append(f"{flag(option)} was {old.get(option)}, and is now {new.get(option)}")
        elif option == "reward" and old_names and _weights_by_name(old, new_names) != new["reward_weights"]:
            changes.append(f"--reward-weights was {old['reward_weights']}, and is now {new['reward_weights']}")
    return changes


def _in_effect(settings: Mapping[str, Any], kind: type[MethodConfig], inputs: Inputs) -> dict[str, Any]:
    """Two spellings of one setting come out equal: a default that is stated, a list in another order."""
    config = kind.model_construct(**settings).resolved()
    values = dict(settings) | {name: json_value(value) for name, value in config}
    values["max_length"] = values["max_length"] or inputs.longest_sequence
    defaults = config.loss_defaults() | {"aggregation_length": config.longest_reply or values["max_length"]}
    values |= {name: default for name, default in defaults.items() if name in values and values[name] is None}
    values |= {name: sorted(set(values[name] or ())) or None for name in _UNORDERED if name in values}
    values["template_options"] = values["template_options"] or None
    values["on_policy"] = config.ratio_is_one
    return values


def _specs(settings: Mapping[str, Any], option: str) -> list[str]:
    value = settings.get(option) or []
    return [value] if isinstance(value, str) else value


def _function_names(settings: Mapping[str, Any], option: str) -> list[str]:
    return [Path(spec.rpartition(":")[2]).name.removesuffix(">") for spec in _specs(settings, option)]


def _weights_by_name(settings: Mapping[str, Any], names: list[str]) -> list[float]:
    """The rewards' weights in the order of `names`, or in their own if a reward has been renamed."""
    weights = dict(zip(_function_names(settings, "reward"), settings["reward_weights"], strict=True))
    return [weights[name] for name in names] if weights.keys() == set(names) else settings["reward_weights"]


def _check_functions(before: Recipe, now: Recipe, failed: bool) -> None:
    """A reward, a tool, an environment or an agent may be fixed at any time.

    A loss may be changed only after an error has ended the run.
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
    """Like any reward, one may be replaced at any time."""
    new = now["contents"]["reward_models"]
    for earlier in (before["contents"] or {}).get("reward_models", ()):
        if all(model_difference(earlier, fingerprint, set()) for fingerprint in new):
            notify("a reward model has changed since the checkpoint. The run goes on with the new one")


def _weights_from_checkpoint(role: str, source: Pretrained, method: Method, history: History) -> set[str]:
    """This run has trained a loaded model in place. Unless it is the reference too, that does not matter."""
    if role != "model" or not isinstance(source, LoadedModel) or method.measures_from_start:
        return set()
    if source.trainable_hash() != history.written_back:
        return set()
    return {name for name, weight in source.module.named_parameters() if weight.requires_grad}


def _of_role(by_role: Mapping[str, Any], role: str) -> Any:
    return by_role.get(role) or by_role["model"]  # which is the default reference


def _check_model(role: str, before: Recipe, now: Recipe, source: Pretrained, ignored: set[str]) -> None:
    old_path, new_path = (_of_role(recipe["settings"], role) for recipe in (before, now))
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
