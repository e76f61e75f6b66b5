"""Write a prompt with images as vLLM takes it: with one mark for each image, which vLLM expands again itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from isograd.core.errors import require
from isograd.images.image import Image
from isograd.images.processor import ImageProcessor
from isograd.sampling.vllm.connection import Json


class ImagePrompt(NamedTuple):
    """Holds a prompt whose ids have the keys of `images`, which are listed as they occur."""

    ids: Sequence[int]
    images: Sequence[Image]
    processor: ImageProcessor

    def request(self) -> Json:
        """Return the fields of a request. The pixels are sent as the trainer reads them: upright, and on white."""
        parts = [{"type": "image_url", "url": Image.of(image.decoded()).data_url()} for image in self.images]
        return {"token_ids": self._with_marks(), "content_parts": parts, "return_token_ids": True}

    def check(self, events: Sequence[Json]) -> None:
        """Check that the server has expanded the marks to the very ids that the trainer reads."""
        theirs: list[int] = next((event["prompt_token_ids"] for event in events if event.get("prompt_token_ids")), [])
        require(
            theirs == self.real_ids,
            f"vLLM makes other tokens of an image than the trainer does: a prompt has {len(theirs)} there, and "
            f"{len(self.ids)} here. Start it with the same --image-options, as JSON in --mm-processor-kwargs",
        )

    @property
    def real_ids(self) -> list[int]:
        """Return the ids with the model's placeholder in place of each key."""
        return [token if token >= 0 else self.processor.placeholder for token in self.ids]

    def _with_marks(self) -> list[int]:
        tokenizer, rest = self.processor.stock.tokenizer, list(self.ids)
        marked: list[int] = []
        for image in self.images:
            text = self.processor.expansion(image).text
            # Gemma 3 puts line breaks around an image, and those may share a token with the text beside them.
            before, core, after = text.partition(text.strip())
            expanded = tokenizer.encode(core, add_special_tokens=False)
            start = rest.index(image.key) - expanded.index(self.processor.placeholder)
            marked = _without_end(tokenizer, marked + rest[:start], before)
            marked += tokenizer.encode(self.processor.mark, add_special_tokens=False)
            rest = _without_start(tokenizer, rest[start + len(expanded) :], after)
        return marked + rest


def _without_end(tokenizer: Any, ids: list[int], text: str) -> list[int]:
    count = next(count for count in range(len(text) + 1) if tokenizer.decode(ids[len(ids) - count :]).endswith(text))
    kept, last = ids[: len(ids) - count], tokenizer.decode(ids[len(ids) - count :])
    return kept + tokenizer.encode(last.removesuffix(text), add_special_tokens=False)


def _without_start(tokenizer: Any, ids: list[int], text: str) -> list[int]:
    count = next(count for count in range(len(text) + 1) if tokenizer.decode(ids[:count]).startswith(text))
    return tokenizer.encode(tokenizer.decode(ids[:count]).removeprefix(text), add_special_tokens=False) + ids[count:]
