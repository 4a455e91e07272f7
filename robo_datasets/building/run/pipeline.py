"""Applies a task to a list of small elements, each of which stands for a shard: here, or on a Beam runner.

A task returns nothing. What it makes reaches the driver as files.
"""

import concurrent.futures
import functools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from upath import UPath

from robo_datasets import files, progress, scratch
from robo_datasets.building.options import Execution
from robo_datasets.building.run import cluster, workers
from robo_datasets.building.run.workers import Signals
from robo_datasets.errors import Error, SetupError, unknown

_LOCAL_RUNNERS = ("", "direct", "switchingdirect", "fnapi")
_MODES = ("in_memory", "multi_threading", "multi_processing")
_THREADS_UP_TO = 4  # Beyond this many workers the interpreter's lock, not the codecs, would set the pace.


def run(
    task: workers.Task,
    elements: Sequence[Any],
    *,
    work: UPath,
    execution: Execution,
    description: str,
    total: int,
    done: int = 0,
    unit: str = "episodes",
    code: Iterable[object] = (),
) -> None:
    """Calls `task(element, tick)` for every element, perhaps more than once, and raises the first fault as `Error`.

    Args:
      work: A folder that the workers can reach, and that no other run is using.
      total: The units of progress in the whole job, of which `done` were finished by an earlier run.
      code: Users' classes and callables that the task refers to, which workers may not be able to import.
    """
    if not elements:
        return
    values = cluster.option_values(execution)
    with progress.bar(description, total=total, initial=done, unit=unit) as bar:

        def wait(jobs: Iterable[concurrent.futures.Future[Any]], signals: Signals) -> None:
            while concurrent.futures.wait(jobs, timeout=signals.interval_s).not_done:
                bar.update(max(done + signals.units_done() - bar.n, 0))

        if cluster.runner_kind(values["runner"]) not in _LOCAL_RUNNERS:
            cluster.run(task, elements, code, work, execution, wait)
        else:
            # Processes take seconds to start, which a few elements do not repay, unless an earlier run crashed on them.
            isolate = execution.isolate and (len(elements) > _THREADS_UP_TO or done > 0)
            count, processes = _local_workers(values, execution.workers, len(elements), isolate=isolate)
            job = workers.pack(task, code, same_machine=True) if processes else task
            _run_locally(
                job, elements, count, work if files.is_local(work) else files.path(tempfile.gettempdir()), wait
            )
        bar.update(total - bar.n)


def _local_workers(values: dict[str, Any], asked: int | None, elements: int, *, isolate: bool) -> tuple[int, bool]:
    """Returns how many workers to start, and whether they are processes."""
    if "dask_client_address" in values or values.get("address"):
        raise SetupError("dask_client_address has no effect without its runner. Add runner=DaskRunner.")
    mode, count = values.get("direct_running_mode"), str(values.get("direct_num_workers", 0))
    if mode not in (None, *_MODES):
        raise unknown("direct_running_mode", str(mode), _MODES)
    if not count.isdecimal():
        raise SetupError(f"direct_num_workers is {count!r}. Give a whole number.")
    import loky

    chosen = min(asked or int(count) or loky.cpu_count(), elements)
    return chosen, (isolate or chosen > _THREADS_UP_TO) if mode is None else mode == "multi_processing"


def _run_locally(
    job: workers.Task | bytes, elements: Sequence[Any], count: int, folder: UPath, wait: Callable[..., None]
) -> None:
    """Uses a pool of ours, of processes if the task is pickled.

    Beam's local runners take longer to start than a small build does. Their worker processes listen on every
    interface, hang for good when one is killed, and get their shares before the work starts.
    """
    with scratch.partial(str(folder)) as place:
        signals = Signals(files.path(place))
        signals.start()
        processes = isinstance(job, bytes)
        pool = workers.process_pool(count) if processes else concurrent.futures.ThreadPoolExecutor(count)
        try:
            outcomes = [pool.submit(_attempt, job, *numbered, signals) for numbered in enumerate(elements)]
            wait(outcomes, signals)
            failures = [message for outcome in outcomes if (message := outcome.result())]
        except concurrent.futures.BrokenExecutor as error:
            raise SetupError(
                "A worker process died: it crashed, or was killed, perhaps for want of memory. Run the same command "
                "again, with fewer --workers if memory is short: finished shards are kept."
            ) from error
        finally:
            signals.stop()
            pool.shutdown(**{"kill_workers" if processes else "cancel_futures": True})
    if failures:
        raise Error(failures[0])


def _attempt(job: workers.Task | bytes, number: int, element: Any, signals: Signals) -> str | None:
    """On a fault, stops the run and returns the message."""
    try:
        task = workers.unpack(str(signals.folder), functools.partial(bytes, job)) if isinstance(job, bytes) else job
        workers.attempt(task, number, element, signals)
    except Exception as error:
        signals.stop()
        return workers.explain(error)
    return None
