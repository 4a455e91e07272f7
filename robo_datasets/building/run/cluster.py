"""Runs a task on a Beam runner.

The pipeline is one linear chain with no output, because the Dask runner runs only a pipeline's last branch. Its
graph holds only the elements' numbers and a digest: they and the task reach the workers through the work folder.
"""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib
import logging
import os
import pickle
import re
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from upath import UPath

from robo_datasets import files, retries
from robo_datasets.building.run import workers
from robo_datasets.building.run.workers import GO_ON, Signals
from robo_datasets.errors import Error, SetupError, describe, import_extra
from robo_datasets.options import Execution

_Place = tuple[int, int, str]  # The start, the stop and the SHA-256 of a part of the job's file.
_RAISED = re.compile(r"\[robo_datasets:((?:[0-9a-f]{2})+)\]")
_SETTINGS = (
    *("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_ENDPOINT_URL"),
    "GOOGLE_APPLICATION_CREDENTIALS",
)


def option_values(execution: Execution) -> dict[str, Any]:
    """Returns the user's Beam options by name, `runner` always among them, without importing Beam."""
    given = execution.beam_options
    if isinstance(given, str | None):
        values = {key: value for key, _, value in (flag[2:].partition("=") for flag in _flags(given))}
    else:
        values = given.get_all_options(drop_default=True, retain_unknown_options=True)
    return values | {"runner": execution.beam_runner or values.get("runner") or ""}


def runner_kind(runner: Any) -> str:
    """Returns "dask" for any spelling of that runner, or for an object of it."""
    return (runner if isinstance(runner, str) else type(runner).__name__).split(".")[-1].lower().removesuffix("runner")


def _flags(text: str | None) -> list[str]:
    return [f"--{option.strip().removeprefix('--')}" for option in (text or "").split(",") if option.strip()]


def pipeline_of(execution: Execution) -> Any:
    """Returns an empty Beam pipeline with the user's runner and options."""
    beam = import_beam()
    given, runner = execution.beam_options, option_values(execution)["runner"]
    options = beam.options.pipeline_options.PipelineOptions(_flags(given)) if isinstance(given, str | None) else given
    if runner_kind(runner) == "dask":
        import_extra("distributed", extra="dask")
        from apache_beam.runners.dask.dask_runner import DaskOptions, DaskRunner

        view = options.view_as(DaskOptions)
        if not (view.partition_size or view.npartitions):
            view.partition_size = 1  # Otherwise 128 shards make one task, and one worker gets them all.
        runner = DaskRunner() if isinstance(runner, str) else runner
    try:
        return beam.Pipeline(runner, options)
    except (ValueError, ImportError) as error:
        raise _runner_failure(error) from error


def _runner_failure(error: BaseException) -> SetupError:
    if raised := _RAISED.search(str(error)):
        return SetupError(bytes.fromhex(raised[1]).decode())
    reason = describe(error).strip().splitlines()[-1][:600].rstrip(".")
    return SetupError(f"The Beam runner failed: {reason}. Check --beam-pipeline-options, then {GO_ON}")


def import_beam() -> Any:
    for name in ("root", "apache_beam.runners.worker.statecache"):
        logging.getLogger(name).addFilter(_is_news)
    return importlib.import_module("apache_beam")


def _is_news(record: logging.LogRecord) -> bool:
    """Drops what Beam says on every run, and its traceback around a message that the user is about to get."""
    is_usual = str(record.msg).startswith(("apitools not found", "Creating state cache"))
    return not is_usual and not _RAISED.search(f"{record.msg}{record.args}")


def in_thread(work: Callable[[], None]) -> concurrent.futures.Future[None]:
    """Leaves the caller's thread free for the progress bar and for Ctrl-C, after which nobody waits for this one."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def target() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=target, daemon=True).start()
    return outcome


def run(
    task: workers.Task,
    elements: Sequence[Any],
    code: Iterable[object],
    work: UPath,
    execution: Execution,
    wait: Callable[..., None],
) -> None:
    """Runs the job, with `wait` showing its progress, and raises its first fault."""
    pipeline = pipeline_of(execution)
    files.remove_folder(work / "runs")  # This stops the workers of a driver that was killed.
    signals = Signals(work / "runs" / uuid.uuid4().hex)

    def run_beam(job: dict[str, Any]) -> None:
        beam = import_beam()
        _ = pipeline | beam.Create(range(len(elements))) | beam.Map(_guarded(job))
        result = pipeline.run()
        try:
            result.wait_until_finish()
        finally:
            if hasattr(result, "client"):  # The Dask runner leaves its connection open.
                result.client.close()

    signals.start()
    try:
        outcome = in_thread(functools.partial(run_beam, _write_job(task, elements, code, signals)))
        wait(outcome, signals)
    finally:
        signals.stop()
    failed = [int(name[6:]) for name in files.sizes(signals.folder) if name.startswith("error-")]
    failure = failed and files.read(signals.folder / f"error-{min(failed)}").decode()
    files.remove_folder(signals.folder)
    if failure:
        raise Error(failure)
    if error := outcome.exception():
        raise _runner_failure(error) from error


def _write_job(task: workers.Task, elements: Sequence[Any], code: Iterable[object], signals: Signals) -> dict[str, Any]:
    """Writes the elements, then the task with their places, to one file. Returns the little that the graph holds."""
    import cloudpickle

    with files.staged(signals.folder / "job") as temporary, temporary.open("wb") as stream:

        def put(content: bytes) -> _Place:
            stream.write(content)
            return stream.tell() - len(content), stream.tell(), hashlib.sha256(content).hexdigest()

        places = [put(cloudpickle.dumps(element)) for element in elements]
        head = put(workers.pack((task, places), code, same_machine=False))
    return {"folder": str(signals.folder), "head": head, "settings": [name for name in _SETTINGS if os.getenv(name)]}


def _guarded(job: dict[str, Any]) -> Callable[[int], None]:
    """Returns the function in the graph. It is pickled whole, and trusts no code of the worker's before the check."""

    def release() -> str:
        import robo_datasets

        if not hasattr(robo_datasets, "_release"):  # Once in a process: an upgrade on disk does not change what runs.
            sources = Path(robo_datasets.__file__).parent.rglob("*.py")
            code = hashlib.sha256(b"\0".join(sorted(file.read_bytes().replace(b"\r", b"") for file in sources)))
            vars(robo_datasets)["_release"] = f"{robo_datasets.__version__} ({code.hexdigest()[:8]})"
        return f"robo_datasets {vars(robo_datasets)['_release']} on Python {sys.version_info[0]}.{sys.version_info[1]}"

    wanted = release()

    def convert(number: int) -> None:
        try:
            found = release()
        except ImportError as error:
            found = f"no robo_datasets that it can import ({error})"
        if found == wanted:
            message = importlib.import_module("robo_datasets.building.run.cluster").attempt(number, **job)
        else:
            message = (
                f"The worker {socket.gethostname()} has {found}, but this build runs {wanted}. Install the same on "
                f"every worker and restart them, then {GO_ON}"
            )
        if message:  # Each runner wraps and escapes an exception's text in its own way, so it is there twice.
            raise RuntimeError(f"{message} [robo_datasets:{message.encode(errors='backslashreplace').hex()}]")

    return convert


def attempt(number: int, *, folder: str, head: _Place, settings: list[str]) -> str | None:
    """Runs one element on a worker. A fault of the data is left as a file, and stops the job.

    Returns the message of a fault for the runner to see: one that another try or another worker may not have, or one
    that cannot be left as a file.
    """

    def read(start: int, stop: int, digest: str) -> bytes:
        content = files.read(signals.folder / "job", start, stop)
        if hashlib.sha256(content).hexdigest() != digest:  # Others may be able to write to the data folder.
            raise SetupError(f"{folder}/job was changed after the build wrote it, so it was not run. Run it again.")
        return content

    def convert(_: None, tick: workers.Tick) -> None:
        task, places = workers.unpack(signals, lambda: read(*head))
        task(pickle.loads(read(*places[number])), tick)

    try:
        signals = Signals(files.path(folder))
        workers.attempt(convert, number, None, signals)
    except Exception as error:
        message = workers.explain(error)
        if retries.is_refusal(error):
            lacking = " or ".join(name for name in settings if not os.getenv(name))
            message += (
                f" This happened on the worker {socket.gethostname()}"
                + (f", which has no {lacking}, unlike the machine that started the build" if lacking else "")
                + ". Keys and tokens never travel with a job: set them where each worker starts."
            )
        if not retries.is_passing(error):
            with contextlib.suppress(Exception):
                files.write(signals.folder / f"error-{number}", message.encode(errors="backslashreplace"))
                signals.stop()
                return None
        return message
    return None
