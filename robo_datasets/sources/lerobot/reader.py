"""The reader of LeRobot datasets.

    meta/info.json     the features, and templates for the paths below
    meta/episodes...   each episode's length, tasks and, from v3.0 on, its place in shared files
    meta/tasks...      the text of each task number
    data/...parquet    a row a step: one episode a file in v2, many in v3
    videos/...mp4      a frame a row, for each camera

Format detection imports this module, so pyarrow, PyAV and the hub's client load only once a dataset is read.
"""

from collections.abc import Sequence
from typing import Any

from upath import UPath

from robo_datasets import files
from robo_datasets.editing.episode import Episode
from robo_datasets.sources.columns import has_room_for
from robo_datasets.sources.lerobot.info import INSTRUCTION, PATH, read_info
from robo_datasets.sources.lerobot.repository import Folder, Repository
from robo_datasets.sources.source import EpisodeRef, Source
from robo_datasets.store.fields import METADATA

_EXPORTED = {"source_episode_id", "source_episode_index"}  # Beside these, `split` is the side that our export wrote.


class LeRobotReader(Source):
    FORMAT = "lerobot"
    LOOKS_FOR = f"a folder with {PATH}, or hf://datasets/OWNER/REPO"
    OPTIONS = ("trim_video",)

    @classmethod
    def matches(cls, source: UPath) -> bool:
        signs = (PATH, "meta/episodes.jsonl", "meta/tasks.parquet")
        return source.protocol == "hf" or any((source / sign).is_file() for sign in signs)

    def list_episodes(self, source: UPath) -> list[EpisodeRef]:
        self.source = source
        from robo_datasets.sources.lerobot import cameras, catalog, listing
        from robo_datasets.sources.lerobot.episodes import EpisodeReader

        self._repository = repository = self._open()
        self.info = info = read_info(repository)
        self.facts.rate_hz = info.fps
        self.facts.robot = None if info.robot_type in (None, "", "unknown") else str(info.robot_type)
        for video in [None, *info.videos]:
            files.inside(self.source, info.path(video, episode=0, chunk=0, file=0))
        fields = info.fields()
        videos = [video for video in info.videos if self.options.wants(fields[video])]
        present = repository.survey()
        tasks = catalog.read_tasks(repository, present) if self.options.wants(INSTRUCTION) else {}
        entries, further = catalog.read_entries(repository, info, present, videos, self.facts.notes)
        self.facts.notes += listing.unclaimed(entries, present, info)
        units = {
            f: unit
            for key, f in fields.items()
            if self.options.wants(f) and (unit := cameras.depth_unit(info.features[key]))
        }
        if units:
            each = ", ".join(f"{unit} in {field}" for field, unit in units.items())
            self.facts.conventions["depth_unit"] = each if len({*units.values()}) > 1 else min(units.values())
        found = list(catalog.as_metadata(further, [entry.episode for entry in entries]))
        extras = {name: values for name, values, _ in found}
        sides = extras.pop("split", None) if extras.keys() >= _EXPORTED else None
        extras = {name: values for name, values in extras.items() if has_room_for(self, METADATA + name)}
        changes = {name: change for name, _, change in found if change}
        has_unlisted = any(entry.parts is catalog.UNLISTED for entry in entries)
        self._episodes = EpisodeReader(repository, info, tasks, videos, self.options, changes, has_unlisted)
        sides = sides if {*(sides or ())} - {"train"} else None
        return listing.references(
            repository, info, entries, present=present, tasks=tasks, videos=videos, extras=extras, sides=sides
        )

    def own_fingerprint(self, episode: EpisodeRef) -> str | None:
        return getattr(episode.location, "own_fingerprint", episode.fingerprint)

    def read_episode(self, episode: EpisodeRef) -> Episode:
        return self._episodes.read(episode)

    def announce(self, episodes: Sequence[EpisodeRef]) -> str | None:
        locations: list[Any] = [episode.location for episode in episodes]
        return self._repository.announce(list({path for parts in locations for path in parts.paths}))

    def _open(self) -> Repository:
        if self.source.protocol != "hf":
            return Folder(self.source)
        from robo_datasets.sources.io.hub import Hub

        hub = Hub(str(self.source))
        self.facts.notes += hub.notes
        return hub
