"""Check at load that a packed pass with images equals the model's own forward pass.

The probe packs three sequences. Two share their first image, and one of those goes on to an image of another shape.
"""

from typing import Any, get_args

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from isograd.images.image import Image
from isograd.models.attention.tree import TreeAttention
from isograd.models.probe import require_close, why_not
from isograd.models.vision.features import ImageTokens, TwoWayLayers, Vision, packed_tokens
from isograd.models.wrapper import ModelWrapper
from isograd.sequences.layout import Layout

_SHAPES = ((64, 96, 3), (128, 64, 3))
_TEXT_TOKENS = 4


def probe_images(model: ModelWrapper, vision: Vision) -> tuple[str | None, str | None]:
    """Set `vision.two_way_layers`. Return why the model cannot read images, and why it cannot pack them, if so."""
    with torch.inference_mode(False), torch.no_grad():
        probe = _ImageProbe(model, vision)
        if cannot_read := why_not(probe.run_own_forward):
            return cannot_read, None
        if not model.abilities.packing:
            return None, None
        return None, why_not(probe.check_packing)


class _ImageProbe:
    def __init__(self, model: ModelWrapper, vision: Vision) -> None:
        self._model, self._vision = model, vision
        noise = np.random.default_rng(0)
        self._images = [Image.of(PIL.Image.fromarray(noise.integers(256, size=x, dtype=np.uint8))) for x in _SHAPES]

    def run_own_forward(self) -> None:
        """Run the longer sequence through the model's own forward pass, tower and all."""
        processor, model = self._vision.processor, self._model
        self._alone = [processor.tensors([image], **processor.without_tiles) for image in self._images]
        text = np.array(processor.stock.tokenizer.encode("one two three four five", add_special_tokens=False))
        self._text = text[:_TEXT_TOKENS]
        self._keyed = []
        for image, tensors in zip(self._images, self._alone, strict=True):
            ids = tensors["input_ids"][0].numpy()
            self._keyed.append(np.where(ids == processor.placeholder, image.key, ids))
        self._ids = np.concatenate([self._text, self._keyed[0], self._text, self._keyed[1], self._text])
        tensors = processor.tensors(self._images, **processor.without_tiles)
        with model.running():
            output = model.backbone(**self._vision.own_inputs_from(self._ids, tensors), use_cache=False)
        self._hidden = output.last_hidden_state[0]

    def check_packing(self) -> None:
        """Check that a packed pass gives the same hidden states, with some choice of the two-way layers."""
        vision = self._vision
        features = {image.key: vision.encode(x) for image, x in zip(self._images, self._alone, strict=True)}
        others = [np.concatenate([self._text, self._keyed[0], self._text[::-1]]), np.zeros(_TEXT_TOKENS, np.int64)]
        layout = Layout.of([self._ids, *others])
        rows = packed_tokens([self._tokens_of(ids) for ids in (self._ids, *others)], layout.rows, len(layout.input_ids))
        errors = {}
        for layers in get_args(TwoWayLayers):
            vision.two_way_layers = layers
            hidden = self._packed_hidden(layout, rows, features)
            errors[layers] = float((hidden - self._hidden).norm()), hidden
        vision.two_way_layers = min(errors, key=lambda layers: errors[layers][0])
        require_close("packed with images, its hidden states", errors[vision.two_way_layers][1], self._hidden)

    def _tokens_of(self, ids: np.ndarray) -> ImageTokens:
        offsets, grids = np.zeros_like(ids), []
        for image, tensors in zip(self._images, self._alone, strict=True):
            if count := np.count_nonzero(ids == image.key):
                offsets[ids == image.key] = np.arange(count)
                grids += [tensors["image_grid_thw"]] if "image_grid_thw" in tensors else []
        return ImageTokens(ids, offsets, self._vision.rotary(ids, grids))

    def _packed_hidden(self, layout: Layout, rows: ImageTokens, features: dict[int, Tensor]) -> Any:
        model = self._model
        input_ids, options = self._vision.inputs_from(rows, features)
        attention = TreeAttention(layout, model.device, self._vision.reach(rows.ids))
        positions = model.tensor(layout.positions)
        with model.long_rope.by_row(lambda: torch.zeros_like(positions, dtype=torch.bool)):
            output = model.run_backbone(input_ids, positions, attention, model.recurrence(layout), **options)
        return output.last_hidden_state[0, model.tensor(layout.rows[0])]
