"""Declare the options of `isograd serve`."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from typing_extensions import override

from isograd.config.base import EXAMPLE_MODEL, Names
from isograd.config.options.data import TemplateOptions
from isograd.config.options.training import ModelOptions
from isograd.runs.hub_names import split_revision


class ServeConfig(ModelOptions):
    """Start a training server for the Tinker SDK and xorl-client."""

    common_options = "model host port api_key state_dir"
    help_example = f"isograd serve --model {EXAMPLE_MODEL}"

    alias: Names | None = None
    """Other names by which clients may ask for --model."""
    teacher: str | None = None
    """The teacher model for opd_loss, which distils over the whole vocabulary."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file that replaces the chat template, in the OpenAI and Anthropic routes and in exports."""
    template_options: TemplateOptions | None = None
    """Keywords for the chat template in the OpenAI and Anthropic routes. Default: those of --model."""
    image_options: TemplateOptions | None = None
    """Settings for the model's image processor, such as do_image_splitting=false. Exports keep them."""
    response_template: Annotated[str, Field(min_length=1)] | None = None
    """A JSON file that tells the OpenAI and Anthropic routes how to parse tool calls. Default: the tokenizer's."""
    state_dir: str = "isograd-state"
    """The folder for checkpoints, and for the API key if the server makes one."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    api_key: str | None = Field(default=None, repr=False)
    """The key that clients must send. Default: $ISOGRAD_API_KEY, or else a random one, kept in STATE_DIR/api-key."""
    sampler_rows: PositiveInt = 160
    """Replies that are decoded at once. One request takes at most four fifths, so that others need not wait."""
    sampler_cache_gib: PositiveFloat | None = None
    """Limit on the sampler's cache. Default: half of the free memory, or three quarters on a GPU."""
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
    """Limit on a session's sampling clients. The least recently used is dropped."""
    max_results: PositiveInt = 16384
    """Limit on results kept for polls and retries. Together they may hold 4 times --max-body-mib."""
    idle_seconds: PositiveFloat = 1800
    """Save and unload a client after this long with no request or heartbeat."""

    @property
    def names(self) -> list[str]:
        """Return all names by which clients may ask for the model."""
        return list(dict.fromkeys([self.model, split_revision(self.model)[0], *(self.alias or ())]))

    @override
    def defaults(self) -> dict[str, Any]:
        return {"api_key": os.environ.get("ISOGRAD_API_KEY") or None}

    @field_validator("api_key")
    @classmethod
    def _empty_key_is_not_given(cls, key: str | None) -> str | None:
        return key or None

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        key = self.api_key or self.defaults()["api_key"]
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            source = "api_key" if self.api_key else "ISOGRAD_API_KEY"
            yield f"{source} cannot be sent in an HTTP header: use printable ASCII, with no space at either end"
