"""Reading a request's JSON so that no field is ignored: whatever a protocol does not take is refused by name."""

import json
from typing import Any, NoReturn, Self

from isograd.core.errors import InputError
from isograd.data.limits import TOO_DEEP, checked_size
from isograd.data.spelling import is_text

_KIND_NAMES = {
    str: "text",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class FieldError(InputError):
    """A field of a request that is wrong, or cannot be honoured."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field = field


class JsonObject:
    """A request, or an object inside one. A null stands for a field that is not there."""

    def __init__(self, fields: Any, path: str = "") -> None:
        if not isinstance(fields, dict):
            raise FieldError(path or "the request", "it must be an object")
        self._unread = {key: value for key, value in fields.items() if value is not None}
        self._prefix = f"{path}." if path else ""
        self._inner: list[JsonObject] = []

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """A request is held to the limits of a record."""
        try:
            fields = json.loads(body, parse_constant=_refuse_constant)
            checked_size(fields)
        except RecursionError:
            raise InputError(TOO_DEEP.replace("record", "request")) from None
        except InputError as error:
            raise InputError(str(error).replace("record", "request")) from None
        except ValueError as error:
            raise InputError(f"the request is not valid JSON: {error}") from None
        if not is_text(json.dumps(fields, ensure_ascii=False)):
            raise InputError("the request holds half of a surrogate pair, which is not text")
        return cls(fields)

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        """The field's value, which must be of this kind."""
        value = self._unread.pop(key, default)
        if kind is float and type(value) is int and abs(value) < 2**53:
            return float(value)
        if value is not None and type(value) is not kind:
            self.refuse(key, f"it must be {_KIND_NAMES[kind]}")
        return value

    def need(self, key: str, kind: type) -> Any:
        """As `take`, of a field that must be there."""
        if key not in self._unread:
            self.refuse(key, "it is missing")
        return self.take(key, kind)

    def peek(self, *keys: str) -> dict[str, Any]:
        """Those of these fields that are there, as they were sent. They are still to be read."""
        return {key: self._unread[key] for key in keys if key in self._unread}

    def holds(self, key: str, kind: type) -> bool:
        """Whether the field is there, and of this kind."""
        return type(self._unread.get(key)) is kind

    def object(self, key: str) -> "JsonObject":
        """An inner object, which is empty if the field is not there."""
        return self._track(self.take(key, dict, {}), key)

    def objects(self, key: str) -> list["JsonObject"]:
        """A list of inner objects."""
        return [self._track(item, f"{key}[{index}]") for index, item in enumerate(self.take(key, list, []))]

    def skip(self, *keys: str) -> None:
        """Accept fields that have no bearing on what is sampled."""
        for key in keys:
            self._unread.pop(key, None)

    def allow_only(self, key: str, *neutral: Any, fix: str = "Leave it out") -> None:
        """Accept a field that is not supported, at the values with which it changes nothing."""
        if key in self._unread and self._unread.pop(key) not in neutral:
            supported = f"only {' or '.join(map(json.dumps, neutral))} is" if neutral else "it is not"
            self.refuse(key, f"{supported} supported. {fix}")

    def refuse(self, key: str, cause: str) -> NoReturn:
        """Raise the `FieldError`."""
        raise FieldError(self._prefix + key[:80], cause)

    def refuse_unread(self) -> None:
        """Here and in every inner object. An empty list or object says nothing, and passes."""
        for key, value in self._unread.items():
            if value not in ([], {}):
                self.refuse(key, "this field is not supported. Leave it out")
        for inner in self._inner:
            inner.refuse_unread()

    def _track(self, fields: Any, name: str) -> "JsonObject":
        self._inner.append(JsonObject(fields, self._prefix + name))
        return self._inner[-1]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")
