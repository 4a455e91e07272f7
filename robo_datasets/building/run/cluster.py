"""Runs a task on a Beam runner.

The pipeline is one linear chain with no output, because the Dask runner runs only a pipeline's last branch.
"""

import concurrent.futures
import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from upath import UPath

from robo_datasets import files
from robo_datasets.building.options import Execution
from robo_datasets.building.run import workers
from robo_datasets.building.run.workers import Signals
from robo_datasets.errors import Error, SetupError, describe, import_extra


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
    logging.getLogger().addFilter(_is_news)
    import apache_beam as beam

    given, runner = execution.beam_options, option_values(execution)["runner"]
    options = beam.options.pipeline_options.PipelineOptions(_flags(given)) if isinstance(given, str | None) else given
    if runner_kind(runner) == "dask":
        import_extra("distributed", extra="dask")
        from apache_beam.runners.dask.dask_runner import DaskOptions, DaskRunner

        view = options.view_as(DaskOptions)
        if not (view.partition_size or view.npartitions):
            view.partition_size = 1  # Otherwise 128 shards make one task, and one worker gets them all.
        runner = DaskRunner() if isinstance(runner, str) else runner
    return beam.Pipeline(runner, options)


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("apitools not found")


def run(task: bytes, elements: Sequence[Any], work: UPath, execution: Execution, wait: Callable[..., None]) -> None:
    files.remove_folder(work / "runs")  # This stops the workers of a driver that was killed.
    signals = Signals(work / "runs" / uuid.uuid4().hex)
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run_beam() -> None:  # In a thread, which leaves this one free for the progress bar and for Ctrl-C.
        result = None
        try:
            pipeline = pipeline_of(execution)
            import apache_beam as beam

            _ = pipeline | beam.Create(list(enumerate(elements))) | beam.Map(_attempt, task, signals)
            result = pipeline.run()
            result.wait_until_finish()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
        if result is not None and hasattr(result, "client"):  # The Dask runner leaves its connection open.
            result.client.close()

    signals.start()
    try:
        threading.Thread(target=run_beam, daemon=True).start()
        wait([outcome], signals)
    finally:
        signals.stop()
    failed = [int(name[6:]) for name in files.sizes(signals.folder) if name.startswith("error-")]
    failure = failed and (signals.folder / f"error-{min(failed)}").read_bytes().decode()
    files.remove_folder(signals.folder)
    if failure:
        raise Error(failure)
    if error := outcome.exception():
        reason = describe(error).strip().splitlines()[-1][:600]
        raise SetupError(f"The Beam runner failed: {reason}. Check --beam-pipeline-options; {workers.GO_ON}") from error


def _attempt(numbered: tuple[int, Any], task: bytes, signals: Signals) -> None:
    """Leaves a fault as a file, since each runner wraps, retries or loses exceptions in its own way."""
    try:
        workers.attempt(workers.unpack(str(signals.folder), lambda: task), *numbered, signals)
    except Exception as error:
        signals.stop()
        files.write(signals.folder / f"error-{numbered[0]}", workers.explain(error).encode(errors="backslashreplace"))
