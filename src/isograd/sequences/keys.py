"""Tell whether two sequences, or their prefixes, are the same to the model. That is decided by their ids alone.

Packing, the merging of an episode's calls and the sampler's cache all share work between equal ids. So if anything else
changes what the model computes for a token, it must be written into that token's id before any of them sees it.
LongRoPE does so: it inverts the ids of a long sequence, whose rotary frequencies differ from those of a short one.
So do images: each placeholder holds its image's key, which `models/vision/features.py` explains.
"""

import numpy as np

# A prefix shorter than this share of its sequence saves less than its attention mask costs.
_WORTH_SHARING = 1 / 16


def sequence_key(ids: np.ndarray) -> bytes:
    """Return a key that is equal for equal sequences. Sorted by it, sequences with a common prefix are neighbours."""
    return ids.tobytes()


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """Return how many tokens two sequences have in common at their start."""
    length = min(len(a), len(b))
    (different,) = np.nonzero(a[:length] != b[:length])
    return int(different[0]) if len(different) else length


def shared_prefix(previous: np.ndarray, sequence: np.ndarray) -> int:
    """Return the length of the common prefix, or 0 if it is too short to be worth sharing."""
    shared = common_prefix(previous, sequence)
    return shared if shared >= _WORTH_SHARING * len(sequence) else 0
