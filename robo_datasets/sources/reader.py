"""The interface of a format's reader."""

import abc
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, ClassVar

from upath import UPath

from robo_datasets.selection import covers
from robo_datasets.sources.episode import Episode, EpisodeRef


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The build options that a reader can act on."""

    fields: tuple[str, ...] | None = None
    allow_missing_chunks: bool = False

    def wants(self, field: str) -> bool:
        """Tells whether a step field will be built. The build drops the others, so this only spares work."""
        return self.fields is None or any(covers(name, field) for name in self.fields)


class Reader(abc.ABC):
    """Reads one recording. It lists on the driver and is then pickled to the workers, so it keeps little state.

    Several threads may call `read_episode` at once. A reader raises `Error` with the file, what it found and what
    to do; the build adds the episode, and the hint about `--skip-bad`.
    """

    FORMAT: ClassVar[str]  # As reports name it. Stored in manifests, so it never changes.
    LOOKS_FOR: ClassVar[str]  # Shown when no format matches.

    def __init__(self, source: UPath, options: ReadOptions) -> None:
        self.source = source
        self.options = options
        # What the recording says of itself, filled in by the time `list_episodes` returns.
        self.rate_hz: float | None = None
        self.robot: str | None = None
        self.license: str | None = None
        self.citation: str | None = None
        self.notes: list[str] = []  # Warnings about the whole recording, for the report.

    @classmethod
    @abc.abstractmethod
    def matches(cls, source: UPath) -> bool:
        """Tells cheaply whether the file or folder is meant to be in this format, even if it is damaged."""

    @abc.abstractmethod
    def list_episodes(self) -> list[EpisodeRef]:
        """Lists every episode in the source's natural order, reading as little as it can."""

    @abc.abstractmethod
    def read_episode(self, episode: EpisodeRef) -> Episode:
        """Returns the columns, aligned so that `action[t]` follows `observation[t]`. Frames should come lazily."""

    def announce(self, episodes: Sequence[EpisodeRef]) -> str | None:
        """Returns what the user should know before these episodes are read, such as the size of a download."""
        return None


class PerThread(threading.local):
    """Holds a reader's open files and buffers: each thread has its own, and none is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, ()
