"""Send a policy's current weights to vLLM servers, through a folder that they can all read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isograd.engine.policy import Policy
from isograd.loading.scalar_head import VALUE_HEAD_FILE
from isograd.parallel.together import on_first_rank
from isograd.runtime.files import atomic_write, draft_of, write_errors
from isograd.sampling.vllm.client import VLLMSampler
from isograd.sequences.example import Example


def publish_weights(
    policy: Policy, tokenizer: Any, folder: Path, servers: Sequence[VLLMSampler], probe: list[int]
) -> None:
    """Write the weights to `folder` once, then reload and verify each server. Every rank must call this.

    probe: two or more tokens, on which each server's log-probabilities are compared with the policy's.
    """
    # vLLM rounds whole weights to its own dtype, so they are written in that dtype if all servers agree on it.
    # Only the first rank knows the servers' dtypes, and only that rank keeps a snapshot.
    served = {server.dtype or policy.model.dtype for server in servers}
    snapshot = policy.snapshot(served.pop() if len(served) == 1 and not policy.is_adapter else None)
    ids = np.array(probe)
    (expected,) = policy.engine.forward([Example.from_labels(ids, ids)])

    def write_and_reload() -> None:
        with write_errors(folder), atomic_write(draft_of(folder), folder) as draft:
            policy.export(draft, snapshot, tokenizer)
            (draft / VALUE_HEAD_FILE).unlink(missing_ok=True)  # vLLM reads every safetensors file as the model's
        for server in servers:
            server.reload(folder, lora=policy.is_adapter)
            server.verify(probe, expected["logprobs"].numpy())

    on_first_rank(policy.model.ranks, write_and_reload)
