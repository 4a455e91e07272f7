"""Runs jobs on threads and hands back their results in order."""

import collections
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from robo_datasets.errors import SetupError

T = TypeVar("T")

_NAME = "robo_datasets-loader"


def default_count() -> int:
    import loky

    return min(int(loky.cpu_count()), 8)


@contextlib.contextmanager
def pool(count: int) -> Iterator[Executor | None]:
    """Yields threads, or None for a count of 0. Leaving drops the jobs that have not begun, and waits for the rest."""
    if not count:
        yield None
        return
    executor = ThreadPoolExecutor(count, _NAME)
    # Runs once: at exit if need be, while modules still exist.
    stop = weakref.finalize(executor, _stop, executor, os.getpid())
    try:
        yield executor
    finally:
        stop()


def _stop(executor: Executor, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has none of the threads, and their locks may be held for ever.
        return
    # The garbage collector may close an abandoned iterator from one of its own threads, which cannot wait for itself.
    executor.shutdown(wait=not threading.current_thread().name.startswith(_NAME), cancel_futures=True)


def in_background(job: Callable[[], None], executor: Executor) -> Future[None]:
    """Queues a job that is dropped if Python exits first. An executor would finish its whole queue."""

    def run() -> None:
        executor.submit(int)  # Raises once Python is exiting.
        job()

    return executor.submit(run)


def in_order(jobs: Iterator[Callable[[], T]], executor: Executor | None, *, ahead: int) -> Iterator[T]:
    """Yields each job's result, or raises its error, with up to `ahead` later jobs under way."""
    if executor is None:
        yield from (job() for job in jobs)
        return
    owner, futures = os.getpid(), map(executor.submit, jobs)
    pending = collections.deque(itertools.islice(futures, ahead))
    while pending:
        pending[0].result()
        pending.extend(itertools.islice(futures, 1))
        yield pending.popleft().result()
        if os.getpid() != owner:
            raise SetupError(
                "This iterator of rd.batches began in another process, and its threads did not survive the fork. "
                "Call iter() on the batches in this process, with `start_step` to go on from where it was."
            )
