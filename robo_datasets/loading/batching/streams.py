"""One rank's windows of one table, in order, epoch after epoch, each with the cache that should serve it."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Protocol

import numpy as np

from robo_datasets.loading import order
from robo_datasets.loading.batching import threads
from robo_datasets.loading.batching.assembly import Draw
from robo_datasets.loading.batching.cache import Cache, Pieces, row_bytes
from robo_datasets.loading.table import Table

_ORDER_CHUNK = 4096  # Positions permuted in one go.
_LEAST_CACHED_SHARE = 1 / 8  # Caching less of a camera than this saves too little time for the memory.


@dataclasses.dataclass(frozen=True)
class Share:
    """One rank's part of an epoch. Parts differ in size by one window at most."""

    total: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return len(range(self.rank, self.total, self.world_size))

    @property
    def start(self) -> int:
        """Where this part begins when the parts lie end to end."""
        return self.rank * (self.total // self.world_size) + min(self.rank, self.total % self.world_size)


class Stream(Protocol):
    def take(self, epoch: int, start: int, stop: int) -> list[Draw]:
        """Returns these positions of the rank's share. The windows depend on no earlier call."""


class Budget:
    """How one table spends its bytes."""

    def __init__(self, table: Table, total: int) -> None:
        self.table, self.total = table, total
        self.cache_bytes = self.cached_part(total)
        self.chunk_bytes = min(total // 32, 32 << 20)
        self.row_bytes = {name: row_bytes(table, name) for name in table.layout.offsets}

    @staticmethod
    def cached_part(total: int) -> int:
        """Leaves an eighth for what is being read and decoded."""
        return total - total // 8

    @functools.cached_property
    def whole_episodes(self) -> Pieces:
        return Pieces.cut(self.table, len(self.table))

    @property
    def needed_bytes(self) -> int:
        return int(self.whole_episodes.rows.sum()) * sum(self.row_bytes.values())

    @functools.cached_property
    def cache(self) -> Cache:
        """The cache of as much as fits, smallest field first. Its memory is only touched as it fills."""
        rows, left, capacities = int(self.whole_episodes.rows.sum()), self.cache_bytes, {}
        for name, size in sorted(self.row_bytes.items(), key=lambda item: item[1]):
            if (capacity := min(rows, left // size)) >= rows * _LEAST_CACHED_SHARE:
                capacities[name] = capacity
                left -= capacity * size
        memory = np.empty(Cache.memory_bytes(self.table, capacities), np.uint8)
        return Cache(self.table, self.whole_episodes, capacities, memory)

    def fill(self, cache: Cache, fillers: Executor | None) -> tuple[Future[None], ...]:
        """Starts loading a cache in the background, where there are threads for it."""
        jobs = (functools.partial(cache.fill, chunk) for chunk in cache.chunks(self.chunk_bytes))
        return tuple(threads.in_background(job, fillers) for job in jobs) if fillers else ()


class Lookahead:
    """Slices an order that is computed from positions, working out many at once: a call costs more than a position."""

    def __init__(self, windows_at: Callable[[np.ndarray], np.ndarray], length: int) -> None:
        self._windows_at, self._length = windows_at, length
        self._first, self._numbers = 0, np.empty(0, np.int64)

    def take(self, start: int, stop: int) -> np.ndarray:
        if not self._first <= start <= stop <= self._first + len(self._numbers):
            self._first = start
            self._numbers = self._windows_at(np.arange(start, min(max(stop, start + _ORDER_CHUNK), self._length)))
        return self._numbers[start - self._first : stop - self._first]


class GlobalStream:
    """Deals one order of all the windows to the ranks in turn: a permutation, or with no seed the table's own."""

    def __init__(self, share: Share, seed: int | None, cache: Cache | None) -> None:
        self._share, self._seed, self._cache = share, seed, cache
        self._orders: dict[int, Lookahead] = {}

    def take(self, epoch: int, start: int, stop: int) -> list[Draw]:
        if epoch not in self._orders:
            self._orders = {
                epoch: Lookahead(functools.partial(_dealt, self._share, self._seed, epoch), len(self._share))
            }
        return [Draw(epoch, self._orders[epoch].take(start, stop), self._cache)]


def _dealt(share: Share, seed: int | None, epoch: int, positions: np.ndarray) -> np.ndarray:
    places = positions * share.world_size + share.rank
    return places if seed is None else order.permute(places, share.total, order.key("global", seed, epoch))
