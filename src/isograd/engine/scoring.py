"""Turn examples into the `Tokens` that a loss sees: find which model outputs it needs, and compute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from isograd.core.errors import require
from isograd.core.tokens import Tokens, require_no_grad
from isograd.head.fused import token_outputs
from isograd.head.options import OUTPUTS, SOFTMAX_OUTPUTS, HeadOptions
from isograd.head.projection import Projection
from isograd.models.language_model import LanguageModel, ModelOutput
from isograd.models.moe.routing import router_shape
from isograd.sequences.branches import tree_tokens
from isograd.sequences.example import Example, Unit, examples_of, supports_of, tokens_of, without_routes
from isograd.sequences.keys import sequence_key

# One example's per-token model outputs, by name.
Outputs = dict[str, Tensor]
# (tokens, the head's outputs that those tokens hold) -> the loss's gradient for those outputs
TokensGradFn = Callable[[Tokens, Tensor], Tensor]


@dataclass(frozen=True)
class Scorer:
    """Runs the model and its head on one micro-batch.

    routing: also give the router logits.
    replays_routes: the batch has routes, so also give `route_flips`, the share of layers in which a token's were not
        those that the router would have chosen.
    """

    model: LanguageModel
    options: HeadOptions
    share_prefixes: bool = True
    teacher: LanguageModel | None = None
    routing: bool = False
    replays_routes: bool = False

    def __post_init__(self) -> None:
        require_no_grad("temperature", self.options.temperature, "Pass a number, or use from_logits")
        require(self.options.temperature > 0, "the temperature of a training pass must be positive")
        if self.teacher is not None:
            ours, theirs = self.model.vocabulary, self.teacher.vocabulary
            require(ours == theirs, f"the teacher's vocabulary has {theirs} tokens and the student's {ours}")

    @property
    def models(self) -> list[LanguageModel]:
        """Return the model, followed by its teacher if it has one."""
        return [self.model] if self.teacher is None else [self.model, self.teacher]

    @property
    def packs(self) -> bool:
        """Return whether a micro-batch may hold several examples or pairs.

        A sharded teacher that runs them one by one would gather its weights more often on some ranks than on others.
        """
        teacher_allows = self.teacher is None or self.teacher.abilities.packing or not self.teacher.sharded
        return self.model.abilities.packing and teacher_allows

    def with_all_outputs(self) -> "Scorer":
        """Return a scorer for every output that this model and teacher can give."""
        names = SOFTMAX_OUTPUTS if self.teacher is None else OUTPUTS
        has_router = router_shape(self.model.config) is not None
        return replace(self, options=replace(self.options, names=names), routing=has_router)

    def with_used_outputs(self, tokens: Tokens) -> "Scorer":
        """Return a scorer for `logprobs`, and for only those other outputs that a loss has read from `tokens`."""
        names = tuple(name for name in OUTPUTS if name in tokens.reads or name == "logprobs")
        require(self.teacher is None or "divergences" in names, "a teacher was given, but the loss does not use it")
        routing = self.routing and "router_logits" in tokens.routing.reads
        return replace(self, options=replace(self.options, names=names), routing=routing)

    def ids_to_run(self, unit: Unit) -> list[np.ndarray]:
        """Return the tokens that go through the model, for each sequence of a unit. Router statistics need all."""
        branches = [branch for example in unit for branch in self.model.branches(example)]
        sequences = [branch.input_ids if self.routing else branch.context for branch in branches]
        # Among many, sorting makes neighbours of those with a common prefix.
        return sorted(sequences, key=sequence_key) if len(sequences) > 2 else sequences

    def placeholders(self, units: Sequence[Unit]) -> Tokens:
        """Return what the loss sees, with zeros in place of the model's outputs. The model does not run."""
        examples = examples_of(units)
        zero = torch.zeros((), dtype=self.model.master_dtype, device=self.model.device)
        router_logits = None
        shape = router_shape(self.model.config)
        if self.routing and shape is not None:
            experts, _ = shape
            router_logits = zero.expand(sum(map(self._routed_tokens, examples)), 1, experts)
        zeros = zero.expand(sum(len(example.targets) for example in examples))
        return self.tokens(units, router_logits).with_inputs(**dict.fromkeys(self.output_names, zeros))

    def run(self, units: Sequence[Unit], output_grad_fn: TokensGradFn | None = None) -> tuple[Tokens, list[Outputs]]:
        """Run the model, and return what the loss sees and, for each example, the same outputs without gradient."""
        examples = examples_of(units)
        options = replace(self.options, supports=supports_of(examples))
        targets = self.model.tensor(np.concatenate([example.targets for example in examples]))
        scored = slice(len(targets))  # in the model's output, the watched tokens follow these
        if self.teacher is not None:
            with torch.no_grad():
                teacher_output = self.teacher(without_routes(examples), self.share_prefixes, whole=self.routing)
            options = replace(options, teacher=teacher_output.head.take(scored))
        output = self.model(examples, self.share_prefixes, whole=self.routing, routing=self.routing)

        tokens = self.tokens(units, output.router_logits)
        if output.values is not None:
            tokens = tokens.with_inputs(values=output.values[scored])
        if self.replays_routes:
            tokens = tokens.with_inputs(route_flips=self._route_flips(output, len(targets)))
        if output.held is None:
            tokens = with_head_outputs(tokens, output.head.take(scored), targets, options, output_grad_fn)
        else:
            # Context parallelism: each rank takes the loss of whole examples, and backpropagates through its own slice.
            if options.supports is not None:
                options = replace(options, supports=options.supports[output.held.cpu().numpy()])
            own = token_outputs(output.head, targets[output.held], options)
            assembled = self.model.ranks.assemble(own.T, output.held, len(targets)).T
            tokens = _with_outputs(tokens, options.names, assembled)
        return tokens, self._by_sequence(tokens, output, examples)

    @property
    def output_names(self) -> tuple[str, ...]:
        """Return the names of the outputs that have one value for each scored token."""
        names = self.options.names
        if self.model.value_head is not None:
            names += ("values",)
        return (*names, "route_flips") if self.replays_routes else names

    def _route_flips(self, output: ModelOutput, scored_count: int) -> Tensor:
        if output.route_flips is None:  # none of this micro-batch's examples has routes
            return output.hidden.new_zeros(scored_count, dtype=self.model.master_dtype)
        if output.held is None:
            return output.route_flips[:scored_count]
        return self.model.ranks.assemble(output.route_flips, output.held, scored_count)

    def tokens(self, units: Sequence[Unit], router_logits: Tensor | None) -> Tokens:
        """Return what the loss sees, still without the outputs in `output_names`."""
        routing = None
        if router_logits is not None:
            examples = examples_of(units)
            routing = Tokens(
                [self._routed_tokens(example) for example in examples],
                seq_weights=[example.weight for example in examples],
                router_logits=router_logits,
            )
        return tokens_of(units, self.model.device, self.model.master_dtype, routing)

    def _routed_tokens(self, example: Example) -> int:
        """Count the tokens that reach the router. One that several branches of an episode share counts once."""
        return tree_tokens(self.model.branches(example))

    def _by_sequence(self, tokens: Tokens, output: ModelOutput, examples: list[Example]) -> list[Outputs]:
        results: list[Outputs] = [{} for _ in examples]
        for name in self.output_names:
            for result, values in zip(results, _split(tokens[name].detach(), examples), strict=True):
                result[name] = values
        watched = {index: example.watched for index, example in enumerate(examples) if example.watched}
        if watched:
            logprobs = self._watched_logprobs(output, len(tokens.seq_index), list(watched.values()))
            for index, values in zip(watched, logprobs, strict=True):
                results[index]["watched"] = values
        return results

    @torch.no_grad()
    def _watched_logprobs(self, output: ModelOutput, scored_count: int, watched: list[Example]) -> Sequence[Tensor]:
        """Score the watched tokens. A group watches one prompt, so each (hidden state, target) is computed once."""
        targets = np.concatenate([example.targets for example in watched])
        keys = output.rows[scored_count:] * self.model.vocabulary + targets
        _, distinct, inverse = np.unique(keys, return_index=True, return_inverse=True)
        head = output.head.take(self.model.tensor(scored_count + distinct))
        options = replace(self.options, names=("logprobs",), divergence=None)
        (logprobs,) = token_outputs(head, self.model.tensor(targets[distinct]), options)
        return _split(logprobs[self.model.tensor(inverse)], watched)


def with_head_outputs(
    tokens: Tokens, head: Projection, targets: Tensor, options: HeadOptions, output_grad_fn: TokensGradFn | None
) -> Tokens:
    """Add the head's outputs to `tokens`. With `output_grad_fn`, the head takes its gradient in the forward pass."""
    if output_grad_fn is None:
        return _with_outputs(tokens, options.names, token_outputs(head, targets, options))

    @torch.enable_grad()
    def grad_of(outputs: Tensor) -> Tensor:
        outputs = outputs.detach().requires_grad_()
        return output_grad_fn(_with_outputs(tokens, options.names, outputs), outputs)

    return _with_outputs(tokens, options.names, token_outputs(head, targets, options, grad_of))


def _with_outputs(tokens: Tokens, names: Sequence[str], outputs: Tensor) -> Tokens:
    return tokens.with_inputs(**dict(zip(names, outputs, strict=True)))


def _split(values: Tensor, examples: Sequence[Example]) -> Sequence[Tensor]:
    return values.split([len(example.targets) for example in examples])
