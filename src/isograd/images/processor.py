"""Turn an image into the text that stands for it in a prompt, and into the tensors that a vision tower reads."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from isograd.core.errors import InputError, require, require_known
from isograd.images.image import Image

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OTHER_MEDIA = ("video_processor", "feature_extractor", "audio_processor")
# With these off, a processor makes one tile of an image.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_MOST_SIZES = 2**16


class Expansion(NamedTuple):
    """Describes what any image of one size becomes.

    text, placeholders: the text that replaces the template's mark, and how many placeholder tokens it has.
    grid: the patches in time, height and width, for a model whose positions follow them.
    pixel_values: how many numbers the tower reads.
    """

    text: str
    placeholders: int
    grid: Tensor | None
    pixel_values: int


class ImageProcessor:
    """Wraps a model's own processor. It is called on each image alone, so no image's tokens depend on another.

    placeholder, placeholder_token: the id and the text of the token whose rows get an image's features.
    mark: the text that a chat template writes for an image.
    """

    def __init__(self, stock: Any, placeholder: int) -> None:
        self.stock, self.placeholder, self.mark = stock, placeholder, str(stock.image_token)
        self.placeholder_token: str = stock.tokenizer.convert_ids_to_tokens(placeholder)
        self._expansions: dict[tuple[int, int], Expansion] = {}

    def expansion(self, image: Image) -> Expansion:
        """Return what an image becomes. The processor runs once for each size."""
        if image.size not in self._expansions:
            if len(self._expansions) == _MOST_SIZES:
                self._expansions.clear()
            tensors = self.tensors([image], return_text_replacement_offsets=True)
            ((replaced,),) = tensors["text_replacement_offsets"]
            count, grid = int((tensors["input_ids"] == self.placeholder).sum()), tensors.get("image_grid_thw")
            require(count, f"{image} of {image.size[0]} by {image.size[1]} pixels gets no token. Enlarge it")
            pixels = sum(x.numel() for name, x in tensors.items() if name.startswith("pixel_values"))
            self._expansions[image.size] = Expansion(replaced["replacement"], count, grid, pixels)
        return self._expansions[image.size]

    def tensors(self, images: Sequence[Image], **options: Any) -> dict[str, Any]:
        """Return the processor's output for a text that holds only the marks of these images."""
        pixels = [image.decoded() for image in images]
        texts = [self.mark * len(images)]
        try:
            return dict(
                self.stock(text=texts, images=[pixels], add_special_tokens=False, return_tensors="pt", **options)
            )
        except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
            raise InputError(
                f"the model's processor refuses {images[-1]}, or its --image-options: {' '.join(str(error).split())}"
            ) from None

    def with_keys(self, ids: Sequence[int] | np.ndarray, images: Sequence[Image]) -> np.ndarray:
        """Put each image's key in place of its placeholders' ids. The ids may end before the later images."""
        keyed = np.array(ids, np.int64)
        keys = np.repeat([image.key for image in images], [self.expansion(image).placeholders for image in images])
        (places,) = np.nonzero(keyed == self.placeholder)
        require(len(places) <= len(keys), self.spelt_in_text)
        keyed[places] = keys[: len(places)]
        return keyed

    @property
    def spelt_in_text(self) -> str:
        """Return the error for a placeholder that stands for no image."""
        token = " or ".join(dict.fromkeys([self.mark, self.placeholder_token]))
        return f"a text holds {token}, which stands for an image, but no image is there. Give the image, or remove that"

    @property
    def without_tiles(self) -> dict[str, bool]:
        """Return the options of `tensors` that give an image its fewest tokens."""
        return {name: False for name in _TILING if hasattr(self.stock.image_processor, name)}

    @property
    def settings(self) -> dict[str, Any]:
        """Return all that decides an image's tokens and pixels. The class tells which library resizes them."""
        own = {name: getattr(self.stock, name, None) for name in _own_options(type(self.stock))}
        images = json.loads(self.stock.image_processor.to_json_string())
        images.pop("processor_class", None)
        return own | images | {"class": type(self.stock.image_processor).__name__}

    def save(self, source: Path, folder: Path) -> None:
        """Write the processor's files in the form in which `source` has them, with the options that are in effect."""
        images = json.loads(self.stock.image_processor.to_json_string())
        own = {name: getattr(self.stock, name) for name in _own_options(type(self.stock)) if hasattr(self.stock, name)}
        separate, joint = (_json_in(source / name) for name in PROCESSOR_FILES)
        joint |= own | ({"image_processor": images} if "image_processor" in joint or not separate else {})
        for name, content in zip(PROCESSOR_FILES, (separate and separate | images, joint), strict=True):
            if content:
                (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def load_processor(kind: Any, name: str, options: Mapping[str, Any], **hub_options: Any) -> Any:
    """Load a processor of the class `kind`, without its parts for video and sound, which need further packages."""
    absent = {part: False for part in kind.get_attributes() if part in _OTHER_MEDIA}  # None would load them
    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    stock = lenient.from_pretrained(name, **absent, **hub_options, **options)
    known = [*_own_options(kind), *getattr(stock.image_processor.valid_kwargs, "__annotations__", ())]
    for option in options:
        require_known("key in --image-options:", option, sorted(known))
    return stock


def ids_of_media(config: Any) -> tuple[int, ...]:
    """Return the ids of the placeholders for images and video that a model could sample."""
    ids = {getattr(config, name, None) for name in ("image_token_id", "video_token_id")}
    return tuple(sorted(id for id in ids if isinstance(id, int) and 0 <= id < config.get_text_config().vocab_size))


def _own_options(kind: Any) -> list[str]:
    """List the options of a processor itself, as opposed to those of its parts."""
    parameters = inspect.signature(kind.__init__).parameters.values()
    skipped = ("self", "chat_template", *kind.get_attributes())
    return [one.name for one in parameters if one.name not in skipped and one.kind == one.POSITIONAL_OR_KEYWORD]


def _json_in(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}
