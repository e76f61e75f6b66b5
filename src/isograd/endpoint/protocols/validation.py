"""Validate JSON requests with pydantic, so that no field is silently ignored and each error names its field."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator
from pydantic_core import from_json

from isograd.core.errors import InputError, require
from isograd.data.limits import checked_size
from isograd.runtime.files import open_text

T = TypeVar("T")
# A JSON list. Validation stops at the first wrong item, since a request may hold millions.
Items = Annotated[tuple[T, ...], Field(strict=False, fail_fast=True)]

# Our words for pydantic's types of error. The other types keep pydantic's own message.
_CAUSES = {
    "extra_forbidden": "this field is not supported. Leave it out",
    "missing": "it is missing",
    "tuple_type": "it must be a list",
}


class FieldError(InputError):
    """Reports a field of a request that is wrong or not supported. `field` is a path such as `messages[0].role`."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field = field


@contextmanager
def field_errors() -> Iterator[None]:
    """Turn pydantic's error in this block into a `FieldError` that names the first wrong field."""
    try:
        yield
    except ValidationError as failure:
        errors = failure.errors(include_input=False, include_url=False)
        # If the first wrong object also has an unsupported `type`, report that, since it explains the other errors.
        its_type = ((*errors[0]["loc"][:-1], "type"), "value_error")
        error = next((error for error in errors if (error["loc"], error["type"]) == its_type), errors[0])
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in error["loc"])
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise FieldError(path.removeprefix(".") or "the request", _CAUSES.get(error["type"], message)) from None


def parse_json(body: bytes) -> Any:
    """Parse a request's body, which has the same limits on size and depth as a record of training data."""
    try:
        sent = from_json(open_text(io.BufferedReader(io.BytesIO(body))).read(), allow_inf_nan=False)
        checked_size(sent)
    except InputError as error:
        raise InputError(str(error).replace("record", "request")) from None
    except ValueError as error:
        fix = "Send UTF-8, with no NaN, no infinity and no half of a surrogate pair"
        raise InputError(f"the request is not valid JSON: {error}. {fix}") from None
    return sent


class Fields(BaseModel):
    """Describes one JSON object of an OpenAI or Anthropic request. Types are strict, and null means absent.

    An unknown field is rejected, unless its value is an empty list or object, which asks for nothing.
    ignored: the fields that may have any value, because they cannot affect what is sampled.
    """

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, sent: Any) -> Any:
        def has_effect(name: str, value: Any) -> bool:
            if name in cls.model_fields:
                return value is not None
            return name not in cls.ignored and value not in (None, [], {})

        require(isinstance(sent, dict), "it must be an object")
        return {name: value for name, value in sent.items() if has_effect(name, value)}


def checked(is_valid: Callable[[Any], bool], cause: str) -> AfterValidator:
    """Return a field's annotation that rejects, with this cause, any value for which `is_valid` is false."""

    def check(value: Any) -> Any:
        require(is_valid(value), cause)
        return value

    return AfterValidator(check)


def only(*neutral: Any, fix: str = "Leave it out") -> AfterValidator:
    """Return the annotation of an unsupported field. It is accepted only at these values, which change nothing."""
    supported = f"only {' or '.join(map(json.dumps, neutral))} is" if neutral else "it is not"
    return checked(lambda value: value in neutral, f"{supported} supported. {fix}")


def chosen_by(key: str, models: Mapping[str, type[Fields]], otherwise: type[Fields]) -> PlainValidator:
    """Return the annotation of a union in which the value of `key` chooses the model.

    Unlike pydantic's own tagged union, it leaves the tag out of an error's path, and the tag may be absent.
    """

    def validate(sent: Any) -> Fields:
        tag = sent.get(key) if isinstance(sent, dict) else None
        return models.get(str(tag), otherwise).model_validate(sent)

    return PlainValidator(validate)
