"""Finds the episodes among folders that hold videos or numbered images beside tables."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from robo_datasets import files
from robo_datasets.errors import SetupError, listed
from robo_datasets.options import Options
from robo_datasets.sources.logs import tables
from robo_datasets.sources.logs.contents import IMAGES, VIDEOS, spellings
from robo_datasets.sources.logs.pairing import Folder, clocks
from robo_datasets.sources.logs.source import LogSource, Offer
from robo_datasets.sources.logs.tracks import Log, every_part
from robo_datasets.sources.source import EpisodeRef


class FolderSource(LogSource):
    """A location is (the episode's folder,)."""

    FORMAT = "log-folder"
    LOOKS_FOR = "a folder, or one for each episode, with videos or numbered images beside CSV tables"

    @classmethod
    def matches(cls, source: Any) -> bool:
        names = [name.lower() for name, _ in files.walk(source)] if files.is_dir(source) else []
        if any(name.endswith((".parquet", "meta/info.json")) for name in names):
            return False  # LeRobot datasets have videos and JSON lines too.
        return all(any(name.endswith(kind) for name in names) for kind in (tables.SUFFIXES, IMAGES + VIDEOS))

    def logs(self, source: Any) -> list[EpisodeRef]:
        clocks(self.options.clock)
        found = files.find(source, *tables.SUFFIXES, *IMAGES, *VIDEOS)
        names = [name for name, _, _ in found]
        folders = _holding(names, every_part(self.options)) or _likely(names)
        marks: dict[str, Any] = {}
        others: dict[str, None] = {}
        for name, _, mark in found:
            if (folder := next((each for each in _parents(name) if each in folders), None)) is None:
                others[posixpath.dirname(name) or "."] = None
            else:
                within = name[len(folder) :].lstrip("/")
                marks.setdefault(folder, hashlib.sha256()).update(repr((within, mark)).encode())
        if others:
            self.facts.notes.append(f"The files in {listed(list(others))} belong to no episode, and were passed over.")
        if not marks:
            raise SetupError(f"{source} has no table beside videos or images. Give the folder that holds both.")
        return [
            EpisodeRef(folder or source.name, (str(source / folder),), fingerprint=mark.hexdigest()[:32])
            for folder, mark in marks.items()
        ]

    @classmethod
    def read_log(cls, location: tuple[Any, ...], options: Options) -> Log:
        return Folder(location[0], options).log()

    def offers(self, log: EpisodeRef) -> list[Offer]:
        return list(Folder(log.file, self.options).offers())

    def guesses(self, log: EpisodeRef) -> Iterator[dict[str, Any]]:
        if clock := Folder(log.file, self.options).likely_clock():
            yield {"clock": clock}
        yield from super().guesses(log)


def _parents(name: str) -> Iterator[str]:
    """Yields the folders above a file, the nearest first, and last "" for the source itself."""
    while name:
        yield (name := posixpath.dirname(name))


def _holding(names: Iterable[str], parts: list[str]) -> set[str]:
    """Returns the folders from which any of the streams' names leads to a file."""
    meant: dict[str, set[str]] = {}
    for part in parts:
        for at in (at for at, letter in enumerate(part + ".") if at and letter == "."):
            meant.setdefault(part[:at].casefold(), set()).add(part)
    patterns = [each for each in meant if "*" in each]
    held: dict[str, set[str]] = {}
    for name in names:
        for folder in _parents(name):
            for own in spellings(name[len(folder) :].lstrip("/").casefold()):
                fitting = (each for each in patterns if each.count("/") == own.count("/") and fnmatchcase(own, each))
                for each in meant.keys() & {own, *fitting}:
                    held.setdefault(folder, set()).update(meant[each])
    # Of a folder and one within it, one that has only some of the other's streams is no episode.
    pairs = [(inner, outer) for inner in held for outer in _parents(inner) if outer in held]
    return held.keys() - {one for pair in pairs for one, other in (pair, pair[::-1]) if held[one] < held[other]}


def _likely(names: list[str]) -> set[str]:
    """Returns, for each table, the nearest folder that also has a camera below it."""
    with_cameras = {folder for name in names if not name.lower().endswith(tables.SUFFIXES) for folder in _parents(name)}
    found = {
        next((folder for folder in _parents(name) if folder in with_cameras), "")
        for name in names
        if name.lower().endswith(tables.SUFFIXES)
    }
    outer = {folder for folder in found if not found.intersection(_parents(folder))}
    # A table above folders that hold alike tables and cameras is a list of the episodes.
    inner = {folder for folder in found - outer if not any(p in found - outer for p in _parents(folder))}
    is_list = len(inner) > 1 and not any(
        name.lower().endswith(tables.SUFFIXES) and posixpath.dirname(name) not in found for name in names
    )
    return inner if is_list else outer
