"""Define `Image`, which names an image by its content and decodes it on demand."""

import base64
import binascii
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import PIL.Image
import PIL.ImageOps

from isograd.core.errors import InputError, require

MAX_PIXELS = 2**26
SOURCE_KEYS = ("bytes", "image", "image_url", "source", "url", "path")  # under which an object may hold its image
_MAX_FILE_BYTES = 2**28
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_WEB_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# Every key lies below this, far from any token id and from the inverted ids of `models/long_rope.py`.
_HIGHEST_KEY = -(2**62)

# An agent sends its screenshots again with every request, and all those requests share one copy of each.
_in_memory: WeakValueDictionary[int, "Image"] = WeakValueDictionary()


class Image:
    """Holds an image's file or the path to it, but never its pixels.

    key: a negative hash of the file. In a sequence, it takes the place of the id of each of the image's placeholders.
    """

    def __init__(self, source: bytes | Path) -> None:
        self._source = source

    @classmethod
    def of(cls, value: Any, folder: Path | None = None) -> "Image":
        """Return the image that a record or a tool gives. A path is accepted only with a `folder` to start from."""
        if isinstance(value, Image):
            return value
        if isinstance(value, Mapping):
            return cls.of(_source_in(value), folder)
        if isinstance(value, PIL.Image.Image):
            return cls.of(_as_png(_as_rgb(loaded(value))))
        if isinstance(value, bytes):
            image = cls(value)
            return _in_memory.setdefault(image.key, image)
        is_text = isinstance(value, str | os.PathLike) and value != ""
        require(is_text, f"an image must be a path, a data URL, bytes or a PIL image, not {value!r:.60}")
        text = os.fspath(value).strip()
        if text.startswith("data:"):
            return cls.of(_decoded_base64(text.partition(",")[2]))
        text = text.removeprefix("file://")
        if _WEB_ADDRESS.match(text):
            fix = "Download it, and give its path" if folder else "Send it as a data URL"
            raise InputError(f"the image {text[:200]} is a web address, and nothing is fetched. {fix}")
        if folder is None:
            raise InputError("an image must be a data URL here, as in data:image/png;base64,...")
        return cls(folder.absolute() / Path(text.replace("\\", "/")).expanduser())

    @cached_property
    def key(self) -> int:
        """Return the key. For a path, this reads the file."""
        return _key_of(self._read())

    @cached_property
    def size(self) -> tuple[int, int]:
        """Return the width and the height. This decodes the whole image, so that a broken one is found."""
        return self.decoded().size

    def decoded(self) -> PIL.Image.Image:
        """Return the pixels in RGB: rotated as the file's EXIF data says, and with any transparency on white."""
        with self._opened() as opened:
            return _as_rgb(opened)

    @cached_property
    def format(self) -> str:
        """Return the format of `for_browsers`, such as png."""
        with self._opened() as opened:
            return {"MPO": "jpeg", "TIFF": "png"}.get(str(opened.format), str(opened.format).lower())

    def for_browsers(self) -> bytes:
        """Return the image's own file or, if browsers cannot show that, a PNG."""
        with self._opened() as opened:
            return _as_png(_as_rgb(opened)) if opened.format == "TIFF" else self.content()

    def data_url(self) -> str:
        """Return the image as the OpenAI protocol sends it."""
        return f"data:image/{self.format};base64,{base64.b64encode(self.for_browsers()).decode()}"

    def content(self) -> bytes:
        """Return the file, after checking that it is still the one that the key stands for."""
        content = self._read()
        is_same = isinstance(self._source, bytes) or _key_of(content) == self.key
        require(is_same, f"{self} has changed since its record was tokenised. Restore it, or start a new run")
        return content

    def __str__(self) -> str:
        return f"the image {self._source}" if isinstance(self._source, Path) else "an image"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: object) -> "Image":
        return self

    def _read(self) -> bytes:
        path = self._source
        if isinstance(path, bytes):
            return path
        require(
            os.path.isfile(path),
            f"{self!s:.300} is missing. A path starts at the data file's folder, or at --image-root if that is given",
        )
        try:
            require(path.stat().st_size <= _MAX_FILE_BYTES, f"{self} is above {_MAX_FILE_BYTES >> 20} MiB. Shrink it")
            return path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}") from None

    @contextmanager
    def _opened(self) -> Iterator[PIL.Image.Image]:
        """Yield the image with only its header read. Any failure to decode it in this block is an `InputError`."""
        content = io.BytesIO(self.content())
        too_large = InputError(f"{self} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it")
        try:
            opened = PIL.Image.open(content, formats=_FORMATS)
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            yield opened
        except InputError:
            raise
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except PIL.UnidentifiedImageError:
            raise InputError(f"{self} is broken, or in none of the formats {', '.join(_FORMATS)}") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise InputError(f"{self} is broken: {error}") from None


def loaded(image: PIL.Image.Image) -> PIL.Image.Image:
    """Decode a PIL image that may have been only opened, unless it is too large."""
    require(image.width * image.height <= MAX_PIXELS, f"an image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        image.load()
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"an image is broken: {error}") from None
    return image


def _key_of(content: bytes) -> int:
    return _HIGHEST_KEY - (int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 2)


def _source_in(value: Mapping[str, Any]) -> Any:
    """Return the image in an object of Parquet, verl, OpenAI or Anthropic. Bytes win over a path."""
    if isinstance(encoded := value.get("data") or value.get("bytes"), str):
        return encoded if encoded.startswith("data:") else _decoded_base64(encoded)
    for key in SOURCE_KEYS:
        if value.get(key) is not None:
            return value[key]
    raise InputError(f"an image needs bytes, a path or a url, but it has only {', '.join(map(str, value))[:200]}")


def _decoded_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError):
        raise InputError("an image's data is not valid base64") from None


def _as_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    image = PIL.ImageOps.exif_transpose(image)
    require(image.mode not in ("I", "F"), "an image holds 32-bit numbers, whose range is unknown. Save it with 8 bits")
    if image.mode.startswith("I;16"):  # converting it directly would turn all but the darkest values white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_png(image: PIL.Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1, icc_profile=None)
    return content.getvalue()
