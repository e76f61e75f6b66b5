"""Keep track of which slot of the KV cache holds which token. The tensors themselves are in `kv_store.py`.

A slot holds one token's keys and values in every layer. A sequence is an array of slots, and sequences with a common
prefix share its slots. A slot is free when neither a running request nor a cached sequence refers to it.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from isograd.models.recurrence import MixerState
from isograd.sequences.keys import common_prefix, sequence_key

# This slot is never allocated. Keys and values that must not be kept are written to it.
SCRATCH_SLOT = 0
_FIRST_SIZE, _GROWTH = 1024, 2

# A hybrid model's recurrent state after some token. It has one entry for each call of a mixer.
State = list[MixerState]


class Match(NamedTuple):
    """Describes how much of a sequence the cache holds.

    slots: the slots of the longest cached prefix.
    state_length, state: for a hybrid model, the longest prefix whose recurrent state is cached too, and that state.
    """

    slots: np.ndarray
    state_length: int = 0
    state: State | None = None


class _Entry(NamedTuple):
    slots: np.ndarray
    state: State | None


class PrefixCache:
    """Allocates slots and finds cached prefixes. Sequences match only within a namespace, such as a weight version.

    capacity: the most slots that may exist. The caller may raise it.
    max_sequences: the most sequences to cache. The least recently used one is evicted first.
    first_size: the fewest slots to make at once.
    """

    def __init__(self, capacity: int, max_sequences: int, first_size: int = 0) -> None:
        self._first_size = max(first_size, _FIRST_SIZE)
        self.capacity, self._max_sequences = capacity, max_sequences
        self._entries: OrderedDict[tuple[Hashable, bytes], _Entry] = OrderedDict()
        self._sorted_keys: dict[Hashable, list[bytes]] = defaultdict(list)
        self._free: list[int] = []  # a stack: slots are allocated from its end
        self._references = np.zeros(1, np.int32)  # for each slot, how many requests and cached sequences use it
        self._pins = np.zeros(1, np.int32)  # for each slot, how many running requests use it
        self._pinned_count = 0

    @property
    def size(self) -> int:
        """Return the number of slots that exist so far, including the scratch slot."""
        return len(self._references)

    @property
    def sequences(self) -> int:
        """Return the number of cached sequences."""
        return len(self._entries)

    def match(self, namespace: Hashable, ids: np.ndarray) -> Match:
        """Return the longest cached prefix of these tokens."""
        keys = self._sorted_keys.get(namespace, [])
        key = sequence_key(ids)
        # In sorted order, a key shares its longest prefix with one of its two neighbours.
        place = bisect_left(keys, key)
        neighbours = keys[max(place - 1, 0) : place + 1]
        lengths = [common_prefix(np.frombuffer(other, ids.dtype), ids) for other in neighbours]
        length = max(lengths, default=0)
        if not length:
            return Match(np.empty(0, np.int64))
        nearest = self._touch(namespace, neighbours[lengths.index(length)])
        slots = nearest.slots[:length]
        if nearest.state is not None:
            # A state cannot be rewound, so it must come from a cached sequence that is wholly a prefix of this one.
            for other in reversed(keys[: place + 1]):
                if key.startswith(other):
                    return Match(slots, len(other) // ids.itemsize, self._touch(namespace, other).state)
        return Match(slots)

    def insert(self, namespace: Hashable, ids: np.ndarray, slots: np.ndarray, state: State | None) -> None:
        """Cache these tokens' slots for later requests, together with a hybrid model's state after them."""
        if not len(ids):
            return
        keys, key = self._sorted_keys[namespace], sequence_key(ids)
        place = bisect_left(keys, key)
        following = keys[place] if place < len(keys) else b""
        # Without a state, a sequence adds nothing to a longer one that starts with it.
        is_covered = following.startswith(key) if state is None else following == key
        if is_covered:
            self._touch(namespace, following)
            return
        keys.insert(place, key)
        self._entries[namespace, key] = _Entry(slots, state)
        self._references[slots] += 1
        if state is None and place and key.startswith(keys[place - 1]):
            self._evict(namespace, keys[place - 1])
        if len(self._entries) > self._max_sequences:
            self._evict_oldest()

    def room_after_pinning(self, slots: np.ndarray) -> int:
        """Return what `room` would be if these slots were pinned too."""
        return self.room - self._count_unpinned(slots)

    @property
    def room(self) -> int:
        """Return how many slots can be allocated, if need be by evicting every cached sequence."""
        return self.capacity - self._pinned_count

    def pin(self, slots: np.ndarray) -> None:
        """Protect slots from eviction while a running request uses them."""
        self._pinned_count += self._count_unpinned(slots)
        self._pins[slots] += 1
        self._references[slots] += 1

    def unpin(self, slots: np.ndarray) -> None:
        """Undo `pin`, when the request has stopped running."""
        self._pins[slots] -= 1
        self._pinned_count -= self._count_unpinned(slots)
        self._dereference(slots)

    def allocate(self, count: int) -> np.ndarray:
        """Return new slots, which are pinned. There must be `room` for them."""
        self._grow(count - len(self._free))
        while len(self._free) < count:
            self._evict_oldest()
        slots = np.array([self._free.pop() for _ in range(count)], np.int64)
        self.pin(slots)
        return slots

    def _count_unpinned(self, slots: np.ndarray) -> int:
        return int(np.count_nonzero(self._pins[slots] == 0))

    def _grow(self, missing: int) -> None:
        if missing <= 0 or self.size > self.capacity:
            return
        wanted = max(self.size + missing, _GROWTH * self.size, self._first_size)
        size = min(wanted, self.capacity + 1)  # the scratch slot does not count towards the capacity
        self._free[:0] = reversed(range(self.size, size))
        self._pins = np.pad(self._pins, (0, size - self.size))
        self._references = np.pad(self._references, (0, size - self.size))

    def _touch(self, namespace: Hashable, key: bytes) -> _Entry:
        self._entries.move_to_end((namespace, key))
        return self._entries[namespace, key]

    def _evict_oldest(self) -> None:
        self._evict(*next(iter(self._entries)))

    def _evict(self, namespace: Hashable, key: bytes) -> None:
        self._dereference(self._entries.pop((namespace, key)).slots)
        keys = self._sorted_keys[namespace]
        del keys[bisect_left(keys, key)]
        if not keys:
            del self._sorted_keys[namespace]

    def _dereference(self, slots: np.ndarray) -> None:
        self._references[slots] -= 1
        unused = slots[self._references[slots] == 0]
        self._free += unused[::-1].tolist()
