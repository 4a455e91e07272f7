"""Turns the user's Beam options into a choice of runner."""

import dataclasses
import importlib
from typing import Any

from robo_datasets.building.options import Execution
from robo_datasets.errors import SetupError, import_extra, unknown

DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
_LOCAL_RUNNERS = ("", "direct", "switchingdirect", "fnapi")
_MODES = ("in_memory", "multi_threading", "multi_processing")
_THREADS_UP_TO = 4  # Beyond this many workers the interpreter's lock, not the codecs, would set the pace.


@dataclasses.dataclass(frozen=True)
class Local:
    workers: int
    processes: bool


@dataclasses.dataclass(frozen=True)
class Cluster:
    options: Any  # Beam's PipelineOptions.
    runner: Any


def choose(execution: Execution) -> Local | Cluster:
    """Imports Beam only if there are options to hand to it, so that local workers can start meanwhile."""
    given = execution.beam_options
    flags = _flags(given) if isinstance(given, str | None) else []
    pairs = (flag.removeprefix("--").partition("=") for flag in flags)
    values = {key: value for key, _, value in pairs}
    if not isinstance(given, str | None):
        values = given.get_all_options(drop_default=True, retain_unknown_options=True)

    runner = execution.beam_runner or values.get("runner") or ""
    kind = (runner if isinstance(runner, str) else type(runner).__name__).rpartition(".")[2].lower()
    kind = kind.removesuffix("runner")
    if kind in _LOCAL_RUNNERS:
        return _local(execution, values)

    from apache_beam.options.pipeline_options import PipelineOptions

    options = PipelineOptions(flags) if isinstance(given, str | None) else given
    if kind == "dask":
        import_extra("distributed", extra="dask")
        dask_options = importlib.import_module(DASK_RUNNER.rpartition(".")[0]).DaskOptions
        view = options.view_as(dask_options)
        if not (view.partition_size or view.npartitions):
            view.partition_size = 1  # Otherwise 128 shards make one task, and one worker gets them all.
        runner = DASK_RUNNER if isinstance(runner, str) else runner
    return Cluster(options, runner)


def _flags(text: str | None) -> list[str]:
    return [f"--{option.strip().removeprefix('--')}" for option in (text or "").split(",") if option.strip()]


def _local(execution: Execution, values: dict[str, Any]) -> Local:
    import loky

    if "dask_client_address" in values or values.get("address"):
        raise SetupError("dask_client_address has no effect without its runner. Add runner=DaskRunner.")
    mode, count = values.get("direct_running_mode"), str(values.get("direct_num_workers", 0))
    if mode not in (None, *_MODES):
        raise unknown("direct_running_mode", str(mode), _MODES)
    if not count.isdecimal():
        raise SetupError(f"direct_num_workers is {count!r}. Give a whole number.")
    workers = execution.workers or int(count) or loky.cpu_count()
    by_default = execution.isolate or workers > _THREADS_UP_TO
    return Local(workers, processes=by_default if mode is None else mode == "multi_processing")
