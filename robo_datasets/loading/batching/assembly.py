"""Makes one batch from the windows drawn for it, in memory that is reused so that it stays paged in."""

import collections
import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future

import numpy as np

from robo_datasets.errors import SetupError
from robo_datasets.loading.batching.cache import ALIGNMENT, Cache
from robo_datasets.loading.table import Arrays, Table
from robo_datasets.loading.transforms import chain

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


@dataclasses.dataclass(frozen=True)
class Draw:
    """Windows that are read together."""

    epoch: int
    numbers: np.ndarray
    cache: Cache | None
    filling: tuple[Future[None], ...] = ()

    def read_into(self, table: Table, out: Arrays) -> None:
        for future in self.filling:
            with contextlib.suppress(CancelledError):
                future.exception()  # Only waits. What failed is read again, and raises, where a window needs it.
        table.read_into(self.numbers, out, self.cache.read_into if self.cache else None)


@dataclasses.dataclass(frozen=True)
class Part:
    """What one source gives to a batch."""

    table: Table
    stages: tuple[chain.Stage, ...]
    seed: int
    draws: list[Draw]
    rows: Sequence[int]  # Where its windows go in the batch.

    def read(self, buffers: Buffers) -> Arrays:
        arrays, start = self.table.empty(len(self.rows), buffers.empty), 0
        for draw in self.draws:
            stop = start + len(draw.numbers)
            draw.read_into(self.table, {name: array[start:stop] for name, array in arrays.items()})
            start = stop
        return arrays


def assemble(parts: Sequence[Part], buffers: Buffers, stopped: threading.Event) -> Arrays:
    """Reads, transforms and stacks. Transforms see a copy of their own, never a cache or an earlier batch."""
    if len(parts) == 1 and not parts[0].stages:
        return parts[0].read(buffers)
    size = sum(len(part.rows) for part in parts)
    batch: Arrays = {}
    expected = None
    for part in parts:
        arrays = part.read(buffers)
        places = [(draw.epoch, window) for draw in part.draws for window in draw.numbers.tolist()]
        for number, (row, (epoch, window)) in enumerate(zip(part.rows, places, strict=True)):
            if stopped.is_set():
                raise CancelledError
            sample = {name: array[number, ...] for name, array in arrays.items()}
            sample = chain.as_arrays(chain.apply(part.stages, sample, seed=part.seed, epoch=epoch, window=window))
            found = chain.signature(sample)
            if expected is None:
                expected = found
                batch = {name: buffers.empty((size, *shape), dtype) for name, (shape, dtype) in found.items()}
            elif found != expected:
                raise _unstackable(part.table, window, expected, found)
            for name, value in sample.items():
                batch[name][row, ...] = value
    return batch


def _unstackable(table: Table, window: int, expected: chain.Signature, found: chain.Signature) -> SetupError:
    [episode], [anchor] = table.locate(np.array([window]))
    name, (others, this) = next(iter(chain.differences(expected, found).items()))
    return SetupError(
        f"{table.dataset.name}, episode {table.dataset.episode_indices[episode]}, step {anchor}: after the transforms "
        f"{name!r} is {this}, and in another sample of the batch it is {others}. Make every sample alike."
    )
