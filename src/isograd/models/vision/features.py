"""Run a model's vision tower apart from its layers, and give a packed pass the features of its images.

In a sequence, each placeholder of an image holds that image's key in place of its id. So whatever compares ids, such as
packing and the sampler's cache, tells images apart by their content. Here the real id is put back.
"""

import inspect
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isograd.core.errors import require
from isograd.cpu.matmul import fastest_matmuls, tunable_layers
from isograd.images.image import Image
from isograd.images.processor import ImageProcessor
from isograd.models.attention.tree import Reach
from isograd.models.towers import tower_modules, tower_weights
from isograd.models.wrapper import ModelWrapper
from isograd.parallel.placement import place

FEATURE_CACHE_BYTES = 2**31
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# The layers in which an image's tokens also attend to its later tokens.
TwoWayLayers = Literal["none", "all", "windowed"]


class ImageTokens(NamedTuple):
    """Describes the tokens of a sequence, or the rows of a packed pass, for a model that sees images.

    ids: with an image's key for each of its placeholders.
    offsets: which of its image's features each placeholder gets.
    rotary: [tokens, 3]. The positions in time, height and width, if the model has those. Otherwise [tokens, 1].
    """

    ids: np.ndarray
    offsets: np.ndarray
    rotary: np.ndarray

    def take(self, tokens: slice) -> "ImageTokens":
        """Return the same for some of the tokens."""
        return ImageTokens(*(values[tokens] for values in self))


class FeatureCache:
    """Keeps the features of the images that were used last, in the host's memory. Models with one tower share one."""

    def __init__(self) -> None:
        self._features: OrderedDict[int, Tensor] = OrderedDict()
        self._bytes = 0

    def get(self, key: int) -> Tensor | None:
        """Return an image's features, if they are kept."""
        if key in self._features:
            self._features.move_to_end(key)
        return self._features.get(key)

    def put(self, key: int, features: Tensor) -> None:
        """Keep an image's features, and drop the oldest beyond `FEATURE_CACHE_BYTES`."""
        self._features[key] = features.cpu()
        self._bytes += features.nbytes
        while self._bytes > FEATURE_CACHE_BYTES:
            self._bytes -= self._features.popitem(last=False)[1].nbytes


class Vision:
    """Encodes images for one model. Each is encoded alone, so its features never depend on the rest of the batch.

    two_way_layers: the probe finds them.
    encodings: how often the tower has run.
    """

    def __init__(self, model: ModelWrapper, processor: ImageProcessor, cache: FeatureCache | None = None) -> None:
        self._model, self.processor = model, processor
        self.two_way_layers: TwoWayLayers = "none"
        self.encodings = 0
        self._tower = nn.ModuleList([*tower_modules(model.stock), nn.ParameterList(tower_weights(model.stock))]).eval()
        of_model = set(model.module.parameters())
        for weight in set(self._tower.parameters()) - of_model:  # of a hidden tower
            weight.requires_grad_(False)
        trained = [weight for weight in self._tower.parameters() if weight.requires_grad]
        self._trains = bool(trained)
        # Features are kept only if nothing can change them: no training, and no adapter that may be switched off.
        is_adapted = any(type(module).__module__.startswith("peft.") for module in self._tower.modules())
        self._cache = None if trained or is_adapted else cache or FeatureCache()
        self._linear_layers = tunable_layers(self._tower)
        self._output_class: Any = None  # of the tower's output, which the model takes back
        self._wants_tensor = False  # whether that holds the features as one tensor, and not as a list

    def place(self, dtype: torch.dtype) -> None:
        """Put the tower on the model's device, with its frozen matrices in `dtype`. It is never sharded."""
        model = self._model
        place(self._tower, model.master_dtype, dtype, model.device)
        for buffer in self._tower.buffers():
            buffer.data = buffer.data.to(model.device)

    def check(self, ids: np.ndarray, images: Mapping[int, Image]) -> None:
        """Raise `InputError` unless each key among the ids names one of the images, and has all its placeholders."""
        require(self.processor.placeholder not in ids, self.processor.spelt_in_text)
        for key, count in zip(*np.unique(ids[ids < 0], return_counts=True), strict=True):
            require(key in images, f"the ids hold {key}, which is neither a token nor the key of an image")
            needed = self.processor.expansion(images[key]).placeholders
            require(count % needed == 0, f"{images[key]} takes {needed} tokens in this model, but the ids hold {count}")

    def tokens_of(self, ids: np.ndarray, images: Mapping[int, Image]) -> ImageTokens:
        """Describe one sequence, which may have no image."""
        require(self.processor.placeholder not in ids, self.processor.spelt_in_text)
        offsets = self._offsets(ids, images)
        grids = [self.processor.expansion(image).grid for image in self.in_order(ids, images)]
        return ImageTokens(ids, offsets, self.rotary(ids, [grid for grid in grids if grid is not None]))

    def in_order(self, ids: np.ndarray, images: Mapping[int, Image]) -> list[Image]:
        """List the images of a sequence as they occur in it."""
        return [images[key] for key in ids[(ids < 0) & (self._offsets(ids, images) == 0)]]

    def rotary(self, ids: np.ndarray, grids: Sequence[Tensor]) -> np.ndarray:
        """Return a sequence's `ImageTokens.rotary`, given the grid of each of its images."""
        rope_index = getattr(self._model.backbone, "get_rope_index", None)
        if rope_index is None or not grids:
            return np.arange(len(ids))[:, None].repeat(3 if rope_index else 1, 1)
        is_image = torch.from_numpy(ids < 0)[None].int()
        real_ids = torch.from_numpy(self.real_ids(ids))[None]
        positions, _ = rope_index(input_ids=real_ids, mm_token_type_ids=is_image, image_grid_thw=torch.cat([*grids]))
        return positions[:, 0].T.numpy()

    def real_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return the ids with the model's placeholder in place of each key."""
        return np.where(ids < 0, self.processor.placeholder, ids)

    def reach(self, ids: np.ndarray) -> Reach | None:
        """Return how far ahead these tokens attend, or None if none does. No fork lies within an image."""
        if self.two_way_layers == "none" or not (ids < 0).any():
            return None
        rows = np.arange(len(ids))
        last_of_runs = np.flatnonzero(np.append(ids[1:] != ids[:-1], True))
        last = np.where(ids < 0, last_of_runs[np.searchsorted(last_of_runs, rows)], rows)
        return Reach(last, only_windowed=self.two_way_layers == "windowed")

    def pass_inputs(self, rows: ImageTokens, images: Mapping[int, Image]) -> tuple[Tensor, dict[str, Any]]:
        """Return the real ids of a packed pass, and the keywords that give the backbone its positions and features."""
        features = {key: self._features(images[key]) for key in dict.fromkeys(rows.ids[rows.ids < 0].tolist())}
        return self.inputs_from(rows, features)

    def inputs_from(self, rows: ImageTokens, features: Mapping[int, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        """Return `pass_inputs`, given each image's features by its key."""
        model, is_image = self._model, rows.ids < 0
        rotary = model.tensor(rows.rotary).T
        options: dict[str, Any] = {"position_ids": rotary if len(rotary) == 1 else rotary[:, None]}
        if features:
            starts = dict(zip(features, np.cumsum([0, *(x.shape[1] for x in features.values())]), strict=False))
            sources = np.array([starts[key] for key in rows.ids[is_image].tolist()]) + rows.offsets[is_image]
            main, *deeper = torch.cat(list(features.values()), 1).index_select(1, model.tensor(sources))
            output = self._output_class(pooler_output=main[None] if self._wants_tensor else [main])
            if deeper:
                output.deepstack_features = [[stream] for stream in deeper]
            options["mm_encoder_outputs"] = {"image": output}
        return model.tensor(self.real_ids(rows.ids)), options

    def own_inputs(self, ids: np.ndarray, images: Mapping[int, Image]) -> dict[str, Any]:
        """Return the keywords with which the model's own forward pass runs one sequence, and its tower too."""
        return self.own_inputs_from(ids, self.processor.tensors(self.in_order(ids, images)))

    def own_inputs_from(self, ids: np.ndarray, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return `own_inputs`, given the processor's output for the sequence's images."""
        if "cross_attention_mask" in tensors:
            raise NotImplementedError("it reads images through cross-attention")
        model = self._model
        inputs = {name: self._on_device(x) for name, x in tensors.items() if name != "attention_mask"}
        inputs |= {name: model.tensor(ids < 0)[None] for name in _TOKEN_TYPES if name in inputs}
        return inputs | {"input_ids": model.tensor(self.real_ids(ids))[None]}

    def encode(self, tensors: Mapping[str, Any]) -> Tensor:
        """Run the tower on one image's tensors. Return its features as [layers that get some, placeholders, width]."""
        model, tower = self._model, self._model.backbone.get_image_features
        accepted = inspect.signature(tower).parameters
        inputs = {name: self._on_device(x) for name, x in tensors.items() if name in accepted}
        self.encodings += 1
        with model.running(), fastest_matmuls(self._linear_layers if model.uses_cpu_kernels else []):
            output = tower(**inputs, return_dict=True)
        self._output_class, self._wants_tensor = type(output), isinstance(output.pooler_output, Tensor)
        streams = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in stream]) for stream in streams])

    def _features(self, image: Image) -> Tensor:
        if self._cache is None:
            tensors = self.processor.tensors([image])
            if self._trains and torch.is_grad_enabled():  # so that only one image's activations exist at a time
                return checkpoint(self.encode, tensors, use_reentrant=False)
            return self.encode(tensors)
        if (features := self._cache.get(image.key)) is None:
            # The sampler runs in inference mode, but training reads these features too.
            with torch.inference_mode(False), torch.no_grad():
                features = self.encode(self.processor.tensors([image]))
                self._cache.put(image.key, features)
        return features.to(self._model.device)

    def _offsets(self, ids: np.ndarray, images: Mapping[int, Image]) -> np.ndarray:
        offsets = np.zeros_like(ids)
        for key in np.unique(ids[ids < 0]):
            (places,) = np.nonzero(ids == key)
            offsets[places] = np.arange(len(places)) % self.processor.expansion(images[key]).placeholders
        return offsets

    def _on_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._model.device, self._model.master_dtype if value.is_floating_point() else None)


def packed_tokens(sequences: Sequence[ImageTokens], rows: Sequence[np.ndarray], row_count: int) -> ImageTokens:
    """Describe the rows of a layout, given its sequences and the row of each of their tokens."""
    packed = ImageTokens(*(np.zeros((row_count, *values.shape[1:]), np.int64) for values in sequences[0]))
    for sequence, own_rows in zip(sequences, rows, strict=True):
        for table, values in zip(packed, sequence, strict=True):
            table[own_rows] = values
    return packed
