"""The model that DPO, KTO and the KL terms measure from."""

from collections.abc import Iterator
from contextlib import contextmanager

from isograd.config.options.methods import DPOConfig, KTOConfig, SamplingConfig
from isograd.core.errors import require
from isograd.engine.engine import Engine
from isograd.engine.policy import Policy, Weights
from isograd.engine.weights import copied_in, copy_weights
from isograd.loading.pretrained import Pretrained
from isograd.train.inputs import Inputs


class Reference:
    """--reference, or else the model as the run found it.

    needed: whether anything reads its outputs.
    is_in_policy: only an adapter trains, so the policy's own base serves, and no second model is loaded.
    """

    def __init__(self, config: DPOConfig | KTOConfig | SamplingConfig, inputs: Inputs, needed: bool) -> None:
        require(needed or not config.reference, "reference applies only with a loss or a KL term that measures from it")
        self.needed = needed
        self.is_starting_model = needed and not config.reference
        self.is_in_policy = self.is_starting_model and bool(config.lora_rank or inputs.model.has_adapter)
        self._inputs, self._role = inputs, "reference" if config.reference else "model"
        if config.reference:
            inputs.companion(config.reference, "reference")
        self._frozen: Engine | None = None
        self._first_adapter: Weights | None = None

    @property
    def frozen_models(self) -> list[Pretrained]:
        """What `hold` loads."""
        return [self._inputs.models[self._role]] if self.needed and not self.is_in_policy else []

    def load(self) -> Engine:
        """As a frozen model."""
        return self._inputs.loader.frozen_engine(self._inputs.models[self._role])

    def hold(self, policy: Policy) -> None:
        """Keep it at hand for the whole run. The policy must be as it is at step 0."""
        if self.frozen_models:
            self._frozen = self.load()
        elif self.needed and self._inputs.model.has_adapter:
            self._first_adapter = copy_weights(policy)

    @contextmanager
    def running(self, policy: Policy) -> Iterator[Engine]:
        """After `hold`: an engine that is the reference within this block."""
        if self._frozen:
            yield self._frozen
            return
        # A new adapter changes nothing at first, so with it switched off the policy is as it was.
        with copied_in(policy, self._first_adapter) if self._first_adapter else policy.model.without_adapter():
            yield policy.engine
