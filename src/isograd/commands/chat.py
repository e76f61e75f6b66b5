"""Implement `isograd chat`, which talks to a model with the prompt format and stop tokens that it was trained on."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from isograd.config.options.trained import ChatConfig
from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.core.terminal import printable
from isograd.data.records.formats import Formats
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
        require(source.score_weight() is None, f"{config.model} is a reward model, which writes no text")
        self._config, self._encoder = config, Encoder(source, None, config.chat_template, config.template_options)
        require(self._encoder.template.source, "the tokenizer has no chat template: give one with --chat-template")
        with process_settings(config), explaining_out_of_memory():
            model = Loader(config, Ranks(), quantize=config.quantize).frozen_policy(source).model
        self._sampler = Sampler(model, self._encoder.tokenizer, max_rows=1)
        self._replies = 0
        self.reset()

    def reset(self) -> None:
        """Start the conversation again, keeping only the system message."""
        system = self._config.system
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []

    def say(self, text: str) -> str:
        """Send a message, and return the model's reply with any reasoning. Both are added to `messages` on success."""
        config, encoder = self._config, self._encoder
        assert config.max_new_tokens and config.temperature is not None and config.top_p
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = encoder.prompt(Formats("prompt").recognise({"messages": messages}))
        room = encoder.max_length - len(prompt.ids)
        require(room > 0, f"the conversation has outgrown the model's {encoder.max_length} tokens. Start it again")

        stops, stop_strings = encoder.stops.ids, tuple(config.stop or ())
        length = min(config.max_new_tokens, room)
        settings = Sampling(length, config.temperature, config.top_k, config.top_p, stops, stop_strings)
        with explaining_out_of_memory():
            (sample,) = self._sampler.sample([prompt.ids], [(config.seed, self._replies)], settings)
        if not sample.stopped:
            notify(f"a reply was cut off after {length} tokens. To let it end, raise --max-new-tokens")
        reply = encoder.replies.read(sample.tokens, stops, stop_strings, prompt.in_reasoning).text
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        self._replies += 1
        return reply


def main(config: ChatConfig) -> None:
    """Answer each line of the standard input."""
    chat = Chat(config)
    for line in _lines():
        if line.strip() == "/reset":
            chat.reset()
        elif line.strip():
            try:
                print(printable(chat.say(line)), flush=True)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(printable(f"error: {error}"), file=sys.stderr)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    import readline  # noqa: F401  (it gives `input` editing and history)

    print("/reset starts again, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
