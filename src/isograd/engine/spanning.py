"""Train on episodes whose branches do not fit in one micro-batch.

A loss must see whole examples, but it meets the model only through per-token outputs. So:

1. The branches run without gradient, in as many micro-batches as they need, and their outputs are put together.
2. The loss is taken on the whole examples, and gives the gradient of each output.
3. The branches run again, and each backpropagates the gradient of its own outputs.

That is the chain rule, and so exact. It costs one more forward pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isograd.core.ledger import Ledger, backward_outputs
from isograd.core.ranks import Ranks
from isograd.core.tokens import Tokens
from isograd.cpu.memory import trim_heap
from isograd.engine.micro_batches import MicroBatcher
from isograd.engine.scoring import Outputs, Scorer, TokensGradFn
from isograd.sequences.branches import tree_tokens
from isograd.sequences.example import Example, Unit, examples_of
from isograd.sequences.packing import MicroBatch

_ROUTER = "router_logits"


class _Branch(NamedTuple):
    """Holds a branch as an example of its own, and where its outputs belong among those of all the units."""

    example: Example
    scored: np.ndarray  # for each of its targets
    routed: np.ndarray  # for each of its tokens; -1 if an earlier branch of the episode has that token too


class SpanningUnits:
    """Runs units branch by branch. Every rank creates one, which takes step 1 and then holds all the outputs."""

    def __init__(self, units: Sequence[Unit], batcher: MicroBatcher) -> None:
        self._units, self._batcher, self._scorer = units, batcher, batcher.scorer
        self._branches = _branches_of(units, self._scorer)
        self._branch_units = [(branch.example,) for branch in self._branches]
        self._micro_batches = batcher.cut(self._branch_units, range(len(self._branches)))
        self._outputs = self._forward(batcher.ranks)

    def tokens(self) -> Tokens:
        """Return what the loss sees. Its gradient ends at the outputs, and does not reach the model."""
        per_token = {name: self._outputs[name] for name in self._scorer.output_names}
        return self._scorer.tokens(self._units, self._outputs.get(_ROUTER)).with_inputs(**per_token)

    def by_example(self) -> list[Outputs]:
        """Return the outputs of each example, without gradient."""
        names, lengths = self._scorer.output_names, [len(example.targets) for example in examples_of(self._units)]
        columns = [self._outputs[name].detach().split(lengths) for name in names]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def backward(self, ledger: Ledger, output_grad_fn: TokensGradFn) -> None:
        """Take steps 2 and 3, which add the gradient to the ledger, but no term or metric."""
        grads = {name: output_grad_fn(self.tokens(), values) for name, values in self._outputs.items()}
        for micro_batch in self._micro_batches:
            with self._scorer.model.without_dropout():  # the loss's gradient is that of outputs that had none
                self._backward(ledger, micro_batch, grads)
            if self._scorer.model.device.type == "cpu":
                trim_heap()

    @torch.no_grad()
    def _forward(self, ranks: Ranks) -> Outputs:
        own = []
        for micro_batch in self._micro_batches:
            outputs = self._run(micro_batch)
            own.append((micro_batch, {name: values.cpu().clone() for name, values in outputs.items()}))
        micro_batches, results = zip(*chain.from_iterable(ranks.gather(own)), strict=True)

        everything = list(chain.from_iterable(micro_batches))
        assembled = {}
        for name in results[0]:
            values = torch.cat([outputs[name] for outputs in results]).to(self._scorer.model.device)
            places = self._places(name, everything)
            # The ranks of a context group give the same outputs, so a place may come several times.
            whole = values.new_empty(len(places.unique()), *values.shape[1:])
            assembled[name] = whole.index_put_((places,), values).requires_grad_()
        return assembled

    def _backward(self, ledger: Ledger, micro_batch: MicroBatch, grads: Outputs) -> None:
        own_grads = {name: grad[self._places(name, micro_batch)] for name, grad in grads.items()}
        head_grad = torch.stack([own_grads[name] for name in self._scorer.options.names])
        outputs = self._run(micro_batch, (lambda *_: head_grad) if micro_batch else None)
        with self._scorer.model.sharing_one_vote():
            backward_outputs(ledger, list(outputs.values()), [own_grads[name] for name in outputs])

    def _run(self, micro_batch: MicroBatch, output_grad_fn: TokensGradFn | None = None) -> Outputs:
        """Run the model, and return the outputs that have a place. A dummy pass has none, but stays in their graph."""
        tokens, _ = self._batcher.run(self._branch_units, micro_batch, output_grad_fn)
        scored, routed = self._indices(micro_batch)
        outputs = {name: tokens[name][: len(scored)] for name in self._scorer.output_names}
        if self._scorer.routing:
            outputs[_ROUTER] = tokens.routing[_ROUTER][self._scorer.model.tensor(np.flatnonzero(routed >= 0))]
        return outputs

    def _places(self, name: str, micro_batch: MicroBatch) -> Tensor:
        scored, routed = self._indices(micro_batch)
        return self._scorer.model.tensor(routed[routed >= 0] if name == _ROUTER else scored)

    def _indices(self, micro_batch: MicroBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the `scored` and the `routed` indices of a micro-batch's branches, each joined end to end."""
        branches, none = [self._branches[index] for index in micro_batch], np.empty(0, np.int64)
        scored = np.concatenate([none, *(branch.scored for branch in branches)])
        return scored, np.concatenate([none, *(branch.routed for branch in branches)])


def _branches_of(units: Sequence[Unit], scorer: Scorer) -> list[_Branch]:
    """Return the branches that have a token to run. A unit's form one group, which bitwise mode keeps together."""
    branches = []
    targets_so_far = routed_so_far = 0
    for group, unit in enumerate(units):
        for example in unit:
            for branch in scorer.model.branches(example):
                targets = example.targets[branch.scored]
                alone = Example(branch.input_ids, branch.positions, targets, group=group, spans=branch.spans)
                supports = example.supports and example.supports[branch.scored]
                alone = replace(alone, supports=supports, routes=branch.routes)
                alone = replace(alone, images=example.images, excluded=example.excluded)
                new_tokens = tree_tokens([branch])
                routed = np.concatenate([np.full(branch.repeated, -1), routed_so_far + np.arange(new_tokens)])
                routed_so_far += new_tokens
                if any(len(ids) for ids in scorer.ids_to_run((alone,))):
                    branches.append(_Branch(alone, targets_so_far + branch.scored, routed))
            targets_so_far += len(example.targets)
    return branches
