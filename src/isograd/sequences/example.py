"""Define `Example`: one sequence, or an episode of several, to train on. Labels shift here, once, before packing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from isograd.core.errors import InputError, located, require
from isograd.core.tokens import CONSTANT_INPUTS, Tokens, check_shape, require_no_grad
from isograd.images.image import Image
from isograd.sequences.keys import sequence_key
from isograd.sequences.replay import Supports, routes_of_rows

UNSCORED = -100


@dataclass(frozen=True, eq=False)
class Example:
    """Holds one sequence, or one episode of several, to train on. Build it with `from_completion`, `from_labels` or
    `from_calls`. The model's output at `positions[t]` of `input_ids` is scored against the token `targets[t]`.

    weight: how many times the example counts, in both the numerator and the denominator of a mean.
    group, group_weight: its group, and how many groups that counts as. Only `group_mean_token_mean` reads them.
    inputs: the values that the loss reads beside the model's outputs, one for each scored token. See `with_inputs`.
    watched: more positions of the same tokens, whose log-probabilities are reported but never trained on.
    spans: an episode's model calls, as `from_calls` and `join` set them. `input_ids` then holds the sequences end to
        end. A call (start, stop, count) ran on `input_ids[start:stop]`, and wrote the next `count` targets.
    supports, routes: what a sampler chose, as `Sample.as_example` sets them: the tokens that each target was drawn
        from, over which its `logprobs` are then normalised, and the experts of each token of `input_ids`.
    tags: names under which the loss of the examples that have them is also reported, as the metric `TAG/loss`.
    images: by their keys, which stand in `input_ids` for the ids of their placeholders.
    excluded: the ids that the sampler could not draw, and that are therefore left out of each target's softmax.
    """

    input_ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    weight: float = 1.0
    group: int | None = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    watched: "Example | None" = None
    group_weight: float = 1.0
    spans: Sequence[tuple[int, int, int]] = ()
    supports: Supports | None = None
    routes: np.ndarray | None = None
    tags: tuple[str, ...] = ()
    images: Mapping[int, Image] = field(default_factory=dict)
    excluded: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("input_ids", "positions", "targets"):
            object.__setattr__(self, name, integers(name, getattr(self, name)))
        require(len(self.positions) == len(self.targets), "positions and targets differ in length")
        inside = (self.positions >= 0) & (self.positions < len(self.input_ids))
        require(inside.all(), "a scored position lies outside input_ids")
        require_no_grad("weight", self.weight)
        for name, values in self.inputs.items():
            check_shape(name, values, len(self.targets))
        if self.spans:
            self._check_spans()
        require(self.supports is None or len(self.supports.sizes) == len(self.targets), "each target needs a support")
        require(self.routes is None or len(self.routes) == len(self.input_ids), "each token of input_ids needs routes")

    def _check_spans(self) -> None:
        require(self.watched is None, "an example with spans cannot have watched positions")
        starts, stops, counts = np.array(self.spans).T
        is_inside = (starts >= 0) & (starts <= stops) & (stops <= len(self.input_ids))
        require(is_inside.all(), "a span lies outside input_ids")
        require(counts.min() >= 0 and counts.sum() == len(self.targets), "the spans' counts must add up to the targets")
        is_inside = (self.positions >= starts.repeat(counts)) & (self.positions < stops.repeat(counts))
        require(is_inside.all(), "a scored position lies outside its span")

    @classmethod
    def from_labels(
        cls, input_ids: ArrayLike, labels: ArrayLike, weight: float = 1.0, group: int | None = None
    ) -> Self:
        """Build an example from transformers-style `labels`: unshifted, with -100 where a token is not scored."""
        input_ids, labels = integers("input_ids", input_ids), integers("labels", labels)
        require(len(input_ids) == len(labels), f"{len(input_ids)} input_ids but {len(labels)} labels")
        (positions,) = np.nonzero(labels[1:] != UNSCORED)
        return cls(input_ids, positions, labels[1:][positions], weight, group)

    @classmethod
    def from_completion(
        cls, prompt: ArrayLike, completion: ArrayLike, weight: float = 1.0, group: int | None = None
    ) -> Self:
        """Build an example from the token ids of a prompt and its completion. Only the completion is scored."""
        prompt, completion = integers("prompt", prompt), integers("completion", completion)
        labels = np.concatenate([np.full_like(prompt, UNSCORED), completion])
        return cls.from_labels(np.concatenate([prompt, completion]), labels, weight, group)

    @classmethod
    def from_calls(
        cls, calls: Sequence[tuple[ArrayLike, ArrayLike]], weight: float = 1.0, group: int | None = None
    ) -> Self:
        """Build an episode from the (prompt, completion) token ids of each model call. It counts as one example.

        The completions are scored in order, each after its own prompt. Where a later prompt repeats a completion, it is
        only context, and is not scored again.
        """
        parts = []
        for index, (prompt, completion) in enumerate(calls):
            with located(f"call {index}"):
                require(len(integers("prompt", prompt)), "the prompt is empty, so nothing predicts the first token")
                parts.append(cls.from_completion(prompt, completion))
        return cls.join(parts, weight, group)

    @classmethod
    def join(cls, parts: Sequence["Example"], weight: float = 1.0, group: int | None = None) -> Self:
        """Join several examples into one that scores the same tokens, in order, and keeps their inputs.

        The parts' own weights and groups are dropped. A part whose tokens are a prefix of another's is merged into that
        one, and costs nothing more.
        """
        require(not any(part.watched for part in parts), "examples with watched positions cannot be joined")
        _require_same_inputs(parts)
        calls = [call for part in parts for call in part.split()]
        require(len({call.excluded for call in calls}) < 2, "examples that exclude different ids cannot be joined")
        if not calls:
            return cls.from_labels([], [], weight, group)
        input_ids, starts = _merge([call.input_ids for call in calls])
        placed = list(zip(calls, starts, strict=True))
        spans = tuple((start, start + len(call.input_ids), len(call.targets)) for call, start in placed)
        places = [np.arange(start, stop) for start, stop, _ in spans]
        return cls(
            input_ids,
            np.concatenate([call.positions + start for call, start in placed]),
            np.concatenate([call.targets for call in calls]),
            weight,
            group,
            inputs={name: torch.cat([call.inputs[name] for call in calls]) for name in calls[0].inputs},
            spans=spans if len(spans) > 1 else (),
            supports=supports_of(calls),
            routes=routes_of_rows(places, [call.routes for call in calls], len(input_ids)),
            images=images_of(calls),
            excluded=calls[0].excluded,
        )

    def split(self) -> list[Self]:
        """Return one example for each call or part. If you train on them, each counts as an example of its own."""
        if not self.spans:
            return [self]
        return [
            replace(
                self,
                input_ids=self.input_ids[start:stop],
                positions=self.positions[scored] - start,
                targets=self.targets[scored],
                inputs={name: values[scored] for name, values in self.inputs.items()},
                spans=(),
                supports=self.supports and self.supports[scored],
                routes=None if self.routes is None else self.routes[start:stop],
            )
            for start, stop, scored in call_ranges(self)
        ]

    def with_inputs(self, **inputs: Tensor | Sequence[float] | float) -> Self:
        """Return a copy with more inputs for the loss, such as `advantages`. Each has one value per scored token, or is
        a single number for all of them.

        Inputs are stored without gradient. One that requires grad is rejected, unless `Tokens` would detach it too.
        """
        for name in inputs.keys() - CONSTANT_INPUTS:
            require_no_grad(name, inputs[name], "Detach it or, to train it, use it in the loss function itself")
        tensors = {name: torch.as_tensor(x, dtype=torch.float64).detach().cpu() for name, x in inputs.items()}
        per_token = {name: x.expand(len(self.targets)) if x.ndim == 0 else x for name, x in tensors.items()}
        return replace(self, inputs={**self.inputs, **per_token})

    def truncate(self, length: int) -> Self:
        """Return a copy with only the first `length` tokens of each sequence. Tokens that are cut are not scored.

        A sequence with images then ends at its last scored token, so that the cut never falls inside an image.
        """
        if len(self.input_ids) <= length:
            return self
        if self.spans:
            joined = self.join([call.truncate(length) for call in self.split()], self.weight, self.group)
            return replace(joined, group_weight=self.group_weight, tags=self.tags)
        kept = self.positions < length - 1
        if self.images:
            length = self.positions[kept].max() + 2 if kept.any() else min(length, int(np.argmax(self.input_ids < 0)))
        inputs = {name: values[torch.from_numpy(kept)] for name, values in self.inputs.items()}
        return replace(
            self,
            input_ids=self.input_ids[:length],
            positions=self.positions[kept],
            targets=self.targets[kept],
            inputs=inputs,
            supports=self.supports and self.supports[kept],
            routes=None if self.routes is None else self.routes[:length],
            images={key: image for key, image in self.images.items() if key in self.input_ids[:length]},
        )

    def as_dummy(self) -> Self:
        """Return a one-token example of weight 0 with the same inputs, so that an idle rank can run a pass too."""
        inputs = {name: values.new_zeros(1) for name, values in self.inputs.items()}
        zero = np.zeros(1, np.int64)
        return type(self)(zero, zero, zero, weight=0.0, group=self.group, inputs=inputs, group_weight=self.group_weight)

    @property
    def context(self) -> np.ndarray:
        """Return the prefix of a single sequence on which its scored and watched positions depend."""
        length = self.positions.max(initial=-1) + 1
        if self.watched:
            length = max(length, len(self.watched.context))
        return self.input_ids[:length]


# A unit is the examples that always share a micro-batch: a single example, or a (chosen, rejected) pair.
Unit = tuple[Example, ...]
ExampleBatch = Sequence[Example | tuple[Example, Example]]


def call_ranges(example: Example) -> Iterator[tuple[int, int, slice]]:
    """Yield, for each model call, where its tokens start and stop in `input_ids`, and the slice of targets it wrote."""
    first = 0
    for start, stop, count in example.spans or [(0, len(example.input_ids), len(example.targets))]:
        yield start, stop, slice(first, first + count)
        first += count


def integers(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as a flat int64 array, or raise an `InputError` about `name` if they are not that."""
    problem = f"{name} must be a flat list of integers"
    try:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except ValueError:
        raise InputError(problem) from None
    holds_integers = array.dtype.kind in "iu" or array.size == 0  # numpy makes an empty list float64
    require(array.ndim == 1 and holds_integers, problem)
    return array.astype(np.int64, copy=False)


def units_of(batch: ExampleBatch) -> list[Unit]:
    """Return the batch as units. Check that all are single examples or all are pairs, and all have the same inputs."""
    units: list[Unit] = [(item,) if isinstance(item, Example) else tuple(item) for item in batch]
    sizes = {len(unit) for unit in units}
    require(sizes <= {1} or sizes == {2}, "a batch holds either Examples or (chosen, rejected) pairs of them")
    _require_same_inputs(examples_of(units))
    return units


def _require_same_inputs(examples: Sequence[Example]) -> None:
    for example in examples:
        unshared = example.inputs.keys() ^ examples[0].inputs.keys()
        if unshared:
            raise InputError(f"only some examples of the batch have the input {', '.join(sorted(unshared))}")


def _merge(sequences: Sequence[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Join the sequences end to end, leaving out any that is a prefix of another. Also return where each starts."""
    keys = [sequence_key(sequence) for sequence in sequences]
    # In sorted order, a sequence that is a prefix of any other is a prefix of the next.
    order = sorted(range(len(sequences)), key=keys.__getitem__)
    holders = list(range(len(sequences)))  # for each sequence, the index of the kept sequence that contains it
    for longer, shorter in pairwise(reversed(order)):
        if keys[longer].startswith(keys[shorter]):
            holders[shorter] = holders[longer]

    kept = list(dict.fromkeys(holders))
    offsets = accumulate((len(sequences[index]) for index in kept), initial=0)
    starts = dict(zip(kept, offsets, strict=False))
    return np.concatenate([sequences[index] for index in kept]), [starts[holder] for holder in holders]


def examples_of(units: Sequence[Unit]) -> list[Example]:
    """Return the units' examples in one flat list."""
    return [example for unit in units for example in unit]


def images_of(examples: Sequence[Example]) -> dict[int, Image]:
    """Return the images of all these examples, by their keys."""
    return {key: image for example in examples for key, image in example.images.items()}


def supports_of(examples: Sequence[Example]) -> Supports | None:
    """Return the supports of all these examples' targets, in order, or None if no example has any."""
    if not any(example.supports for example in examples):
        return None
    return Supports.join([example.supports or Supports.whole(len(example.targets)) for example in examples])


def without_routes(examples: Sequence[Example]) -> list[Example]:
    """Return the examples for a reference or a teacher, which chooses its own experts."""
    return [example if example.routes is None else replace(example, routes=None) for example in examples]


def tokens_of(units: Sequence[Unit], device: torch.device, dtype: torch.dtype, routing: Tokens | None = None) -> Tokens:
    """Return the `Tokens` that a loss sees of these examples, before the model's outputs are added."""
    examples = examples_of(units)
    inputs = {
        name: torch.cat([example.inputs[name] for example in examples]).to(device, dtype) for name in examples[0].inputs
    }
    groups = [example.group for example in examples if example.group is not None]
    return Tokens(
        torch.tensor([len(example.targets) for example in examples], device=device),
        seq_weights=[example.weight for example in examples],
        group_ids=groups if len(groups) == len(examples) else None,
        group_weights=[example.group_weight for example in examples],
        paired=len(units[0]) == 2,
        routing=routing,
        tags=[example.tags for example in examples],
        **inputs,
    )
