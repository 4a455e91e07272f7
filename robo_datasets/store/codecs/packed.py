"""Encoded frames that stay in the buffer they were read into: an object for each costs a tenth of their decoding."""

import dataclasses
from collections.abc import Sequence

import numpy as np

# A block is a tag, the frame's length in 7-bit groups, and the frame. The smallest blocks with 2, 3, 4 and 5 groups:
_LONGER_FROM = np.array([(1 << 7 * groups) + groups + 2 for groups in range(1, 5)])


@dataclasses.dataclass(frozen=True)
class Packed:
    data: bytes
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of_blocks(cls, data: bytes, sizes: Sequence[int]) -> "Packed":
        """Finds the frames in a camera's blocks, which lie end to end and have these sizes."""
        whole = np.array(sizes, np.int64)
        stops = whole.cumsum()
        return cls(data, stops - whole + _LONGER_FROM.searchsorted(whole, "right") + 2, stops)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.starts.item(number) : self.stops.item(number)]

    def peek(self, positions: np.ndarray, layout: np.dtype) -> np.ndarray:
        """Reads a value at each position. Where one would not fit, the result means nothing."""
        data = self.data.ljust(layout.itemsize)
        everywhere: np.ndarray = np.ndarray(len(data) - layout.itemsize + 1, layout, data, strides=(1,))
        return everywhere[np.minimum(np.maximum(positions, 0), len(everywhere) - 1)]
