"""Put the images that a record lists under `images` or `image` into their places in its messages."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from isograd.core.errors import InputError, require
from isograd.data.records.contents import Chat, Content, Text, chat_of
from isograd.data.records.keys import IMAGE_KEYS
from isograd.data.records.meaning_checks import is_media
from isograd.data.records.tracking import TrackedFields, how_to_ignore, is_filled
from isograd.data.spelling import structure_of
from isograd.images.image import Image
from isograd.images.messages import IMAGES, images_in, pieces_of, with_pieces
from isograd.templates.template import Message, assistant, user

_TAG = "<image>"  # marks an image's place in the text of verl, LLaMA-Factory, LLaVA and ms-swift


def with_listed_images(fields: TrackedFields, contents: list[Content], has_reply: bool) -> list[Content]:
    """Return a record's contents with its images. Both sides of a pair get the same ones."""
    assert fields.read_image is not None
    keys = [key for key in IMAGE_KEYS if fields.has(key)]
    if not keys and not images_of(contents):
        return contents
    key = next((key for key in keys if is_filled(fields.peek(key))), keys[0] if keys else "")
    listed = _listed(key, fields.peek(key))
    are_images = bool(listed) and _is_meant_as_image(fields, listed[0])
    if are_images and "prompt" in fields.taken:
        contents = [_as_chat(fields, content, has_reply) for content in contents]
    chats = [content for content in contents if isinstance(content, Chat)]
    has_places = any(_open_places(chat.messages) or _tags(chat.messages) for chat in chats)
    if len(chats) < len(contents) or not (has_places or are_images):
        return contents  # the key stays unused, and `meanings.py` decides whether that loses anything
    fields.take(key)
    images = list(map(fields.read_image, listed))
    return [chat._replace(messages=_with_images(chat.messages, images, key or IMAGE_KEYS[0])) for chat in chats]


def images_of(contents: Sequence[Content]) -> list[Image]:
    """List the images of a record's contents."""
    return [image for content in contents if isinstance(content, Chat) for image in images_in(content.messages)]


def _listed(key: str, value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # a table holds a list as JSON text
        value = structure_of(key, value)
    return value if isinstance(value, list) else [value] if is_filled(value) else []


def _is_meant_as_image(fields: TrackedFields, value: Any) -> bool:
    """Return False for a flag, or for a name that is no file's, such as that of an environment's container."""
    assert fields.read_image is not None
    if not isinstance(value, str):
        return not isinstance(value, int | float)
    with suppress(InputError):
        return is_media(value) or value.startswith(("http://", "https://")) or bool(fields.read_image(value).key)
    return False


def _as_chat(fields: TrackedFields, content: Content, has_reply: bool) -> Content:
    """Make a prompt of plain text a user's message, since only a chat template has a place for an image."""
    if not isinstance(content, Text):
        return content
    chat = chat_of(fields, [user(content.prompt)])
    if not has_reply:
        return chat
    return chat._replace(messages=[*chat.messages, assistant(content.completion)], start=len(chat.messages))


def _open_places(messages: Sequence[Message]) -> int:
    return sum(image is None for image in images_in(messages))


def _tags(messages: Sequence[Message]) -> int:
    return sum(message["content"].count(_TAG) for message in messages if message["role"] != "assistant")


def _with_images(messages: list[Message], images: list[Image], key: str) -> list[Message]:
    """Fill the parts that have no image, or else the tags. Without either, the images open the first user's message."""
    if not images_in(messages):
        messages = _with_places_at_tags(messages) if _tags(messages) else _with_places_first(messages, len(images))
    places = _open_places(messages)
    require(
        places == len(images),
        f"the number of its images, {len(images)}, is not that of the places for one in its messages, {places}. "
        f'A place is a part {{"type": "image"}}, or {_TAG} in the text. {how_to_ignore(key)}',
    )
    remaining = iter(images)
    return [
        with_pieces(message, [next(remaining) if piece is None else piece for piece in pieces_of(message)])
        if IMAGES in message
        else message
        for message in messages
    ]


def _with_places_at_tags(messages: list[Message]) -> list[Message]:
    def with_places(message: Message) -> Message:
        first, *texts = message["content"].split(_TAG)
        return with_pieces(message, [first, *(piece for text in texts for piece in (None, text))])

    return [message if message["role"] == "assistant" else with_places(message) for message in messages]


def _with_places_first(messages: list[Message], count: int) -> list[Message]:
    first = next((message for message in messages if message["role"] == "user"), None)
    return [with_pieces(x, [*[None] * count, x["content"]]) if x is first else x for x in messages]
