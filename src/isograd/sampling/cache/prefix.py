"""Which slot of the KV cache holds which token. The tensors themselves are in `kv_store.py`.

A slot holds one token's keys and values in every layer, so a sequence is an array of slots, and sequences with a common
prefix name the same ones. A slot is free when neither a running request nor a remembered sequence names it.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from isograd.models.recurrence import MixerState
from isograd.sequences.keys import common_prefix, sequence_key

# Never given out. What must not be kept is written here.
SCRATCH_SLOT = 0
_FIRST_SIZE, _GROWTH = 1024, 1.5

# A hybrid's state after some token: one for each call of a mixer.
State = list[MixerState]


class Match(NamedTuple):
    """What the cache holds of a sequence.

    slots: those of its longest known prefix.
    state_length, state: for a hybrid, the longest prefix after which the state is known too, and that state.
    """

    slots: np.ndarray
    state_length: int = 0
    state: State | None = None


class _Remembered(NamedTuple):
    slots: np.ndarray
    state: State | None


class PrefixCache:
    """Sequences of different namespaces, such as versions of the weights, never match.

    capacity: the most slots. It may be raised.
    max_sequences: the most that are remembered. The one unused for longest goes first.
    size: the slots that exist so far.
    """

    def __init__(self, capacity: int, max_sequences: int) -> None:
        self.capacity, self._max_sequences = capacity, max_sequences
        self._remembered: OrderedDict[tuple[Hashable, bytes], _Remembered] = OrderedDict()
        self._sorted_keys: dict[Hashable, list[bytes]] = defaultdict(list)
        self._free: list[int] = []
        self._names = np.zeros(1, np.int32)  # [size]: how many requests and remembered sequences name each slot
        self._pins = np.zeros(1, np.int32)  # [size]: how many of those are requests
        self._pinned = 0  # slots

    @property
    def size(self) -> int:
        """With the scratch slot."""
        return len(self._names)

    @property
    def sequences(self) -> int:
        """How many are remembered."""
        return len(self._remembered)

    def match(self, namespace: Hashable, ids: np.ndarray) -> Match:
        """The most that is known of these tokens."""
        keys, key = self._sorted_keys.get(namespace, []), sequence_key(ids)
        # In sorted order, the longest common prefix is with a neighbour.
        place = bisect_left(keys, key)
        neighbours = keys[max(place - 1, 0) : place + 1]
        lengths = [common_prefix(np.frombuffer(other, ids.dtype), ids) for other in neighbours]
        length = max(lengths, default=0)
        if not length:
            return Match(np.empty(0, np.int64))
        nearest = self._use(namespace, neighbours[lengths.index(length)])
        if nearest.state is not None:
            # A state cannot be cut short as keys can, so only a sequence that is a prefix as a whole gives one.
            for other in reversed(keys[: place + 1]):
                if key.startswith(other):
                    return Match(nearest.slots[:length], len(other) // ids.itemsize, self._use(namespace, other).state)
        return Match(nearest.slots[:length])

    def remember(self, namespace: Hashable, ids: np.ndarray, slots: np.ndarray, state: State | None) -> None:
        """Keep these tokens' slots for later requests, and a hybrid's state after them."""
        if not len(ids):
            return
        keys, key = self._sorted_keys[namespace], sequence_key(ids)
        place = bisect_left(keys, key)
        # Without a state, a sequence that another one continues adds nothing.
        if place < len(keys) and (keys[place] == key if state is not None else keys[place].startswith(key)):
            self._use(namespace, keys[place])
            return
        keys.insert(place, key)
        self._remembered[namespace, key] = _Remembered(slots, state)
        self._names[slots] += 1
        if state is None and place and key.startswith(keys[place - 1]):
            self._forget(namespace, keys[place - 1])
        if len(self._remembered) > self._max_sequences:
            self._forget_oldest()

    def room_beside(self, slots: np.ndarray) -> int:
        """How many more slots could be allocated if these were pinned, were all else forgotten."""
        return self.capacity - self._pinned - int(np.count_nonzero(self._pins[slots] == 0))

    @property
    def room(self) -> int:
        """How many slots can be allocated."""
        return self.capacity - self._pinned

    def pin(self, slots: np.ndarray) -> None:
        """A running request uses these slots."""
        self._pinned += int(np.count_nonzero(self._pins[slots] == 0))
        self._pins[slots] += 1
        self._names[slots] += 1

    def unpin(self, slots: np.ndarray) -> None:
        """That request has left."""
        self._pins[slots] -= 1
        self._pinned -= int(np.count_nonzero(self._pins[slots] == 0))
        self._unname(slots)

    def allocate(self, count: int) -> np.ndarray:
        """New slots, pinned. There must be `room` for them."""
        self._grow(count - len(self._free))
        while len(self._free) < count:
            self._forget_oldest()
        first = len(self._free) - count
        slots = np.array(self._free[first:][::-1], np.int64)
        del self._free[first:]
        self.pin(slots)
        return slots

    def _grow(self, missing: int) -> None:
        if missing <= 0 or self.size > self.capacity:
            return
        size = min(max(self.size + missing, int(_GROWTH * self.size), _FIRST_SIZE), self.capacity + 1)
        self._free[:0] = reversed(range(self.size, size))
        self._names, self._pins = (np.pad(counts, (0, size - len(counts))) for counts in (self._names, self._pins))

    def _use(self, namespace: Hashable, key: bytes) -> _Remembered:
        self._remembered.move_to_end((namespace, key))
        return self._remembered[namespace, key]

    def _forget_oldest(self) -> None:
        self._forget(*next(iter(self._remembered)))

    def _forget(self, namespace: Hashable, key: bytes) -> None:
        self._unname(self._remembered.pop((namespace, key)).slots)
        keys = self._sorted_keys[namespace]
        del keys[bisect_left(keys, key)]
        if not keys:
            del self._sorted_keys[namespace]

    def _unname(self, slots: np.ndarray) -> None:
        self._names[slots] -= 1
        self._free += slots[self._names[slots] == 0][::-1].tolist()
