"""Runs one element of a pipeline, in whichever thread, process or machine it reached."""

import os
import pickle
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from multiprocessing import resource_tracker
from types import ModuleType
from typing import Any

import cloudpickle
from tensorflow_datasets.core import registered

from robo_datasets.building.run.signals import Signals, Stopped, Tick, Ticker
from robo_datasets.errors import Error, SetupError, describe

Task = Callable[[Any, Tick], None]

_unpacking = threading.Lock()
_unpacked: dict[str, Task] = {}


def pack(task: Task, code: Iterable[object], *, same_machine: bool) -> bytes:
    """Pickles a task. Of the classes and functions in `code`, those that a worker cannot import go along whole."""
    modules = {sys.modules.get(getattr(item, "__module__", "")) for item in code}
    carried = [module for module in modules if module and not _is_importable(module, same_machine=same_machine)]
    for module in carried:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(task))
    except (pickle.PicklingError, TypeError) as error:
        raise SetupError(
            f"The builder cannot be sent to the workers ({error}). Open files and locks inside read_episode, or keep "
            "the work in this process with --beam-pipeline-options direct_running_mode=in_memory."
        ) from error
    finally:
        for module in carried:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(module: ModuleType, *, same_machine: bool) -> bool:
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    if package == "robo_datasets":
        return True
    # `tfds build FOLDER` imports a builder from a folder that it then takes off the path.
    on_path = PathFinder.find_spec(package) is not None or package in sys.builtin_module_names
    return on_path and (same_machine or file is None or file.startswith(installed))


def attempt(task: Task | bytes, number: int, element: Any, signals: Signals) -> str | None:
    """Runs the task on one element. On a fault, stops the run and returns the message."""
    ticker = Ticker(signals, number)
    try:
        ticker(0)
        (_unpack(task, signals.location) if isinstance(task, bytes) else task)(element, ticker)
        ticker.flush()
    except Stopped:
        pass
    except Exception as error:
        signals.stop()
        if isinstance(error, Error):
            return str(error)
        return f"{describe(error)}. Once that is mended, run the same command again: finished shards are kept."
    return None


def attempt_on_cluster(numbered: tuple[int, Any], task: bytes, signals: Signals) -> None:
    """Leaves a fault as a file, since each runner wraps, retries or loses exceptions in its own way."""
    number, element = numbered
    if message := attempt(task, number, element, signals):
        signals.fail(number, message)


def _unpack(packed: bytes, run: str) -> Task:
    """Unpickles a run's task once in each process, so that what it loads, such as a model, is loaded once."""
    with _unpacking:
        if run not in _unpacked:
            _unpacked.clear()
            with registered.skip_registration():  # A builder that came whole is defined anew on every run.
                _unpacked[run] = pickle.loads(packed)
        return _unpacked[run]


def process_pool(count: int, **environment: str) -> Any:
    """Starts local worker processes, which import their libraries while the caller goes on."""
    import loky

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1") if count > 1 else {}
    pool = loky.ProcessPoolExecutor(count, initializer=_follow, initargs=(os.getpid(),), env=one_thread | environment)
    resource_tracker.ensure_running()  # Started with the first worker, it would undo the mask below.
    # The workers inherit this mask, which leaves Ctrl-C to the driver from their first instant.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        pool.submit(int)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def _follow(driver: int) -> None:
    """Ends a worker process once its driver is gone, however that died."""

    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
