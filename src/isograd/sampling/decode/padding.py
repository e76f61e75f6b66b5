"""Pad a decoding step's numbers of rows and blocks, so that few shapes occur. On a GPU each needs a CUDA graph."""

import math

# Up to this many rows or blocks, reading the weights takes most of a step, so coarse sizes cost little.
_COARSE_UP_TO = 1024
# So few spare blocks cost less than the capture of a smaller graph.
_FEW_BLOCKS = 32


class Padding:
    """Pads every count to at least `smallest`, and no further."""

    def __init__(self, smallest: int = 1) -> None:
        self._smallest = smallest

    def rows(self, count: int) -> int:
        """Return the padded number of rows. Call it whenever the batch changes."""
        return max(count, self._smallest)

    def blocks(self, kind: str, count: int) -> int:
        """Return the padded number of one kind of block."""
        return max(count, self._smallest)

    def forget(self) -> None:
        """Make later sizes independent of earlier ones. Call it when no row is left."""


class GraphPadding(Padding):
    """Pads to a few sizes. While the number of rows keeps its size, blocks keep theirs unless half would be spare."""

    def __init__(self, smallest: int = 1) -> None:
        super().__init__(smallest)
        self._rows = 0
        self._blocks: dict[str, int] = {}  # by their kind

    def rows(self, count: int) -> int:
        """Return the padded number of rows. A new one needs another graph anyway, so the blocks are fitted anew."""
        size = _round_up(super().rows(count))
        if size != self._rows:
            self._rows, self._blocks = size, {}
        return size

    def blocks(self, kind: str, count: int) -> int:
        """Return the padded number of one kind of block."""
        if not count <= self._blocks.get(kind, 0) < max(2 * count, count + _FEW_BLOCKS):
            self._blocks[kind] = _round_up(super().blocks(kind, count))
        return self._blocks[kind]

    def forget(self) -> None:
        """Make later sizes independent of earlier ones, so that a resumed run has the same shapes, and bits."""
        self._rows, self._blocks = 0, {}


def _round_up(count: int) -> int:
    """Round up to 1, 2, 4, 8, ..., 1024, and from there to 1536, 2048, 3072, 4096, ..."""
    power = 2 ** math.ceil(math.log2(count))
    between = 3 * power // 4
    return between if _COARSE_UP_TO < count <= between else power
