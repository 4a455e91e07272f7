"""How a run's driver and workers hear from each other: through small files, which every runner can reach."""

import contextlib
import dataclasses
import time
from collections.abc import Callable

from robo_datasets import files

Tick = Callable[[int], None]  # A task reports the units that it has finished. Raises `Stopped` once the run is over.

_RUNNING = "running"


class Stopped(BaseException):
    """Unwinds a task whose run has ended. Not an `Exception`, so that no reader takes it for bad data."""


@dataclasses.dataclass(frozen=True)
class Signals:
    """A run goes on while a flag file exists. Stopping is a deletion, which works on a full disk too."""

    location: str

    @property
    def interval(self) -> float:
        """Seconds between two looks at the files."""
        return 0.5 if files.is_local(files.path(self.location)) else 5.0

    def start(self) -> None:
        files.make_folder(files.path(self.location))
        self._put(_RUNNING)

    def stop(self) -> None:
        files.remove(files.path(self.location) / _RUNNING)

    def is_running(self) -> bool:
        return (files.path(self.location) / _RUNNING).is_file()

    def fail(self, element: int, message: str) -> None:
        self.stop()
        self._put(f"error-{element}", message.encode(errors="backslashreplace"))

    def first_failure(self) -> str | None:
        folder = files.path(self.location)
        failed = [int(name.removeprefix("error-")) for name in files.sizes(folder) if name.startswith("error-")]
        return (folder / f"error-{min(failed)}").read_bytes().decode() if failed else None

    def units_done(self) -> int:
        """Adds up the workers' progress, which is in the files' names so that one listing tells it."""
        counts: dict[str, int] = {}
        for name in files.sizes(files.path(self.location)):
            if name.startswith("done-"):
                _, element, count = name.split("-")
                counts[element] = max(counts.get(element, 0), int(count))
        return sum(counts.values())

    def _put(self, name: str, content: bytes = b"") -> None:
        files.write(files.path(self.location) / name, content, durable=False)


class Ticker:
    """The `Tick` of one element. Cheap enough to call for every frame."""

    def __init__(self, signals: Signals, element: int) -> None:
        self._signals, self._element = signals, element
        self._done = self._told = 0
        self._interval = signals.interval
        self._next_look = 0.0

    def __call__(self, units: int) -> None:
        self._done += units
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self._interval
            if not self._signals.is_running():
                raise Stopped
            self.flush()

    def flush(self) -> None:
        if self._done > self._told:
            with contextlib.suppress(OSError):  # Progress is a courtesy.
                self._signals._put(f"done-{self._element}-{self._done}")
                if self._told:
                    files.remove(files.path(self._signals.location) / f"done-{self._element}-{self._told}")
            self._told = self._done
