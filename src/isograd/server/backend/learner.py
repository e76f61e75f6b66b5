"""Train one client's model, and track the step that it is accumulating."""

import math
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isograd.core.errors import InputError, located, require
from isograd.core.ledger import Ledger
from isograd.core.ranks import Ranks
from isograd.engine.policy import Policy
from isograd.engine.scoring import Outputs
from isograd.models.language_model import LanguageModel
from isograd.parallel.together import failing_together
from isograd.sequences.example import tokens_of
from isograd.server.backend.adapters import AdapterSpec
from isograd.server.backend.datums import PreparedDatum, prepare_datum
from isograd.server.backend.objectives import ServedLoss, served_loss
from isograd.server.backend.shared_model import Parameters, SharedModel
from isograd.server.requests import AdamParams
from isograd.server.wire import ForwardRequest


class Learner:
    """Runs one client's calls, with its weights swapped into the shared model.

    instance: identifies this model uniquely, unlike the model's id, which xorl-client reuses.
    """

    def __init__(self, shared: SharedModel, spec: AdapterSpec, weights: Parameters, normalization: str) -> None:
        self._shared, self.spec, self.normalization = shared, spec, normalization
        optimizer = torch.optim.AdamW(weights.values(), fused=True)
        engine = shared.loader.engine(shared.model, optimizer)
        self.policy = Policy(engine, weights, is_adapter=spec.rank > 0, source=shared.source, record=shared.record)
        self.instance = uuid.uuid4().hex
        self._saved_version = self.policy.version
        self._step_normalization: str | None = None
        self._step_tokens = 0

    @property
    def has_unsaved_steps(self) -> bool:
        """Return whether the weights have changed since they were created, loaded or saved with their optimiser."""
        return self.policy.version != self._saved_version

    def mark_saved(self) -> None:
        """Note that a checkpoint holds the current weights and optimiser state."""
        self._saved_version = self.policy.version

    def header(self) -> dict[str, Any]:
        """Return what a checkpoint's header records about this model."""
        header = {"shape": asdict(self.spec), "normalization": self.normalization, "steps": self.policy.version}
        return header | {"base_fingerprint": self._shared.fingerprint if self.policy.is_adapter else None}

    def resume(self, state: Mapping[str, Tensor], version: int) -> None:
        """Continue from a checkpoint's optimiser state and step count."""
        # Clone the tensors, which are memory-mapped, or the optimiser would keep using the file.
        self.policy.load_state_dict({key: x.clone() for key, x in state.items() if not key.startswith("weights/")})
        self.policy.version = version
        self.mark_saved()

    def export(self, folder: Path) -> None:
        """Export a PEFT adapter or, at LoRA rank 0, a full model. Add the tokenizer unless the base model's will do."""
        uses_tokenizer_of_base = self.policy.is_adapter and not self._shared.has_own_template
        tokenizer = None if uses_tokenizer_of_base else self._shared.tokenizer
        with self._shared.use_weights(self.spec, self.policy.weights):
            self.policy.export(folder, self.policy.snapshot(), tokenizer)

    def run(
        self, call: ForwardRequest, backward: bool, teacher: LanguageModel | None
    ) -> tuple[list[np.ndarray], dict[str, float]]:
        """Run a `forward` or `forward_backward`. Return each datum's log-probabilities, and the call's sums."""
        loss = served_loss(call, self.normalization)
        require(
            teacher or not loss.divergence,
            "opd_loss needs teacher_logprobs in each datum, or a server started with --teacher",
        )
        if backward:
            self._check_normalization(call, loss.normalization)
        data = []
        for index, datum in enumerate(call.data):
            with located(f"datum {index}"):
                prepared = prepare_datum(datum, loss, backward)
                self.policy.model.check(prepared.example)
            data.append(prepared)

        outputs = self._outputs(data, loss, backward, teacher if loss.divergence else None)
        sums = self._sums(data, outputs, loss)
        if backward:
            self._step_normalization = loss.normalization
            self._step_tokens += int(sums["tokens:sum"])
        return [datum.logprobs(output) for datum, output in zip(data, outputs, strict=True)], sums

    def optim_step(self, adam: AdamParams) -> dict[str, float]:
        """Normalise and clip the gradient, and update the weights. Return the metrics of the whole step."""
        tokens = self._step_tokens
        divisor = tokens if self._step_normalization == "token_mean" else 1
        self._step_normalization, self._step_tokens = None, 0
        self.policy.optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        metrics = self.policy.step(adam.grad_clip_norm)
        metrics |= {"tokens": tokens, "divisor": divisor, "step": self.policy.version}
        # JSON has no NaN, and the SDK takes no null here.
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def drop_step(self) -> None:
        """Forget the open step and its gradient."""
        self.policy.engine.fail_step("it was dropped")
        with suppress(InputError):
            self.optim_step(AdamParams())

    def _check_normalization(self, call: ForwardRequest, normalization: str) -> None:
        require(
            not (call.custom and normalization == "token_mean"),
            "forward_backward_custom sends the gradient of your own loss, which is scaled already, and token_mean "
            "would normalise it a second time. Use a client with the normalization 'sum'",
        )
        earlier = self._step_normalization or normalization
        require(
            earlier == normalization,
            f"this step began with the normalization {earlier!r}, and a step can be divided in one way only",
        )

    def _outputs(
        self, data: list[PreparedDatum], loss: ServedLoss, backward: bool, teacher: LanguageModel | None
    ) -> list[Outputs]:
        """Run the engine, and gather each datum's per-token outputs on the CPU, from whichever rank computed them."""
        engine = self.policy.engine
        run_engine = engine.forward_backward if backward else engine.outputs
        with failing_together(engine.ranks):
            with self._shared.use_weights(self.spec, self.policy.weights):
                outputs = run_engine([datum.example for datum in data], loss, teacher=teacher)
            own_share = [{name: values.cpu().clone() for name, values in output.items()} for output in outputs]

        shares = engine.ranks.gather(own_share)
        # A rank has no outputs for the datums of the others.
        return [max(from_each_rank, key=len) for from_each_rank in zip(*shares, strict=True)]

    def _sums(self, data: list[PreparedDatum], outputs: list[Outputs], loss: ServedLoss) -> dict[str, float]:
        """Return the call's metrics as sums. Clients would merge means by datums, which is wrong for token means."""
        count = int(sum(datum.example.inputs["counted"].sum() for datum in data))
        if not count:
            return {"loss:sum": 0.0, "tokens:sum": 0}
        computed = [output for output in outputs if output]
        joined = {name: torch.cat([output[name] for output in computed]) for name in computed[0] if name != "watched"}
        tokens = tokens_of([(datum.example,) for datum in data], torch.device("cpu"), self.policy.model.master_dtype)
        ledger = Ledger(ranks=Ranks())
        ledger.record(loss(tokens.with_inputs(**joined)))
        total = ledger.settle()["loss"]
        if loss.normalization == "token_mean":
            total *= count
        return {"loss:sum": total, "tokens:sum": count}
