"""Reads one episode: finds its rows, and pairs each with its frames."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from robo_datasets import limits
from robo_datasets.editing.episode import Column, Episode, LeftOut
from robo_datasets.errors import Error, counted
from robo_datasets.options import Options
from robo_datasets.retries import PerThread
from robo_datasets.sources.columns import measured_rate, rates_differ
from robo_datasets.sources.io.parquet import Parquet
from robo_datasets.sources.io.video import Video
from robo_datasets.sources.lerobot import cameras, clips, columns
from robo_datasets.sources.lerobot.catalog import Parts
from robo_datasets.sources.lerobot.info import BOOKKEEPING, INSTRUCTION, Feature, Info
from robo_datasets.sources.lerobot.repository import Repository
from robo_datasets.sources.source import EpisodeRef
from robo_datasets.store.fields import METADATA

T = TypeVar("T")


@dataclasses.dataclass
class EpisodeReader:
    """Each thread keeps its latest parquet file and videos open, since in v3 the next episode is likely in them."""

    repository: Repository
    info: Info
    tasks: Mapping[int, str | None]
    videos: Sequence[str]  # Those that are built, in the order of each episode's clips.
    options: Options
    changes: Mapping[str, str]  # What it took to make a scalar of each further key of the entries.
    has_unlisted: bool  # Whether a table of episodes was lost.
    _open_files: PerThread = dataclasses.field(default_factory=PerThread)

    def read(self, episode: EpisodeRef) -> Episode:
        parts: Any = episode.location
        table, rows, warnings = self._rows(parts, episode.index or 0, episode.steps)
        rows, disorder = columns.in_step_order(table, rows)
        found: dict[str, Any] = {key: LeftOut(reason) for key, reason in BOOKKEEPING.items() if key in table.types}
        for key, field in self.info.fields(table.types).items():
            feature = self.info.features.get(key, Feature())
            if not self.options.wants(field):
                found[field] = Column((), source_name=key)  # Never read: it only shows what could be asked for.
            elif key in self.videos:
                found[field] = self._camera(key, field, parts.clips[self.videos.index(key)], len(rows))
            elif key in table.types:
                found[field] = columns.row_column(table, rows, key, feature)
            elif feature.dtype == "image":
                raise Error(f"{table.where} lacks the declared camera {field!r}. Leave it out with --fields.")
            else:
                found[field] = LeftOut("info.json declares it, but the rows do not hold it")
            found[field] = self._described(found[field], feature) if self.options.wants(field) else found[field]
        for name, value in parts.extras.items():
            found[METADATA + name] = Column(value, conversions=self.changes.get(name, ()))
        if not self.options.wants(INSTRUCTION):
            found[INSTRUCTION] = Column((), source_name="task")
        elif instruction := columns.instruction(table, rows, self.tasks, parts.tasks):
            found[INSTRUCTION] = instruction
        elif "task_index" in found:
            found["task_index"] = LeftOut(f"the metadata gives it no text, so there is no {INSTRUCTION}")
        return self._with_warnings(found, warnings + disorder)

    def _rows(self, parts: Parts, episode: int, length: int | None) -> tuple[Parquet, np.ndarray, list[str]]:
        """In a shared file, rows go by their own `episode_index`: the metadata's offsets span all the files."""
        table, warnings = self._open(None, parts.rows, Parquet), []
        where = table.where
        rows = table.rows_of(episode) if self.info.shares_files else np.arange(len(table))
        if not len(rows) and parts.next_rows:
            table = self._open(None, parts.next_rows, Parquet)
            rows = table.rows_of(episode)
            warnings.append("the rows were found in the data file after the one that the metadata names")
        if not len(rows):
            raise Error(f"{where} has no rows of episode {episode}. Correct the metadata, or copy the file again.")
        limits.check(f"steps in {table.where}", len(rows), limits.EPISODE_STEPS)
        if length not in (None, len(rows)):
            raise Error(
                f"{table.where} has {counted(len(rows), 'row')} of episode {episode}, but the metadata gives it "
                f"{length:,}. Correct the metadata, or copy the file again."
            )
        if "episode_index" in table.types and (table.numbers("episode_index", rows) != episode).any():
            warnings.append("the rows carry another episode_index than their file's name, which was trusted")
        return table, rows, warnings

    def _camera(self, key: str, field: str, clip: clips.Clip, rows: int) -> Column:
        video = self._open(key, clip.path, Video)
        trim = self.options.trim_video
        positions = clips.locate(clip, video, rows=rows, camera=field, trim=trim, has_unlisted=self.has_unlisted)
        column = cameras.video_column(video, positions[:rows], key, self.info.features[key])
        cut = ["the video has more frames than the episode has rows; the first are kept (--trim-video)"]
        warnings = [*column.warnings, *clips.oddities(clip, video, positions, self.info.fps)]
        return dataclasses.replace(column, warnings=warnings + cut * (len(positions) > rows))

    def _described(self, column: Column | LeftOut, feature: Feature) -> Column | LeftOut:
        """Adds a depth's unit, and a clock's disagreement with the declared rate."""
        if isinstance(column, LeftOut):
            return column
        if feature.dtype != "video" and (unit := cameras.depth_unit(feature)):
            said = [
                *column.conversions,
                f"depth is kept in {unit}, as info.json gives it; a depth video would be in mm",
            ]
            return dataclasses.replace(column, doc=f"Depth in {unit}.", conversions=said)
        is_clock = column.source_name == "timestamp" and isinstance(column.values, np.ndarray)
        if is_clock and rates_differ(rate := measured_rate(column.values), self.info.fps):
            warning = f"it runs at {rate:g} Hz, but info.json says {self.info.fps:g}; --source-rate sets the rate"
            return dataclasses.replace(column, warnings=[warning])
        return column

    def _with_warnings(self, found: dict[str, Any], warnings: list[str]) -> Episode:
        """Hangs warnings about the rows as a whole on one column that is built, the action if possible."""
        built = [field for field, column in found.items() if isinstance(column, Column) and self.options.wants(field)]
        if warnings and built:
            field = "action" if "action" in built else built[0]
            found[field] = dataclasses.replace(found[field], warnings=[*found[field].warnings, *warnings])
        return found

    def _open(self, slot: str | None, path: str, kind: Callable[..., T]) -> T:
        latest = vars(self._open_files).setdefault("latest", {})
        if latest.get(slot, (None,))[0] != path:
            latest.pop(slot, None)  # First, so that a download is deleted before the next one starts.
            latest[slot] = path, kind(self.repository.open(path), where=self.repository.where(path))
        opened: T = latest[slot][1]
        return opened
