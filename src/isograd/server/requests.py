"""The JSON requests of both clients. A field that is not listed is refused, so that none is silently ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    ValidationError,
)

from isograd.config.options.training import Fraction
from isograd.core.errors import InputError

T = TypeVar("T", bound=BaseModel)
Name = Annotated[str, Field(max_length=200)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[int, Field(gt=0, lt=2**33)]


def parse(kind: type[T], body: bytes) -> T:
    """Validate a JSON body. The error names the first field that is wrong."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
        place = ".".join(str(part)[:80] for part in error["loc"]) or "the request"
        cause = error["msg"]
        if error["type"] == "extra_forbidden":
            cause = "this server does not support that option"
        raise InputError(f"{place}: {cause}") from None


class Address(BaseModel):
    """Whose request it is. Read first, so that whatever else is wrong with it can fail that client's step."""

    model_config = ConfigDict(protected_namespaces=())
    model_id: Name
    seq_id: Count | None = None


class Strict(BaseModel):
    """A request, or part of one, with no unknown field and no NaN or infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
    type: str | None = None


class ModelRequest(Strict):
    """A request to one model. Clients number these from 1."""

    model_id: Name
    seq_id: Count | None = None


class Heartbeat(BaseModel):
    """The SDK sends one every 10 seconds."""

    session_id: Name


class Finish(BaseModel):
    """Ends a session. The reason's `type` is success, errored or interrupted."""

    reason: dict[str, Any] | None = None

    @property
    def was_interrupted(self) -> bool:
        """Whether the client's user has stopped it, with Ctrl-C say."""
        return (self.reason or {}).get("type") == "interrupted"


class Poll(BaseModel):
    """Names a queued request, to fetch its result or to cancel it."""

    request_id: Name


class OptimizerConfig(Strict):
    """AdamW is the only optimiser."""

    type: Literal["adamw"] = "adamw"


class Lora(Strict):
    """The adapter that a client asks for. Rank 0 is full fine-tuning."""

    rank: Count = 32
    seed: Count | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    # xorl-client's
    alpha: PositiveFloat | None = None
    dropout: float = 0.0
    target_modules: list[Name] | None = Field(None, max_length=1000)


class Creation(Strict):
    """Tinker names a new model by session and number; xorl-client picks its own id."""

    session_id: Name | None = None
    model_seq_id: Count | None = None
    model_id: Name | None = None
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = None
    optimizer_config: OptimizerConfig | None = None

    @property
    def id(self) -> str:
        """The id that the model will have."""
        return f"{self.session_id}:train:{self.model_seq_id}" if self.tinker else self.model_id or "default"

    @property
    def tinker(self) -> bool:
        """Whether the Tinker SDK sent it, and not xorl-client."""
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
    """Sent with every step. The defaults are Tinker's, and a `grad_clip_norm` of 0 never clips."""

    type: Literal["adamw"] | None = None
    learning_rate: NonNegativeFloat = 1e-4
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: float = Field(default=1e-12, ge=1e-30)  # at 0, a weight with no gradient would become 0 / 0
    weight_decay: NonNegativeFloat = 0.0
    grad_clip_norm: NonNegativeFloat = 0.0


class OptimStep(ModelRequest):
    """Ends a step."""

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
    """Part of a prompt. Only text is served."""

    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[StrictInt]


class ModelInput(Strict):
    """A prompt, in either client's form."""

    chunks: list[Chunk] = []
    input_ids: list[StrictInt] = []

    @property
    def ids(self) -> list[int]:
        """All of its token ids."""
        return self.input_ids + [token for chunk in self.chunks for token in chunk.tokens]


class SamplingParams(Strict):
    """No `stop` means the model's end-of-sequence tokens, and an empty list means none."""

    max_tokens: PositiveInt | None = None
    seed: int | None = None
    stop: Name | Annotated[list[Name], Field(max_length=64)] | Annotated[list[int], Field(max_length=1024)] | None = (
        None
    )
    temperature: NonNegativeFloat = 1.0
    top_k: int = -1
    top_p: float = 1.0


class SampleAddress(BaseModel):
    """As much of a sampling request as its acknowledgement needs."""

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
    """A batch and its loss, as xorl-client sends them."""

    data: list[Any]
    loss_fn: Name = "cross_entropy"
    loss_fn_params: dict[Name, Any] | None = Field(
        None, validation_alias=AliasChoices("loss_fn_params", "loss_fn_config")
    )


class XorlForward(ModelRequest):
    """xorl-client's `forward` or `forward_backward`."""

    call: XorlInput = Field(validation_alias=AliasChoices("forward_backward_input", "forward_input"))
