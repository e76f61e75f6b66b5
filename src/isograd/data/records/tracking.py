"""Track which keys of a record are used. Formats read records only through this, so no key is dropped unnoticed."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from isograd.core.errors import require
from isograd.data.spelling import normal_name, normal_path
from isograd.images.image import Image

_EMPTY_TEXTS = ("", "[]", "{}")  # how a table's cell holds an empty value


def is_filled(value: Any) -> bool:
    """Return False for null and for an empty text, list or object, all of which stand for a missing key."""
    if isinstance(value, str):
        return value not in _EMPTY_TEXTS
    if isinstance(value, (list, dict)):
        return bool(value)
    return value is not None


def how_to_ignore(*keys: str) -> str:
    """Return the sentence that ends an error by saying how to go on without the given keys."""
    words = " ".join(shlex.quote(key[:80]) for key in keys)
    return f"To go on without {'it' if len(keys) == 1 else 'these keys'}, add --ignore-keys {words}"


class IgnoredKeys:
    """Holds the keys or paths, such as messages.name, of --ignore-keys. No record has had the `unmatched` ones yet."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = frozenset(map(normal_path, names))
        self.unmatched = set(self._names)

    def __bool__(self) -> bool:
        return bool(self._names)

    def match(self, *paths: str) -> bool:
        """Return whether --ignore-keys names any of the given paths, and note the names that matched."""
        if not self._names:
            return False
        named = self._names.intersection(map(normal_path, paths))
        self.unmatched -= named
        return bool(named)


class TrackedFields:
    """Wraps a record, or an object inside one. Every key that is not taken counts as unused.

    taken: the keys that have been used.
    notices: what else the user should hear about the record, each worded to follow "3 of 10 records".
    faults: the reasons why the record cannot be trained on as it is meant, each with its fix.
    read_image: returns the image that a value gives. It is None if the model reads no images.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        ignored: IgnoredKeys | None = None,
        path: str = "",
        read_image: Callable[[Any], Image] | None = None,
    ) -> None:
        self.read_image = read_image
        self.taken: set[str] = set()
        self.notices: list[str] = []
        self.faults: list[str] = []
        self._values = values
        self._ignored = IgnoredKeys() if ignored is None else ignored
        self.ignores_any = bool(self._ignored)
        self._path = path
        self._inner: list[TrackedFields] = []

    def is_ignored(self, name: str, key: object) -> bool:
        """Return whether --ignore-keys names `key` of the object that the record holds under `name`."""
        return self._ignored.match(str(key), f"{self._path}{name}.{key}")

    def without_ignored(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the object under `name`, without the keys that --ignore-keys names."""
        return {key: value for key, value in values.items() if not self.is_ignored(name, key)}

    def has(self, key: str) -> bool:
        """Return whether there is such a key, even if its value is None."""
        return key in self._values

    def peek(self, key: str) -> Any:
        """Return a key's value, or None, without counting the key as used."""
        return self._values.get(key)

    def take(self, key: str) -> Any:
        """Return a key's value, or None, and count the key as used. The caller must use the whole value."""
        self.taken.add(key)
        return self._values.get(key)

    def take_first(self, *keys: str) -> Any:
        """Take the first of the given keys that has a value, or return None. The other keys stay unused."""
        for key in keys:
            if key in self._values and is_filled(self._values[key]):
                return self.take(key)
        return None

    def inner(self, name: str, values: Mapping[str, Any]) -> "TrackedFields":
        """Start to track an object inside a value that was taken. `name` is its path, such as messages.content."""
        normal = {normal_name(key): value for key, value in values.items()}
        require(len(normal) == len(values), f"two of its keys mean the same: {', '.join(map(str, values))}. Remove one")
        inner = TrackedFields(normal, self._ignored, f"{self._path}{name}.", self.read_image)
        inner.notices, inner.faults = self.notices, self.faults
        self._inner.append(inner)
        return inner

    def unused_inside(self) -> dict[str, Any]:
        """Map the path of each unused key of the inner objects, at any depth, to its value."""
        unused = {}
        for inner in self._inner:
            for key, value in inner._values.items():
                if key not in inner.taken and is_filled(value):
                    unused[inner._path + key] = value
            unused |= inner.unused_inside()
        return unused
