"""Create, train, save and free the models of the training clients."""

import logging
import secrets
from typing import Any, NoReturn

import numpy as np

from isograd.config.options.serve import ServeConfig
from isograd.core.errors import InputError, require, require_known
from isograd.loading.open_model import open_model
from isograd.loading.teacher_vocabulary import with_vocabulary_of
from isograd.parallel.together import failing_together
from isograd.server.backend.adapters import AdapterSpec, adapter_spec
from isograd.server.backend.checkpoints import Snapshot, check_model_name, read_checkpoint
from isograd.server.backend.followers import repeated_by_followers
from isograd.server.backend.learner import Learner
from isograd.server.backend.objectives import NORMALIZATIONS
from isograd.server.backend.shared_model import SharedModel
from isograd.server.requests import AdamParams, CreateModel, Creation, LoadWeights, Save
from isograd.server.store import CheckpointKey, MissingError, Store
from isograd.server.wire import ForwardRequest


class TrainingBackend:
    """Holds a `Learner` for each model. Every rank has the same learners, but only rank 0 saves them."""

    def __init__(self, config: ServeConfig, store: Store, shared: SharedModel) -> None:
        self._config, self._store, self._shared = config, store, shared
        self.ranks = shared.loader.ranks
        self.learners: dict[str, Learner] = {}
        self._teacher = None
        if config.teacher:
            teacher = with_vocabulary_of(shared.source, open_model(config.teacher, config.trust_remote_code))
            self._teacher = shared.loader.frozen_engine(teacher).model

    def learner(self, model_id: str) -> Learner:
        """Return the learner with this id, or raise `MissingError` if it is not in memory."""
        learner = self.learners.get(model_id)
        if learner is None:
            self.raise_missing(model_id)
        return learner

    def raise_missing(self, model_id: str) -> NoReturn:
        """Tell a client that its model is gone, and where to resume."""
        saved = [key for key, _ in self._store.listing(model_id) if key.kind == "weights"]
        fix = f"Resume from {saved[0].path()}" if saved else "It has no checkpoint: create a new one"
        raise MissingError(
            f"the server does not hold the model {model_id}. If it did, it has restarted or freed it since, and its "
            f"unsaved state is gone. {fix}"
        )

    @repeated_by_followers
    def create(self, request: CreateModel, seed: int) -> None:
        """Create a model from the base model, replacing any with the same id. A seed in the request beats `seed`."""
        spec = adapter_spec(self._shared.targets, request.lora_config, request.tinker)
        self._check_limits(request, spec)
        normalization = _normalization(request, default="sum" if request.tinker else "token_mean")
        if request.lora_config and request.lora_config.seed is not None:
            seed = request.lora_config.seed
        self.learners.pop(request.id, None)  # first, so that the two never take memory together
        self._shared.make_room()
        with failing_together(self.ranks):
            learner = Learner(self._shared, spec, self._shared.new_weights(spec, seed), normalization)
        self.learners[request.id] = learner

    @repeated_by_followers
    def load(self, request: LoadWeights) -> None:
        """Load a checkpoint: as a new model for Tinker, in place of an existing one for xorl-client."""
        if not request.tinker:
            self.learner(request.id)
        self._shared.make_room()
        # The client may delete the file once this returns, so all ranks must have read it.
        with failing_together(self.ranks):
            learner = self._read_learner(request)
        self.learners[request.id] = learner

    @repeated_by_followers
    def run(self, model_id: str, call: ForwardRequest, backward: bool) -> tuple[list[np.ndarray], dict[str, float]]:
        """Run a call with `Learner.run`. If a backward call fails, the caller must call `fail_step`."""
        return self.learner(model_id).run(call, backward, self._teacher)

    @repeated_by_followers
    def fail_step(self, model_id: str, reason: str) -> None:
        """Make the model's next `optim_step` drop the gradient, and raise with this reason."""
        self.learner(model_id).policy.engine.fail_step(reason)

    def optim_step(self, model_id: str, adam: AdamParams) -> dict[str, float]:
        """Take an optimiser step. If it breaks off on any rank, the ranks may differ, so the model is freed."""
        try:
            return self._optim_step(model_id, adam)
        except InputError:  # the step was rejected before any weight changed
            raise
        except Exception:
            try:
                self.autosave(model_id)
            finally:
                self.free(model_id)
            raise

    @repeated_by_followers
    def _optim_step(self, model_id: str, adam: AdamParams) -> dict[str, float]:
        self._shared.make_room()
        with failing_together(self.ranks):
            return self.learner(model_id).optim_step(adam)

    @repeated_by_followers
    def drop_step(self, model_id: str) -> None:
        """Discard the model's open step and its gradient."""
        self.learner(model_id).drop_step()

    @repeated_by_followers
    def free(self, model_id: str) -> None:
        """Drop a model, if the server holds it."""
        self.learners.pop(model_id, None)

    @repeated_by_followers
    def keep_alive(self) -> None:
        """Send the other ranks an empty call, so that they do not time out while the server is idle."""

    def save(self, kind: str, request: Save) -> CheckpointKey:
        """Write a checkpoint of one of the store's `KINDS`."""
        learner = self.learner(request.model_id)
        name = request.path or f"step-{learner.policy.version}-{secrets.token_hex(3)}"
        key = CheckpointKey(request.model_id, kind, name)
        header = self._header(learner, request.user_metadata)
        if kind == "external_weights":
            self._store.save(key, {}, header, request.overwrite, export=learner.export)
        elif kind == "sampler_weights":
            self._store.save(key, learner.policy.state_dict(with_optimizer=False), header, overwrite=True)
        else:
            self._store.save(key, learner.policy.state_dict(), header, request.overwrite)
            learner.mark_saved()
        self._store.expire_in(key, request.ttl_seconds)
        return key

    def autosave(self, model_id: str) -> None:
        """Save a model's unsaved steps, if the server holds it and it has any. A half-updated one is never saved."""
        learner = self.learners.get(model_id)
        if learner is None or not learner.has_unsaved_steps or not learner.policy.is_intact:
            return
        key = self._store.autosave(model_id, learner.instance, learner.policy.state_dict(), self._header(learner))
        learner.mark_saved()
        logging.getLogger("isograd").warning("unsaved steps went to %s", key.path())

    def snapshot(self, model_id: str) -> Snapshot:
        """Write the model's weights to a scratch file, for a sampler."""
        learner = self.learner(model_id)
        weights = learner.policy.state_dict(with_optimizer=False)
        return Snapshot.of(self._store.write_snapshot(weights, self._header(learner)))

    def _header(self, learner: Learner, user_metadata: dict[str, str] | None = None) -> dict[str, Any]:
        return learner.header() | {"base_model": self._config.model, "user_metadata": user_metadata}

    def _read_learner(self, request: LoadWeights) -> Learner:
        key = CheckpointKey.parse(request.path)
        require(key.kind != "external_weights", "an export cannot be loaded: use a checkpoint from save_state")
        require(key.kind == "weights" or not request.optimizer, "a sampler checkpoint holds no optimiser state")
        header, spec, state = self._shared.upgrade_and_check(read_checkpoint(self._config, self._store.file(key)))
        self._check_limits(request, spec)
        normalization = _normalization(request, default=header["normalization"])
        learner = Learner(self._shared, spec, self._shared.stored_weights(spec, state), normalization)
        if request.optimizer:
            learner.resume(state, header["steps"])
        return learner

    def _check_limits(self, request: Creation, spec: AdapterSpec) -> None:
        config = self._config
        check_model_name(config, request.base_model)
        require(
            spec.rank <= config.max_lora_rank,
            f"rank {spec.rank} is above the server's --max-lora-rank, {config.max_lora_rank}",
        )
        require(
            request.id in self.learners or len(self.learners) < config.max_models,
            f"the server holds its --max-models, {config.max_models}: close a client, or raise the limit",
        )


def _normalization(request: Creation, default: str) -> str:
    normalization = (request.user_metadata or {}).get("normalization", default)
    require_known("normalization", normalization, NORMALIZATIONS)
    return normalization
