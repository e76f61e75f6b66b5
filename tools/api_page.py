"""Generate docs/api.md from signatures and docstrings. The lists in this module decide what is public."""

import importlib
import inspect
import re
from typing import Any

_HEAD = """# Python API

This page lists everything that is public. Any other name, method or parameter may change in any release. `help()` shows
the types and the whole docstring of each name. [Flags](flags.md) has the keywords of the calls, and
[Objectives](objectives.md) the symbols in the losses' formulas. `make generated` writes this page.
"""

# Module -> title -> names. A test checks each module's names against its `__all__`.
PUBLIC = {
    "isograd": {
        "Commands as calls": "sft dpo kto reward grpo ppo distill eval export chat Result Step Chat InputError Notice",
        "Reading a run": "read_run RunLog",
        "Tools and environments": "Tool EpisodeFailed",
        "Your own training loop": "LanguageModel Ledger score from_logits Engine Example Sampler Sampling Sample",
        "Writing a loss": "Tokens Term Aggregation Mean Sum Min Max Derived losses",
    },
    "isograd.losses": {
        "Losses": "named Loss PolicyLoss ValueLoss DPO KTO kto_reference_point BradleyTerry BalanceLoss",
        "Objectives for PolicyLoss": "SFT Reinforce ImportanceSampling PPO GSPO CISPO SAPO DRO GMPO VESPO Distill",
        "Parts of PolicyLoss": "KL Divergence Correction Reject",
        "Advantages": "group_advantages discounted_returns gae Whiten",
    },
    "isograd.audit": {
        "Running an audit": "audit audit_live assert_clean Report Finding",
        "Writing an adapter": "adapters as_adapter trainer_step placeholder_data VOCAB_SIZE PAD_ID",
    },
    "isograd.audit.adapters": {"": "trainer trl_sft trl_grpo trl_dpo liger_grpo isograd"},
    "isograd.megatron": {"": "MegatronLedger"},
}
# The public methods, properties and attributes of each class. The parameters of a dataclass are attributes too.
MEMBERS = {
    "Step": "number metrics save stop",
    "Chat": "messages say reset",
    "RunLog": "options metrics alarms episodes losses tokens",
    "LanguageModel": "abilities",
    "Ledger": "count backward record settle",
    "Engine": "forward_backward optim_step evaluate",
    "Example": "from_labels from_completion from_calls join split with_inputs",
    "Sampler": "sample clear",
    "Sample": "as_example",
    "Tokens": "seq_sum seq_mean spread where with_inputs routing",
    "Loss": "local ignores",
    "Report": "verdict faults",
    "Finding": "cause mend",
    "MegatronLedger": "count assemble result settle",
}
_PRIVATE_PARAMETERS = {"self", "ranks", "shard_to", "watched", "spans"}
_MADE_BY_ISOGRAD = {"Step", "Chat", "RunLog"}  # their constructors are not public
# Constants and attributes have no docstrings, and those of modules are written for developers.
_DESCRIPTIONS = {
    "VOCAB_SIZE": "The size of the vocabulary that the audit's tokens come from.",
    "PAD_ID": "The id of the audit's padding token.",
    "abilities": "Says which parts of the fast path this model passed the checks for.",
    "options": "The contents of config.yaml.",
    "number": "The step's number, from 1.",
    "metrics": "The step's row of metrics.jsonl.",
    "messages": "All turns so far, in transformers' chat format. You may change them.",
    "losses": "The module [`isograd.losses`](#isogradlosses).",
    "adapters": "The module [`isograd.audit.adapters`](#isogradauditadapters).",
}
_EXPLAINED_FIELDS = {"Result", "Sample", "Finding"}  # users read their fields, so the notes on those are shown


def api_page() -> str:
    page = _HEAD
    for module_name, sections in PUBLIC.items():
        module = importlib.import_module(module_name)
        page += f"\n## {module_name}\n"
        for title, names in sections.items():
            page += f"\n### {title}\n\n" if title else "\n"
            page += "".join(_entry(name, getattr(module, name)) for name in names.split())
    return page


def _entry(name: str, thing: Any) -> str:
    if name in _DESCRIPTIONS:
        return f"- **`{name}`**: {_DESCRIPTIONS[name]}\n"
    entry = f"- **`{name}{_parameters(name, thing)}`**: {_summary(thing)}\n"
    if name in _EXPLAINED_FIELDS:
        entry += "".join(f"  - `.{field}`: {note}\n" for field, note in _notes(thing).items())
    for member_name in MEMBERS.get(name, "").split():
        member = getattr(thing, member_name, None)
        if isinstance(member, property) or callable(member):
            entry += f"  - `.{member_name}{_parameters(member_name, member)}`: {_summary(member)}\n"
        else:
            entry += f"  - `.{member_name}`: {_DESCRIPTIONS[member_name]}\n"
    return entry


def _parameters(name: str, thing: Any) -> str:
    """Return the public parameters in brackets, with their defaults and without their types."""
    is_exception = inspect.isclass(thing) and issubclass(thing, BaseException)
    if name in _MADE_BY_ISOGRAD or is_exception or isinstance(thing, property):
        return ""
    if thing.__module__ == "isograd.api.calls":
        return "(**flags)"
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name not in _PRIVATE_PARAMETERS
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(parameters)))  # a default that has no short spelling


def _summary(thing: Any) -> str:
    """Return the first paragraph of the docstring, on one line."""
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def _notes(thing: Any) -> dict[str, str]:
    """Return the docstring's notes of the form `name: text`, which may go on in lines that are indented further."""
    details = (inspect.getdoc(thing) or "").partition("\n\n")[2]
    notes = re.findall(r"^( *)([a-z_]+): (.*(?:\n\1 +.*)*)", details, re.MULTILINE)
    return {name: " ".join(text.split()) for _, name, text in notes}
