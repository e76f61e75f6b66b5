"""Provide the reference model, against which DPO, KTO and the KL terms measure the policy."""

from collections.abc import Iterator
from contextlib import contextmanager

from isograd.config.options.offline import DPOConfig, KTOConfig
from isograd.config.options.online import SamplingConfig
from isograd.core.errors import require
from isograd.engine.engine import Engine
from isograd.engine.policy import Policy, Weights
from isograd.engine.weights import copied_in, copy_weights
from isograd.loading.pretrained import Pretrained
from isograd.train.inputs import Inputs


class Reference:
    """Runs the model that --reference names, or else the policy as it was at step 0.

    needed: whether anything reads its outputs.
    is_in_policy: whether only an adapter trains. The policy's own base then serves, and no second model is loaded.
    """

    def __init__(self, config: DPOConfig | KTOConfig | SamplingConfig, inputs: Inputs, needed: bool) -> None:
        require(needed or not config.reference, "reference applies only with a loss or a KL term that measures from it")
        self.needed = needed
        self.is_starting_model = needed and not config.reference
        self.is_in_policy = self.is_starting_model and bool(config.lora_rank or inputs.model.has_adapter)
        self._loader, self._models = inputs.loader, inputs.models  # the models may yet get new embedding rows
        self._role = "reference" if config.reference else "model"
        if config.reference:
            inputs.add_model(config.reference, "reference")
        self._frozen: Engine | None = None
        self._first_adapter: Weights | None = None

    @property
    def frozen_models(self) -> list[Pretrained]:
        """Return the model that `keep_loaded` loads, if it loads one."""
        return [self._models[self._role]] if self.needed and not self.is_in_policy else []

    def load(self) -> Engine:
        """Load the reference as a separate, frozen model."""
        return self._loader.frozen_engine(self._models[self._role])

    def keep_loaded(self, policy: Policy) -> None:
        """Keep the reference available for the whole run. The policy must still have its weights of step 0."""
        if self.frozen_models:
            self._frozen = self.load()
        elif self.needed and self._models["model"].has_adapter:
            self._first_adapter = copy_weights(policy)

    @contextmanager
    def running(self, policy: Policy) -> Iterator[Engine]:
        """Yield an engine that computes the reference's outputs within this block. Call `keep_loaded` first."""
        if self._frozen:
            yield self._frozen
            return
        # A new adapter changes nothing at first, so with it switched off the policy is as it was.
        with copied_in(policy, self._first_adapter) if self._first_adapter else policy.model.without_adapter():
            yield policy.engine
