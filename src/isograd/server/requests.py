"""Describe the JSON requests of the Tinker SDK and xorl-client. An unknown field is rejected, never ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, StrictInt

from isograd.config.options.training import Fraction
from isograd.endpoint.protocols.validation import field_errors

T = TypeVar("T", bound=BaseModel)
Name = Annotated[str, Field(max_length=200)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[int, Field(gt=0, lt=2**33)]
StopStrings = Annotated[list[Name], Field(max_length=64)]
StopTokens = Annotated[list[int], Field(max_length=1024)]


def parse(kind: type[T], body: bytes) -> T:
    """Validate a JSON body against this model. An error names the first field that is wrong."""
    with field_errors():
        return kind.model_validate_json(body)


class Address(BaseModel):
    """Names a request's model and number. It is read first, so that any other fault can fail that client's step."""

    model_config = ConfigDict(protected_namespaces=())
    model_id: Name
    seq_id: Count | None = None


class Strict(BaseModel):
    """Describes a request, or a part of one, that may have no unknown field and no NaN or infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
    type: str | None = None


class ModelRequest(Address, Strict):
    """Describes a request to one model. Clients number these requests from 1."""


class Heartbeat(BaseModel):
    """Shows that a session is alive. The SDK sends one every 10 seconds."""

    session_id: Name


class Finish(BaseModel):
    """Ends a session. The reason's `type` is success, errored or interrupted."""

    reason: dict[str, Any] | None = None

    @property
    def was_interrupted(self) -> bool:
        """Return whether the client's user stopped the session, for example with Ctrl-C."""
        return (self.reason or {}).get("type") == "interrupted"


class Poll(BaseModel):
    """Names a queued request, to fetch its result or to cancel it."""

    request_id: Name


class OptimizerConfig(Strict):
    """Chooses the optimiser, which must be AdamW."""

    type: Literal["adamw"] = "adamw"


class Lora(Strict):
    """Describes the adapter that a client asks for. Rank 0 means full fine-tuning."""

    rank: Count = 32
    seed: Count | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    # Only xorl-client sends the rest.
    alpha: PositiveFloat | None = None
    dropout: float = 0.0
    target_modules: list[Name] | None = Field(None, max_length=1000)


class Creation(Strict):
    """Asks for a new model. Tinker names it by session and number, while xorl-client picks its own id."""

    session_id: Name | None = None
    model_seq_id: Count | None = None
    model_id: Name | None = None
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = None
    optimizer_config: OptimizerConfig | None = None

    @property
    def id(self) -> str:
        """Return the id that the model will have."""
        if self.tinker:
            return f"{self.session_id}:train:{self.model_seq_id}"
        return self.model_id or "default"

    @property
    def tinker(self) -> bool:
        """Return whether the request came from the Tinker SDK rather than from xorl-client."""
        return self.model_seq_id is not None


class CreateModel(Creation):
    """Asks for a model that starts as the base model."""

    base_model: str
    lora_config: Lora | None = None


class LoadWeights(Creation):
    """Asks for a model from a checkpoint, with or without its optimiser state."""

    path: str
    optimizer: bool = False
    seq_id: Count | None = None


class AdamParams(Strict):
    """Holds the settings of one optimiser step. The defaults are Tinker's, and a `grad_clip_norm` of 0 never clips."""

    type: Literal["adamw"] | None = None
    learning_rate: NonNegativeFloat = 1e-4
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: float = Field(default=1e-12, ge=1e-30)  # at 0, a weight with no gradient would become 0 / 0
    weight_decay: NonNegativeFloat = 0.0
    grad_clip_norm: NonNegativeFloat = 0.0


class OptimStep(ModelRequest):
    """Asks for an optimiser step with the gradient that has accumulated."""

    adam_params: AdamParams = Field(validation_alias=AliasChoices("adam_params", "optimizer_params", "optim_params"))


class Save(ModelRequest):
    """Asks for a checkpoint of any kind. `path` is a bare name."""

    path: str | None = Field(None, validation_alias=AliasChoices("path", "name"))
    ttl_seconds: Seconds | None = None
    overwrite: bool = False
    user_metadata: dict[Name, Annotated[str, Field(max_length=4096)]] | None = Field(default=None, max_length=100)
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class Expiry(Strict):
    """Sets a checkpoint's time to live. None keeps it for ever."""

    ttl_seconds: Seconds | None = None


class CheckpointQuery(Strict):
    """Names a model's checkpoints, or one of them."""

    model_id: Name = "default"
    checkpoint_id: str = ""
    path: str = Field("", validation_alias=AliasChoices("tinker_path", "xorl_path"))


class CreateSampler(Strict):
    """Asks for a sampler of the base model or of a checkpoint."""

    session_id: Name
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


class Chunk(Strict):
    """Holds part of a prompt. Only text tokens are supported."""

    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[StrictInt]


class ModelInput(Strict):
    """Holds a prompt, as Tinker's chunks or as xorl-client's token ids."""

    chunks: list[Chunk] = []
    input_ids: list[StrictInt] = []

    @property
    def ids(self) -> list[int]:
        """Return all the token ids of the prompt."""
        return self.input_ids + [token for chunk in self.chunks for token in chunk.tokens]


class SamplingParams(Strict):
    """Says how to sample. Without `stop`, the end-of-sequence tokens stop a sample. With an empty list, none does."""

    max_tokens: PositiveInt | None = None
    seed: int | None = None
    stop: Name | StopStrings | StopTokens | None = None
    temperature: NonNegativeFloat = 1.0
    top_k: int = -1
    top_p: float = 1.0


class SampleAddress(BaseModel):
    """Holds the fields of a sampling request that are needed to acknowledge it."""

    sampling_session_id: Name
    seq_id: Count | None = None
    num_samples: int = Field(1, gt=0, le=4096)


class SampleRequest(SampleAddress, Strict):
    """Asks for `num_samples` completions of one prompt."""

    prompt: ModelInput
    sampling_params: SamplingParams
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: PositiveInt | None = None
    # The SDK sends these with every request.
    topk_prompt_logprobs: Literal[0] = 0
    topk_sample_logprobs: Literal[0] = 0
    prompt_alt_tokens_k: Literal[0] = 0
    record_stability_info: bool | None = None


class XorlInput(Strict):
    """Holds a batch and its loss, as xorl-client sends them."""

    data: list[Any]
    loss_fn: Name = "cross_entropy"
    loss_fn_params: dict[Name, Any] | None = Field(
        None, validation_alias=AliasChoices("loss_fn_params", "loss_fn_config")
    )


class XorlForward(ModelRequest):
    """Asks for xorl-client's `forward` or `forward_backward`."""

    call: XorlInput = Field(validation_alias=AliasChoices("forward_backward_input", "forward_input"))
