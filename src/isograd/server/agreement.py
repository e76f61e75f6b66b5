"""Under torchrun, the ranks prove that they would compute the same before the server takes a request."""

from pathlib import Path

from isograd.config.fields import flag
from isograd.config.options.serve import ServeConfig
from isograd.core.ranks import Ranks
from isograd.loading.earlier_stage import base_fingerprint, open_model
from isograd.parallel.agreement import facts_of_a_model, facts_of_the_process, require_agreement, require_shared_folder

# The options that every rank reads. The others, such as the key, concern only the first.
_OPTIONS = ("model", "alias", "dtype", "micro_batch_tokens", "share_prefixes", "max_models", "max_lora_rank")


def require_same_server(config: ServeConfig, ranks: Ranks) -> None:
    """Refuse ranks that differ in their options or their models, or that do not see the same state folder."""
    if ranks.size == 1:
        return
    facts = facts_of_the_process(config) | {flag(name): getattr(config, name) for name in _OPTIONS}
    for role in ("model", "teacher"):
        if name := getattr(config, role):
            facts |= facts_of_a_model(role, base_fingerprint(open_model(name, config.trust_remote_code)))
    require_agreement(ranks, facts)
    require_shared_folder(ranks, Path(config.state_dir, "scratch"), "--state-dir")
