"""Implement `isograd chat`, which talks to a model with the prompt format and stop tokens that it was trained on."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from isograd.config.options.trained import ChatConfig
from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.core.terminal import printable
from isograd.data.records.formats import Formats
from isograd.data.records.images import images_of
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.build import Loader
from isograd.engine.memory.retry import explaining_out_of_memory
from isograd.sampling.sampler import Sampler
from isograd.sampling.settings import Sampling
from isograd.train.inputs import source_of
from isograd.train.process import process_settings


class Chat:
    """Holds a conversation with a model. Call `isograd.chat` to start one.

    messages: all turns so far, in transformers' chat format. You may change them.
    """

    def __init__(self, config: ChatConfig, objects: Mapping[str, Any] | None = None) -> None:
        source = source_of(config.model, objects or {}, config.trust_remote_code, config.tokenizer)
        source = replace(source, image_options=config.image_options)
        require(source.score_weight() is None, f"{config.model} is a reward model, which writes no text")
        self._config, self._encoder = config, Encoder(source, None, config.chat_template, config.template_options)
        self._encoder.allow_images()
        require(self._encoder.template.source, "the tokenizer has no chat template: give one with --chat-template")
        with process_settings(config), explaining_out_of_memory():
            loader = Loader(config, Ranks(), quantize=config.quantize, may_see_images=lambda: True)
            model = loader.frozen_policy(source).model
        self._sampler = Sampler(model, self._encoder.tokenizer, max_rows=1)
        self._replies = 0
        self.reset()

    def reset(self) -> None:
        """Start the conversation again, keeping only the system message."""
        system = self._config.system
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []

    def say(self, text: str, images: Any = ()) -> str:
        """Send a message, and return the model's reply with any reasoning. Both are added to `messages` on success.

        images: one or more paths or PIL images, which open the message.
        """
        config, encoder = self._config, self._encoder
        assert config.max_new_tokens and config.temperature is not None and config.top_p
        images = images if isinstance(images, list | tuple) else [images]
        parts = [{"type": "image", "image": image} for image in images]
        content = [*parts, {"type": "text", "text": text}] if parts else text
        messages = [*self.messages, {"role": "user", "content": content}]
        record = Formats("prompt").recognise({"messages": messages}, Path() if encoder.takes_images else None)
        if images_of(record.contents):
            encoder.expect_images()
        prompt = encoder.prompt(record)
        room = encoder.max_length - len(prompt.ids)
        require(room > 0, f"the conversation has outgrown the model's {encoder.max_length} tokens. Start it again")

        stops, stop_strings = encoder.stops.ids, tuple(config.stop or ())
        length = min(config.max_new_tokens, room)
        settings = Sampling(length, config.temperature, config.top_k, config.top_p, stops, stop_strings)
        settings = replace(settings, excluded=encoder.media_ids) if prompt.images else settings
        with explaining_out_of_memory():
            (sample,) = self._sampler.sample([prompt.ids], [(config.seed, self._replies)], settings, prompt.images)
        if not sample.stopped:
            notify(f"a reply was cut off after {length} tokens. To let it end, raise --max-new-tokens")
        reply = encoder.replies.read(sample.tokens, stops, stop_strings, prompt.in_reasoning).text
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        self._replies += 1
        return reply


def main(config: ChatConfig) -> None:
    """Answer each line of the standard input."""
    chat = Chat(config)
    images: list[str] = []  # for the next message
    for line in _lines():
        if line.strip() == "/reset":
            chat.reset()
            images = []
        elif line.startswith("/image "):
            images.append(line.removeprefix("/image ").strip().strip("'\""))
        elif line.strip():
            sent, images = images, []
            try:
                print(printable(chat.say(line, sent)), flush=True)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(printable(f"error: {error}"), file=sys.stderr)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    import readline  # noqa: F401  (it gives `input` editing and history)

    print("/image PATH adds an image to the next message, /reset starts again, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
