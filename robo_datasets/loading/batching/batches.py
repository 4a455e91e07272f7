"""Shuffled, sharded and resumable batches of windows."""

import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from robo_datasets.errors import SetupError, counted
from robo_datasets.loading import order
from robo_datasets.loading.batching import fingerprint as fingerprints
from robo_datasets.loading.batching import threads
from robo_datasets.loading.batching.assembly import Buffers, assemble
from robo_datasets.loading.batching.mix import Mix
from robo_datasets.loading.batching.sources import Sources
from robo_datasets.loading.batching.streams import Lookahead, Run, Schedule, Share
from robo_datasets.loading.layout import whole_number
from robo_datasets.loading.member import Member
from robo_datasets.loading.table import Arrays
from robo_datasets.loading.windows import Windows

if TYPE_CHECKING:
    import tensorflow as tf

Shuffle = Literal["global", "block"] | None

_BUCKET_FILLERS = 4  # At least; they mostly wait for the network.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    batch_size: int
    seed: int
    epochs: int | None
    start_step: int
    rank: int
    world_size: int
    shuffle: Shuffle
    drop_remainder: bool
    workers: int
    memory_budget: int


class Batches:
    """An iterable of batches. Each iteration starts again from `start_step`, and gives the same ones.

    A batch is a flat dict of arrays, [batch, ...], which stay the caller's for as long as it holds them.
    The threads end when the iterator ends, is closed or is dropped.
    """

    def __init__(self, data: Windows | Mix, options: _Options) -> None:
        self._data, self._options = data, options
        self._steps, self._taken = _epoch_size(len(data), options)
        self._members, self._weights = _drawn(data, options)
        revisits = options.shuffle is not None or options.epochs != 1 or isinstance(data, Mix)
        self._sources = Sources(
            self._members, self._weights, options.memory_budget, in_blocks=options.shuffle == "block", cached=revisits
        )
        self._stop_step = None if options.epochs is None else options.epochs * self._steps
        if self._stop_step is not None and options.start_step > self._stop_step:
            raise SetupError(
                f"start_step={options.start_step:,} is past the {self._stop_step:,} steps of "
                f"{counted(options.epochs or 0, 'epoch')}. Raise `epochs`, or resume with the run's own options."
            )

    @property
    def steps_per_epoch(self) -> int:
        """Batches in one epoch, the same on every rank."""
        return self._steps

    @property
    def fingerprint(self) -> str:
        """A short text to save beside the step, which `rd.batches(..., fingerprint=)` checks on resuming.

        It stands for the chosen episodes and their stored bytes, the windows and goals, a mix's weights, and the
        options that decide the order. It is the same on every rank and machine, and knows nothing of transforms.
        """
        options, data = self._options, self._data
        settings: list[Any] = [
            options.batch_size,
            options.seed,
            options.world_size,
            options.shuffle,
            bool(options.drop_remainder),
        ]
        settings += sorted((number, plan.pool_rows) for number, plan in self._sources.plans.items())
        if isinstance(data, Mix):
            total = sum(data._weights)
            settings += [str(weight / total) for weight in data._weights]
        return fingerprints.take(self._members, settings)

    def __len__(self) -> int:
        if self._stop_step is None:
            raise TypeError("With epochs=None the batches never end. Give `epochs`, or use `steps_per_epoch`.")
        return self._stop_step - self._options.start_step

    def __bool__(self) -> bool:
        return self._stop_step != self._options.start_step

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._data, self._options)  # Without the caches.

    def __iter__(self) -> Generator[Arrays, None, None]:
        options, members, is_mix = self._options, self._members, isinstance(self._data, Mix)
        shares = [Share(member.count, options.rank, options.world_size) for member in members]
        run = Run(
            Schedule(self._weights, order.key("mix", options.seed, options.rank)),
            np.array([member.count for member in members], np.int64),
            np.array([len(share) for share in shares] if is_mix else [self._taken], np.int64),
            None if options.shuffle is None else [member.seed for member in members],
            options.rank,
            options.world_size,
        )
        ahead, count = Lookahead(run.at) if is_mix else Lookahead(run.at, most=self._taken), options.workers
        buffers, stopped = Buffers(spare=2 * count + 6), threading.Event()
        filler_count = count and max(count, self._sources.is_remote * _BUCKET_FILLERS)
        with threads.pool(count) as workers, threads.pool(filler_count) as fillers:
            draw = self._sources.open(shares, None if is_mix else options.epochs, fillers)
            draws = (draw(ahead.take(*span)) for span in self._spans())
            jobs: Iterator[Callable[[], Arrays]] = (
                functools.partial(assemble, each, buffers, stopped) for each in draws
            )
            try:
                if workers and self:  # Every thread reads for the first batch, before anything else takes a core.
                    ready = [
                        assemble(
                            [part for each in next(draws) for part in each.divided(count)], buffers, stopped, workers
                        )
                    ]
                    jobs = itertools.chain([ready.pop], jobs)
                    self._sources.fill(fillers)
                yield from threads.in_order(jobs, workers, ahead=count + 3)
            finally:
                stopped.set()

    def as_dataset(self) -> "tf.data.Dataset":
        """Returns the same batches as a `tf.data.Dataset`, with static shapes and a known cardinality.

        Text becomes `tf.string`. The batch dimension is unknown only if `drop_remainder=False` leaves a short batch.
        `tf.distribute` splits each batch among its replicas, and with `world_size` above 1 does not shard it again.
        """
        from robo_datasets.loading.batching import tf_bridge

        options = self._options
        return tf_bridge.as_dataset(
            self,
            Windows(self._members[0])._signature(),
            batch_size=options.batch_size if self._taken == self._steps * options.batch_size else None,
            count=None if self._stop_step is None else len(self),
            sharded=options.world_size > 1,
        )

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Yields each batch's start and stop in this rank's run."""
        first, size = self._options.start_step, self._options.batch_size
        for step in itertools.count(first) if self._stop_step is None else range(first, self._stop_step):
            epoch, number = divmod(step, self._steps)
            # Every batch leaves a window for each later one, so that a rank with one window less has no empty batch.
            start, stop = (min(each * size, self._taken - self._steps + each) for each in (number, number + 1))
            yield epoch * self._taken + start, epoch * self._taken + stop


def _epoch_size(total: int, options: _Options) -> tuple[int, int]:
    """Returns the batches in an epoch, and the windows that this rank takes in it."""
    size, ranks = options.batch_size, options.world_size
    if total < (size * ranks if options.drop_remainder else ranks):
        raise SetupError(
            f"One step takes {size * ranks:,} windows (batch_size={size:,}, world_size={ranks:,}), and there are only "
            f"{total:,}. Lower those{', or give drop_remainder=False' if total >= ranks else ''}."
        )
    if options.drop_remainder or size == 1:
        if not options.drop_remainder and total % ranks:
            warnings.warn(
                f"With batch_size=1, {ranks} ranks get equally many batches only if each epoch leaves out "
                f"{counted(total % ranks, 'window')}. Raise batch_size to get them all.",
                stacklevel=4,
            )
        return total // (size * ranks), total // (size * ranks) * size
    return -(-total // (size * ranks)), len(Share(total, options.rank, ranks))


def _drawn(data: Windows | Mix, options: _Options) -> tuple[list[Member], list[Fraction]]:
    """Returns the members that are drawn from, each with its seed, and their weights."""
    if isinstance(data, Windows):
        return [dataclasses.replace(data._member, seed=options.seed)], [Fraction(1)]
    members = []
    for number, source in enumerate(data._sources):
        if not data._weights[number]:
            continue
        if len(source) < options.world_size:
            raise SetupError(
                f"Source {number} of the mix ({source._member.dataset.name}) has {counted(len(source), 'window')}, "
                f"too few for world_size={options.world_size}. Leave it out."
            )
        members.append(dataclasses.replace(source._member, seed=order.key("source", options.seed, number)))
    return members, [weight for weight in data._weights if weight]


def batches(
    windows: Windows | Mix,
    batch_size: int,
    *,
    seed: int = 0,
    epochs: int | None = None,
    start_step: int = 0,
    rank: int = 0,
    world_size: int = 1,
    shuffle: Shuffle = "global",
    drop_remainder: bool = True,
    workers: int | None = None,
    memory_budget: float = 2 << 30,
    fingerprint: str | None = None,
) -> Batches:
    """Batches the result of `rd.windows` or `rd.mix`.

    Args:
        batch_size: Windows in one rank's batch.
        seed: Fixes the order, which is new in each epoch, and the draws of `random_map`. Give all ranks the same.
        epochs: Passes over the windows. None never ends.
        start_step: Continues exactly as after this many batches, without reading them. `workers` may change, and
            so may `memory_budget` unless the shuffle is "block".
        rank: Which of the `world_size` disjoint parts to take. All ranks get equally many batches. Without
            `drop_remainder`, one that would have nothing for its last batch moves a window there from the one before.
        shuffle: "global" permutes all the windows, whatever `workers` and `memory_budget` are. "block" shuffles within
            pools of episodes sized by `memory_budget`, and is quicker on data that does not fit it. None keeps order.
            Data that fits gets the global shuffle under "block" too. There, a mix that does not fit divides the budget
            equally among its sources.
        drop_remainder: Leaves out the windows at the end of each epoch's order that do not fill a batch on every rank.
        workers: Threads that read and transform; by default one a core, up to 8. With 0 the caller's thread does it.
        memory_budget: Bytes for decoded steps. On top come `workers + 5` batches in flight, as many again before your
            own transforms, up to 5 MiB a thread for decoding, and about 300 bytes an episode for the index.
        fingerprint: The `.fingerprint` of the run that is resumed. Other data or another order is then refused.
    """
    if not isinstance(windows, Windows | Mix):
        raise SetupError(f"rd.batches takes the result of rd.windows or rd.mix, not {type(windows).__name__}.")
    if shuffle not in ("global", "block", None):
        raise SetupError(f"shuffle={shuffle!r} is not known. Give 'global', 'block' or None.")
    if isinstance(memory_budget, float) and memory_budget.is_integer():
        memory_budget = int(memory_budget)  # As in 4e9.
    options = _Options(
        batch_size=whole_number("batch_size", batch_size, least=1),
        seed=whole_number("seed", seed, least=0),
        epochs=None if epochs is None else whole_number("epochs", epochs, least=1),
        start_step=whole_number("start_step", start_step, least=0),
        rank=whole_number("rank", rank, least=0),
        world_size=whole_number("world_size", world_size, least=1),
        shuffle=shuffle,
        drop_remainder=drop_remainder,
        workers=threads.default_count() if workers is None else whole_number("workers", workers, least=0),
        memory_budget=whole_number("memory_budget", memory_budget, least=0),
    )
    if rank >= world_size:
        raise SetupError(f"rank={rank} is outside world_size={world_size}. Ranks count from 0.")
    result = Batches(windows, options)
    if fingerprint is not None:
        fingerprints.check(fingerprint, result.fingerprint)
    return result
