"""Check that the ranks of a run have the same options, data, models, tokenizer and code before its first step."""

from typing import Any

from isograd.config.fields import flag
from isograd.config.mistakes import CODE_OPTIONS, code_specs
from isograd.config.options.method import MethodConfig
from isograd.core.ranks import Ranks
from isograd.loading.fingerprint import weight_hash
from isograd.loading.in_memory import LoadedModel
from isograd.loading.scalar_head import new_head
from isograd.parallel.agreement import SAME_FILES, facts_of_a_model, facts_of_the_process, require_agreement
from isograd.train.inputs import Inputs, is_placeholder
from isograd.train.methods.base import Method
from isograd.train.setup.recipe import Recipe, recipe_of

_MAY_DIFFER = ("device", "threads", "rank_timeout")
# These may lie elsewhere on another host, so their contents are compared instead of their names.
_PATHS = (
    *("model", "reference", "teacher", "tokenizer", "chat_template", "response_template"),
    *("data", "eval_data", "output", "start_vllm", "mcp", "judge", "judge_prompt", *CODE_OPTIONS),
)


def check_same_options(config: MethodConfig, ranks: Ranks) -> None:
    """Check that all ranks have the same options. This comes first, since they decide which collectives are called."""
    if ranks.size == 1:
        return
    facts: dict[str, Any] = {"the command": config.method}
    for name, value in config:
        if name in _PATHS:
            facts[flag(name)] = list(value) if isinstance(value, dict) else len(code_specs(value))
        elif name not in _MAY_DIFFER or (name == "threads" and config.bitwise):
            facts[flag(name)] = value
    require_agreement(ranks, facts | facts_of_the_process(config))


def agreed_recipe(config: MethodConfig, inputs: Inputs, method: Method, steps: int) -> Recipe:
    """Work out the recipe from each rank's own files, check that the contents agree, and return the first rank's."""
    recipe = recipe_of(config, inputs, method, steps)
    if inputs.ranks.size == 1:
        return recipe
    contents = recipe["contents"]
    facts = {
        "the contents of --data": method.source.data.digest,
        "the held-out data": method.source.eval_data.digest,
        "the tokenizer or its chat template": contents["tokenizer"],
        "the contents of --response-template": inputs.encoder.response_template,
        "the tokens that end a reply": getattr(inputs.model.generation_config(), "eos_token_id", None),
        "the reward models": contents["reward_models"],
        # A reward or a tool that is passed as an object may have settings of its rank's own, such as a device.
        "the code of your functions": [
            fingerprint["definition" if is_placeholder(spec) else "code"]
            for spec, fingerprint in contents["functions"].items()
            if spec == config.loss or not is_placeholder(spec)
        ],
    }
    fix = SAME_FILES
    if isinstance(inputs.model, LoadedModel):
        fix += ", and call torch.manual_seed before you create a model"
        weights = inputs.model.module.named_parameters()
        facts["which weights are frozen"] = [name for name, weight in weights if not weight.requires_grad]
    if method.value_lr is not None:
        facts["the value head or score of --model"] = list(map(weight_hash, new_head(inputs.model).parameters()))
    for role, fingerprint in contents["models"].items():
        facts |= facts_of_a_model(role, fingerprint)
    require_agreement(inputs.ranks, facts, fix)
    return inputs.ranks.from_first(recipe)
