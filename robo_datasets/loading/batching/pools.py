"""The block shuffle: pieces of episodes are shuffled and dealt into pools, and then each pool's windows are shuffled.

A pool is read in large ranges and decoded once. The order follows from the seed and the pool's size alone, and
holding a pool in memory only makes it quicker, so any position can be reached without the ones before it.
"""

import collections
import dataclasses
import functools
from concurrent.futures import Executor, Future

import numpy as np

from robo_datasets.errors import SetupError
from robo_datasets.loading import order
from robo_datasets.loading.batching.assembly import Draw, aligned, lend
from robo_datasets.loading.batching.cache import Cache, Pieces
from robo_datasets.loading.batching.streams import Budget, Lookahead, Share

_PIECES_IN_POOL = 16  # Long episodes are cut up, so that a pool mixes at least this many stretches.


class PoolPlan:
    """The pieces, and the size of a pool: half the budget, since one pool loads while another serves."""

    def __init__(self, budget: Budget, seed: int) -> None:
        self.budget, self.seed = budget, seed
        layout, step_bytes = budget.table.layout, sum(budget.row_bytes.values())
        self.pool_rows = budget.cache_bytes // 2 // step_bytes
        span = min(layout.reach[1] - layout.reach[0] + 1, int(budget.whole_episodes.rows.max()))
        if self.pool_rows < 2 * span:
            raise SetupError(
                f"shuffle='block' needs {5 * span * step_bytes:,} bytes for windows of {budget.table.dataset.name}, "
                f"and has {budget.total:,}. Raise memory_budget, or use shuffle='global'."
            )
        piece_rows = max(self.pool_rows // _PIECES_IN_POOL, min(4 * span, self.pool_rows // 2))
        self.pieces = Pieces.cut(budget.table, (piece_rows - span) // layout.stride + 1)


class _Deal:
    """One epoch's pools, of nearly equal size."""

    def __init__(self, plan: PoolPlan, epoch: int) -> None:
        self._plan, self._epoch = plan, epoch
        self._dealt = order.shuffled(len(plan.pieces.rows), order.key("pieces", plan.seed, epoch))
        rows = plan.pieces.rows[self._dealt]
        total = int(rows.sum())
        count = -(-total // (plan.pool_rows - int(rows.max()) + 1))  # A pool's last piece may run over its part.
        pool_of = (np.cumsum(rows) - rows) // -(-total // count)
        self._edges = np.append(np.flatnonzero(np.diff(pool_of, prepend=-1)), len(rows))
        self._starts = np.append(0, np.cumsum(plan.pieces.count[self._dealt]))[self._edges]

    def pool_at(self, position: int) -> "_Pool":
        number = int(np.searchsorted(self._starts, position, "right")) - 1
        pieces = self._plan.pieces[np.sort(self._dealt[self._edges[number] : self._edges[number + 1]])]
        start, stop = self._starts[number : number + 2].tolist()
        seed, ends = order.key("pool", self._plan.seed, self._epoch, number), np.cumsum(pieces.count)

        def windows_at(positions: np.ndarray) -> np.ndarray:
            places = order.permute(positions, stop - start, seed)
            piece = np.searchsorted(ends, places, "right")
            numbers: np.ndarray = (pieces.first + pieces.count - ends)[piece] + places
            return numbers

        return _Pool(self._epoch, start, stop, pieces, Lookahead(windows_at, stop - start))


@dataclasses.dataclass
class _Pool:
    epoch: int
    start: int  # Positions in the epoch.
    stop: int
    pieces: Pieces
    order: Lookahead
    cache: Cache | None = None
    filling: tuple[Future[None], ...] = ()
    loaded_ahead: bool = False

    def holds(self, epoch: int, position: int) -> bool:
        return epoch == self.epoch and self.start <= position < self.stop


class BlockStream:
    """Gives each rank its own stretch of the pools, and loads the next pool while this one serves."""

    def __init__(self, plan: PoolPlan, share: Share, epochs: int | None, fillers: Executor | None) -> None:
        self._budget, self._share, self._epochs, self._fillers = plan.budget, share, epochs, fillers
        self._deal = functools.lru_cache(maxsize=2)(functools.partial(_Deal, plan))
        self._capacities = dict.fromkeys(plan.budget.row_bytes, plan.pool_rows)
        size = Cache.memory_bytes(plan.budget.table, self._capacities)
        self._free = collections.deque(aligned(size) for _ in range(2))
        self._pool: _Pool | None = None
        self._next: _Pool | None = None

    def take(self, epoch: int, start: int, stop: int) -> list[Draw]:
        position, stop = self._share.start + start, self._share.start + stop
        draws = []
        while position < stop:
            pool = self._enter(epoch, position)
            end = min(stop, pool.stop)
            numbers = pool.order.take(position - pool.start, end - pool.start)
            # A pool that had no head start serves at once, by small reads, so that the first batch comes quickly.
            draws.append(Draw(epoch, numbers, pool.cache, pool.filling if pool.loaded_ahead else ()))
            position = end
        if self._next and self._load(self._next):
            self._next.loaded_ahead = True
        return draws

    def _enter(self, epoch: int, position: int) -> _Pool:
        if not (self._pool and self._pool.holds(epoch, position)):
            for future in self._pool.filling if self._pool and not self._pool.loaded_ahead else ():
                future.cancel()
            expected = self._next if self._next and self._next.holds(epoch, position) else None
            self._pool, self._next = expected or self._deal(epoch).pool_at(position), None
            if self._pool.stop < self._share.start + len(self._share):
                self._next = self._deal(epoch).pool_at(self._pool.stop)
            elif epoch + 1 != self._epochs:
                self._next = self._deal(epoch + 1).pool_at(self._share.start)
        self._load(self._pool)
        return self._pool

    def _load(self, pool: _Pool) -> bool:
        """Starts loading a pool, unless it has started or batches in flight still use both halves of the memory."""
        if pool.cache or not self._free:
            return False
        memory = lend(self._free.pop(), self._free)
        pool.cache = Cache(self._budget.table, pool.pieces, self._capacities, memory)
        pool.filling = self._budget.fill(pool.cache, self._fillers)
        return True
