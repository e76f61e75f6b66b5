"""Keep images in messages whose content is text, so that all code which reads that text works with images too.

The text has one `IMAGE_MARK` where each image stands, and the key `IMAGES` lists them in order. Chat templates, the
user's code and the logs get the content as transformers' list of parts instead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from isograd.core.errors import require
from isograd.images.image import Image

IMAGES = "attached_images"
IMAGE_PARTS = ("image", "image_url", "input_image")  # the types of a content part that holds an image
Pieces = tuple[str | Image, ...]  # the texts and the images of some content, in order
IMAGE_MARK = "\ufdd0"  # Unicode reserves this code point for a program's own use


def content_of_pieces(pieces: Sequence[str | Image | None]) -> dict[str, Any]:
    """Return a message's `content`, and its images if it has any. None holds the place of an image that comes later."""
    text = "".join(piece if isinstance(piece, str) else IMAGE_MARK for piece in pieces)
    images = tuple(piece for piece in pieces if not isinstance(piece, str))
    if not images:
        return {"content": text}
    require(text.count(IMAGE_MARK) == len(images), "beside an image, a text cannot hold the non-character U+FDD0")
    return {"content": text, IMAGES: images}


def pieces_of(message: Mapping[str, Any]) -> list[Any]:
    """Return the texts and the images of a message, in order."""
    if IMAGES not in message:
        return [message["content"]]
    first, *texts = message["content"].split(IMAGE_MARK)
    pieces = [first, *(piece for pair in zip(message[IMAGES], texts, strict=False) for piece in pair)]
    return [piece for piece in pieces if piece != ""]


def with_pieces(message: Mapping[str, Any], pieces: Sequence[str | Image | None]) -> dict[str, Any]:
    """Return a message with these texts and images as its content."""
    return {key: value for key, value in message.items() if key != IMAGES} | content_of_pieces(pieces)


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """List the images of some messages, in order."""
    return [image for message in messages for image in message.get(IMAGES, ())]


def in_parts(message: Mapping[str, Any], show: Callable[[Image], Any] | None = None) -> dict[str, Any]:
    """Return a message with its content as a list of parts. `show` gives the value of an image's part."""

    def part(piece: str | Image) -> dict[str, Any]:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        return {"type": "image", "image": show(piece)} if show else {"type": "image"}

    return with_pieces(message, []) | {"content": list(map(part, pieces_of(message)))}


def with_images_as(show: Callable[[Image], Any] | None, messages: Any) -> Any:
    """Return messages in which those with images are in parts, as `in_parts` gives them. A text stays as it is."""
    if isinstance(messages, str):
        return messages
    return [in_parts(message, show) if IMAGES in message else message for message in messages]
