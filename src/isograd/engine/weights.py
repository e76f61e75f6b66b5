"""Run a policy on other values of its weights for the length of a block.

The parameters themselves stay, which is what FSDP and the optimiser need. In this way a run samples from earlier
weights, or measures from its first adapter.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from isograd.engine.policy import Policy, Weights


def trained_weights(policy: Policy) -> Weights:
    """Return the live tensors of the weights that train, sharded or not, by the model's names for them."""
    return {key.removeprefix("weights/"): weight for key, weight in policy.state_dict(with_optimizer=False).items()}


def copy_weights(policy: Policy) -> Weights:
    """Copy the weights that train, which under LoRA are the adapter's. Each is sharded like its original."""
    return {name: weight.clone() for name, weight in trained_weights(policy).items()}


def swapped_in(policy: Policy, weights: Weights) -> AbstractContextManager[None]:
    """In this block the model runs on these whole tensors themselves. A sharded model must be gathered."""
    parameters = dict(policy.model.named_parameters())

    def point_at(tensors: Weights) -> None:
        for name, tensor in tensors.items():
            parameters[name].data = tensor.to(parameters[name].dtype)  # FSDP may gather in a narrower type

    return _replaced(policy, point_at, weights, own={name: parameters[name].data for name in weights})


def copied_in(policy: Policy, weights: Weights) -> AbstractContextManager[None]:
    """In this block the policy's own tensors, sharded or not, hold these values."""

    def overwrite(tensors: Weights) -> None:
        for name, weight in trained_weights(policy).items():
            weight.copy_(tensors[name])

    return _replaced(policy, overwrite, weights, own=copy_weights(policy))


@contextmanager
def _replaced(policy: Policy, put: Callable[[Weights], None], weights: Weights, own: Weights) -> Iterator[None]:
    """Put other weights in for the block. If an interruption keeps the policy's own out, it must not be saved."""
    was_intact, policy.is_intact = policy.is_intact, False
    try:
        put(weights)
        yield
    finally:
        put(own)
        policy.is_intact = was_intact
