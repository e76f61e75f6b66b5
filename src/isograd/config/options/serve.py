"""The options of `isograd serve`."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from isograd.config.base import Names
from isograd.config.options.data import TemplateOptions
from isograd.config.options.training import ModelOptions


class ServeConfig(ModelOptions):
    """A training server for the Tinker SDK and xorl-client."""

    alias: Names | None = None
    """Other names by which clients may ask for --model."""
    teacher: str | None = None
    """The model that opd_loss distils from, over the whole vocabulary."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """For the OpenAI and Anthropic routes: a Jinja file, in place of the chat template. Exports get it too."""
    template_options: TemplateOptions | None = None
    """For those routes: keywords for the chat template, as in: enable_thinking=false. Default: those of --model."""
    response_template: Annotated[str, Field(min_length=1)] | None = None
    """For those routes: a JSON file that says how to parse tool calls, in place of what the tokenizer says."""
    state_dir: str = "isograd-state"
    """Where checkpoints are kept, and the key if the server makes one."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    api_key: str | None = Field(default=None, repr=False)
    """The key that clients must send. Default: $ISOGRAD_API_KEY, or else a random one, kept in STATE_DIR/api-key."""
    sampler_rows: PositiveInt = 160
    """Samples decoded at once. One request takes at most four fifths of them, so that others need not wait."""
    sampler_cache_gib: PositiveFloat | None = None
    """Limit on the sampler's cache of keys and values. Default: half of the free memory (GPU: three quarters)."""
    max_body_mib: PositiveInt = 256
    """Limit on one request's size."""
    max_tokens: PositiveInt = 2**24
    """Limit on the tokens that one request holds or asks for."""
    max_queue: PositiveInt = 8192
    """Limit on waiting requests, which may hold 4 times --max-body-mib. Each session can still use an equal share."""
    max_models: PositiveInt = 64
    """Limit on training clients held at once."""
    max_lora_rank: PositiveInt = 256
    """Limit on a client's LoRA rank."""
    max_samplers: PositiveInt = 256
    """Limit on a session's sampling clients. The one unused for longest is dropped."""
    max_results: PositiveInt = 16384
    """Limit on results kept for polls and retries. Together they may hold 4 times --max-body-mib."""
    idle_seconds: PositiveFloat = 1800
    """A client with no request or heartbeat for this long is saved and freed."""

    @property
    def names(self) -> list[str]:
        """All names by which clients may ask for the model."""
        return [self.model, *(self.alias or ())]

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return {"api_key": os.environ.get("ISOGRAD_API_KEY") or None}

    @field_validator("api_key")
    @classmethod
    def _empty_key_is_not_given(cls, key: str | None) -> str | None:
        return key or None

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        key = self.api_key or self.defaults()["api_key"]
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            source = "api_key" if self.api_key else "ISOGRAD_API_KEY"
            yield f"{source} cannot be sent in an HTTP header: use printable ASCII, with no space at either end"
