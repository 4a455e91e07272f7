"""A folder of Rerun recordings: a subfolder for each dataset, and the manifest.json that lists them."""

import contextlib
import hashlib
import itertools
import re
import time
from collections.abc import Iterator
from typing import Annotated

import filelock
import msgspec
from upath import UPath

from robo_datasets import files
from robo_datasets.errors import SetupError, counted
from robo_datasets.export.output import reporting
from robo_datasets.store import manifest, roles
from robo_datasets.store.dataset import Dataset

_SAVE_EVERY_S = 5  # Saving after each episode would take quadratic time.


class _Episode(msgspec.Struct):
    index: int
    frames: int
    file: str  # Relative to the manifest.
    bytes: int


class _Entry(msgspec.Struct, kw_only=True):
    name: str
    source: str
    robot: str | None
    rate_hz: float | None
    cameras: list[str]
    state_width: int
    action_width: int
    total_episodes: int
    folder: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\Z")]
    dataset_folder: str
    build: str  # Changes whenever the recordings would.
    episodes: list[_Episode]


class _Listing(msgspec.Struct):
    datasets: list[_Entry]


class RerunFolder:
    """One dataset's part of the folder, as a context that keeps the manifest up to date.

    A recording is finished if the manifest lists it, at its present size, under the dataset's present build.
    """

    def __init__(self, root: UPath, dataset: Dataset) -> None:
        self._root, self._dataset, self._manifest = root, dataset, root / "manifest.json"
        facts = dataset.manifest
        self.build = hashlib.sha256(
            manifest.to_json([dataset.name, facts.rate_hz, facts.fields, facts.splits])
        ).hexdigest()
        self.notes: list[str] = []
        with self._editing() as entries:
            self._entry = self._claim(entries)
        self.path = root / self._entry.folder
        sizes = files.sizes(self.path)
        self._finished = {
            each.index: each for each in self._entry.episodes if sizes.get(_file_name(each.index)) == each.bytes
        }
        self._saved_at = time.monotonic()

    def __enter__(self) -> "RerunFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def is_finished(self, episode: int) -> bool:
        return int(self._dataset.episode_indices[episode]) in self._finished

    def file(self, episode: int) -> UPath:
        return self.path / _file_name(self._dataset.episode_indices[episode])

    def add(self, episode: int) -> None:
        file, index = self.file(episode), int(self._dataset.episode_indices[episode])
        frames = int(self._dataset.lengths[episode])
        self._finished[index] = _Episode(index, frames, f"{self._entry.folder}/{file.name}", file.stat().st_size)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._save()

    def _claim(self, entries: dict[str, _Entry]) -> _Entry:
        """Finds the dataset's entry or starts one. A namesake that was built elsewhere gets a folder of its own."""
        dataset, facts = self._dataset, self._dataset.manifest
        location = str(files.resolved(dataset.folder))
        matches = [each for each in entries.values() if each.build == self.build or each.dataset_folder == location]
        old = max(matches, key=lambda each: each.dataset_folder == location, default=None)
        if old and old.build != self.build and old.episodes:
            for episode in old.episodes:
                files.remove(self._root / old.folder / _file_name(episode.index))
            self.notes.append(f"Removed {counted(len(old.episodes), 'recording')} of an earlier build.")
        stem, taken = re.sub(r"[^\w-]", "_", dataset.name), {folder.lower() for folder in entries}
        free = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        entry = _Entry(
            name=dataset.name,
            source=facts.source.path,
            robot=facts.robot,
            rate_hz=facts.rate_hz,
            cameras=[camera.name.removeprefix("observation/") for camera in roles.cameras(dataset)],
            state_width=sum(field.size for field in roles.states(dataset)),
            action_width=sum(field.size for field in roles.actions(dataset)),
            total_episodes=len(dataset),
            folder=old.folder if old else next(folder for folder in free if folder.lower() not in taken),
            dataset_folder=location,
            build=self.build,
            episodes=old.episodes if old and old.build == self.build else [],
        )
        entries[entry.folder] = entry
        return entry

    def _save(self) -> None:
        with self._editing() as entries:
            current = entries.get(self._entry.folder)
            if current and current.build == self.build:  # Another process may be exporting other episodes.
                known = {each.index for each in self._entry.episodes}
                self._finished |= {each.index: each for each in current.episodes if each.index not in known}
            self._entry.episodes = [self._finished[index] for index in sorted(self._finished)]
            entries[self._entry.folder] = self._entry
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, _Entry]]:
        """Yields the manifest's entries by folder, and writes them back. On a disk, other exports wait meanwhile."""
        with reporting(self._root), contextlib.ExitStack() as stack:
            files.make_folder(self._root)
            if files.is_local(self._root):
                stack.enter_context(filelock.FileLock(str(self._root / ".manifest.lock")))
            entries = {entry.folder: entry for entry in self._read()}
            yield entries
            files.write(self._manifest, manifest.to_json(_Listing(list(entries.values()))))

    def _read(self) -> list[_Entry]:
        if not self._manifest.exists():
            return []
        try:
            return msgspec.convert(files.read_json(self._manifest), _Listing).datasets
        except msgspec.ValidationError as error:
            raise SetupError(
                f"{self._manifest} is not a manifest of Rerun exports ({error}). Remove it, or choose another folder."
            ) from error


def _file_name(index: int) -> str:
    return f"episode_{index:06d}.rrd"
