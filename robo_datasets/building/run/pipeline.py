"""The one Beam pipeline: a task applied to a list of small elements, each of which stands for a shard.

It is one linear chain with no output, because the Dask runner runs only a pipeline's last branch. What a task makes
reaches the driver as files.
"""

import concurrent.futures
import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from upath import UPath

from robo_datasets import files, progress
from robo_datasets.building.options import Execution
from robo_datasets.building.run import runners, workers
from robo_datasets.building.run.signals import Signals
from robo_datasets.errors import Error, SetupError, describe

# What Beam says on every run, by the logger that says it.
_HARMLESS_LOGS = {
    "root": "apitools not found",
    "apache_beam.runners.portability.fn_api_runner.fn_runner": "If direct_num_workers is not equal to 1",
    "apache_beam.runners.worker.statecache": "Creating state cache",
}
_dispatchers: dict[str, Callable[[int], None]] = {}  # By run. Beam pickles its functions even to call them here.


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
      code: Users' classes and functions that the task refers to, which workers may not be able to import.
    """
    if not elements:
        return
    files.remove_folder(work / "runs")  # This stops the workers of a driver that was killed.
    signals = Signals(str(work / "runs" / uuid.uuid4().hex))
    with _quiet_beam():
        place = runners.choose(execution)
        signals.start()
        with progress.bar(description, total=total, initial=done, unit=unit) as bar:

            def show() -> None:
                bar.update(done + signals.units_done() - bar.n)

            try:
                if isinstance(place, runners.Local):
                    failure = _run_locally(task, elements, place, signals, show, code)
                else:
                    failure = _run_on_cluster(task, elements, place, signals, show, code)
                show()
            finally:
                signals.stop()
    files.remove_folder(files.path(signals.location))
    if failure:
        raise Error(failure)


def _run_locally(
    task: workers.Task,
    elements: Sequence[Any],
    place: runners.Local,
    signals: Signals,
    show: Callable[[], None],
    code: Iterable[object],
) -> str | None:
    """Beam's threads hand elements to a pool of ours.

    Beam's own worker processes listen on every interface, hang for good when one is killed, and get their shares
    before the work starts.
    """
    count = min(place.workers, len(elements))
    job = workers.pack(task, code, same_machine=True) if place.processes else task
    pool = workers.process_pool(count) if place.processes else concurrent.futures.ThreadPoolExecutor(count)
    failures: dict[int, str] = {}

    def dispatch(number: int) -> None:
        try:
            message = pool.submit(workers.attempt, job, number, elements[number], signals).result()
        except RuntimeError:  # The pool is broken; or closed by Ctrl-C, and then nobody reads this.
            message = (
                "A worker process died: it crashed, or was killed, perhaps for want of memory. Run the same command "
                "again, with fewer --workers if memory is short: finished shards are kept."
            )
        if message:
            failures[number] = message

    def run_beam() -> None:
        import apache_beam as beam
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner  # DirectRunner would download Prism.

        # More threads than workers, so that a worker never idles while another's share is unfinished.
        threads = min(len(elements), 4 * count - 3)
        options = beam.options.pipeline_options.PipelineOptions([f"--direct_num_workers={threads}"])
        with beam.Pipeline(FnApiRunner(), options) as pipeline:
            # Grouping spreads the numbers over the threads, in half the time that `Create` takes to set that up.
            numbers = pipeline | beam.Impulse() | beam.FlatMap(_keyed, len(elements)) | beam.GroupByKey()
            _ = numbers | beam.Map(_dispatch, signals.location)

    _dispatchers[signals.location] = dispatch
    try:
        _watch(run_beam, signals, show)
    finally:
        signals.stop()
        pool.shutdown(**({"kill_workers": True} if place.processes else {}))
        del _dispatchers[signals.location]
    return failures[min(failures)] if failures else None


def _keyed(_: bytes, count: int) -> Iterable[tuple[int, None]]:
    return dict.fromkeys(range(count)).items()


def _dispatch(group: tuple[int, Any], run: str) -> None:
    if dispatch := _dispatchers.get(run):
        dispatch(group[0])


def _run_on_cluster(
    task: workers.Task,
    elements: Sequence[Any],
    place: runners.Cluster,
    signals: Signals,
    show: Callable[[], None],
    code: Iterable[object],
) -> str | None:
    import apache_beam as beam

    packed = workers.pack(task, code, same_machine=False)
    results = []

    def run_beam() -> None:
        pipeline = beam.Pipeline(place.runner, place.options)
        _ = pipeline | beam.Create(list(enumerate(elements))) | beam.Map(workers.attempt_on_cluster, packed, signals)
        results.append(pipeline.run())
        results[0].wait_until_finish()

    try:
        _watch(run_beam, signals, show)
    except Exception as error:
        reason = describe(error).strip().splitlines()[-1][:600]
        raise SetupError(
            signals.first_failure()
            or f"The Beam runner failed: {reason}. Check --beam-pipeline-options, and that every worker has this "
            "version of robo_datasets; then run the same command again: finished shards are kept."
        ) from error
    finally:
        if results and hasattr(results[0], "client"):  # The Dask runner leaves its connection open.
            results[0].client.close()
    return signals.first_failure()


def _watch(work: Callable[[], None], signals: Signals, show: Callable[[], None]) -> None:
    """Does the work in a thread, keeping this one free for the progress bar and for Ctrl-C."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def target() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=target, daemon=True).start()
    while not concurrent.futures.wait([outcome], timeout=signals.interval).done:
        show()
    outcome.result()


@contextlib.contextmanager
def _quiet_beam() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_HARMLESS_LOGS[record.name])

    loggers = [logging.getLogger(name) for name in _HARMLESS_LOGS]
    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)
