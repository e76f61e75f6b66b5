"""Keep a model's trained weights together with their optimiser, their stored state and their export."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from isograd.core.errors import require
from isograd.engine.engine import Engine
from isograd.exporting.model import export_weights, names_in_parts, save_beside_weights
from isograd.loading.open_model import Adapter, base_fingerprint, record_from
from isograd.loading.pretrained import Pretrained
from isograd.loading.scalar_head import SCORE, VALUE_HEAD_FILE, add_score_to_adapter
from isograd.lora.adapter import save_adapter, set_base_name
from isograd.models.towers import with_wrapper_names
from isograd.parallel.placement import reshard, whole
from isograd.runs.hub_names import split_revision
from isograd.runs.result_record import ResultRecord
from isograd.weight_formats.rounding import dtype_name

Weights = dict[str, Tensor]
_VALUE_HEAD = "value_head."


class Policy:
    """Holds the weights that a run, or one client of the server, trains, and the engine that trains them.

    weights: by the names under which they are stored. For an adapter, its own weights alone.
    is_adapter: the weights are those of the model's active PEFT adapter.
    source: where the model came from. An export copies from there what was not loaded.
    record: what an export says of how it was trained. Without one, the source is read again for it.
    """

    def __init__(
        self,
        engine: Engine,
        weights: Mapping[str, nn.Parameter],
        is_adapter: bool,
        source: Pretrained,
        record: ResultRecord | None = None,
    ) -> None:
        assert engine.optimizer is not None
        self.engine, self.model, self.optimizer = engine, engine.model, engine.optimizer
        self.weights, self.is_adapter, self.source = dict(weights), is_adapter, source
        self.record = record
        self.version = 0  # counts the updates, so that a copy of the weights can be told from a newer one
        self.is_intact = True  # false once an update has broken off halfway
        self._trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}

    def step(self, max_grad_norm: float) -> dict[str, float]:
        """Update the weights from the batches that the engine has been given, and return the step's metrics."""
        try:
            metrics = self.engine.optim_step(max_grad_norm)
        finally:
            self.is_intact = self.is_intact and not self.engine.is_mid_update
        if "skipped" not in metrics:
            self.version += 1
        return metrics

    def carry_template_options(self, options: Mapping[str, Any]) -> None:
        """Add to the chat template's options that an export records as those it was trained with."""
        assert self.record is not None
        self.record = self.record.updated(template_options={**self.record.template_options, **options})

    def state_dict(self, with_optimizer: bool = True) -> Weights:
        """Return the live tensors: `weights/NAME`, and `PART/NAME` for each part of the optimiser's state."""
        reshard(self.model)
        state: Weights = {f"weights/{name}": weight.detach() for name, weight in self._trainable.items()}
        if with_optimizer:
            for name, weight in self._trainable.items():
                parts = self.optimizer.state.get(weight, {})
                state |= {f"{part}/{name}": _as_tensor(value) for part, value in parts.items() if value is not None}
        return state

    def state_to_fill(self, stored: Mapping[str, Tensor]) -> Weights:
        """Return tensors to read a state into, each sharded like its weight. `stored` may be on the meta device."""
        state = self.state_dict(with_optimizer=False)
        for key, stored_key in sorted(self._own_keys(stored).items()):
            weight, like = self._weight_for(key), stored[stored_key]
            dtype = None if like.is_floating_point() else like.dtype  # an 8-bit optimiser's state stays small
            if key in state:
                state[stored_key] = state.pop(key)
            elif like.shape == weight.shape:
                state[stored_key] = torch.zeros_like(weight, dtype=dtype)
            else:
                state[stored_key] = torch.zeros(like.shape, dtype=dtype)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load a state. The optimiser keeps the tensors that it is given, and starts afresh if there are none."""
        reshard(self.model)
        parts_of: dict[Tensor, Weights] = {}
        for key, stored_key in self._own_keys(state).items():
            part, weight, value = key.partition("/")[0], self._weight_for(key), state[stored_key]
            if part == "weights":
                weight.copy_(value)
            else:
                parts_of.setdefault(weight, {})[part] = value
        # torch numbers the weights in this order, and gives each part its dtype and device.
        ordered = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        numbered = {index: parts_of[weight] for index, weight in enumerate(ordered) if weight in parts_of}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": numbered})

    def _own_keys(self, stored: Iterable[str]) -> dict[str, str]:
        """Map each key of this policy to the stored key that holds its tensor."""
        same = {key: key for key in stored if key.partition("/")[2] in self._trainable}
        return same | with_wrapper_names(self.model.stock, {key: key for key in stored if key not in same})

    def _weight_for(self, key: str) -> Tensor:
        name = key.partition("/")[2]
        require(name in self._trainable, f"the checkpoint does not fit this model, which trains no weight {name}")
        return self._trainable[name]

    def snapshot(self, dtype: torch.dtype | None = None) -> Weights:
        """Return the whole weights on the first rank's CPU. The other ranks get none, but if sharded must call too."""
        return _joined(self.snapshot_in_parts(dtype))

    def snapshot_in_parts(self, dtype: torch.dtype | None = None) -> Iterator[Weights]:
        """Yield a snapshot, gathered a few layers at a time. If it is sharded, every rank must read all of it."""
        reshard(self.model)
        for names in names_in_parts(self.weights, self.model):
            part = {}
            for name in names:
                gathered = whole(self.weights[name], dtype)
                if self.model.ranks.rank == 0:
                    part[name] = gathered.cpu()
            yield part

    def hand_to_first_rank(self, write: Callable[[Iterator[Weights]], None], dtype: torch.dtype | None = None) -> None:
        """Call `write` on the first rank with a snapshot in parts. If it is sharded, every rank must call this."""
        parts = self.snapshot_in_parts(dtype)
        if self.model.ranks.rank == 0:
            write(parts)
        for part in parts:  # reading a part sends this rank's shards to the first rank
            part.clear()

    def export(
        self,
        folder: Path,
        snapshot: Weights | Iterator[Weights],
        tokenizer: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Write a snapshot as PEFT or transformers reads it. The model must be holding this policy's weights.

        dtype: for a whole model.
        """
        parts = [dict(snapshot)] if isinstance(snapshot, dict) else snapshot
        record = self.record or record_from(self.source, dtype_name(self.model.dtype)).updated(
            base=base_fingerprint(self.source) if self.is_adapter else None
        )
        if self.is_adapter:
            self._export_adapter(_joined(parts), folder)
            save_beside_weights(self.model.stock, self.source, tokenizer, folder, record)
            return
        head: Weights = {}

        def under_stock_names(part: Weights) -> Weights:
            """Rename the weights, and move them out of `part` so that they are freed once they are written."""
            own_head = _take_head(part)
            head.update(own_head)
            score = {SCORE: own_head["weight"]} if own_head and self.source.as_scorer else {}
            return {name.removeprefix("module."): part.pop(name) for name in list(part)} | score

        renamed = filter(None, map(under_stock_names, parts))
        export_weights(self.model.stock, renamed, self.source, tokenizer, folder, dtype, record.updated(base=None))
        if head and not self.source.as_scorer:
            save_file(head, folder / VALUE_HEAD_FILE)

    def _export_adapter(self, weights: Weights, folder: Path) -> None:
        head = _take_head(weights)
        values = {self.weights[name]: value for name, value in weights.items()}
        named = self.model.module.named_parameters(remove_duplicate=False)  # PEFT stores a tied weight under each name
        save_adapter(self.model.module, {name: values[x].clone() for name, x in named if x in values}, folder)
        base = self.source.base if isinstance(self.source, Adapter) and self.source.has_adapter else self.source
        if split_revision(base.name)[1]:
            set_base_name(folder, base.name)
        if self.source.as_scorer:
            add_score_to_adapter(folder, head["weight"])
        elif head:
            save_file(head, folder / VALUE_HEAD_FILE)


def _joined(parts: Iterable[Weights]) -> Weights:
    return {name: weight for part in parts for name, weight in part.items()}


def _as_tensor(value: Tensor | int) -> Tensor:
    """Return a part of an optimiser's state as a tensor. bitsandbytes counts its steps in an int."""
    return value if isinstance(value, Tensor) else torch.tensor(value)


def _take_head(part: Weights) -> Weights:
    return {name.removeprefix(_VALUE_HEAD): part.pop(name) for name in list(part) if name.startswith(_VALUE_HEAD)}
