"""Memory for batches: aligned, so that TensorFlow takes it without a copy, and reused, so that it stays paged in."""

import collections
import math
import weakref

import numpy as np

ALIGNMENT = 64
_SMALLEST_REUSED_BYTES = 64 << 10


def aligned(size: int) -> memoryview:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw.data[start : start + size]


def lend(memory: memoryview, free: collections.deque[memoryview]) -> np.ndarray:
    """Returns the memory as bytes. It goes back to `free` once that array and every view of it are gone."""
    array = np.frombuffer(memory, np.uint8)  # NumPy makes this array the base of all views, however indirect.
    weakref.finalize(array, free.append, memory).atexit = False
    return array


class Buffers:
    """Hands out arrays to any thread, keeping up to `spare` unused ones of each size."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._free: dict[int, collections.deque[memoryview]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or size < _SMALLEST_REUSED_BYTES:
            return np.empty(shape, dtype)
        free = self._free.setdefault(size, collections.deque(maxlen=self._spare))
        try:
            memory = free.pop()
        except IndexError:
            memory = aligned(size)
        return lend(memory, free).view(dtype).reshape(shape)
