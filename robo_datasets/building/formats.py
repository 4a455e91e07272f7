"""Builders that leave the reading to one of the format readers."""

from collections.abc import Sequence

from upath import UPath

from robo_datasets.building.builder import Builder
from robo_datasets.building.recipe import needs_source
from robo_datasets.sources import detect
from robo_datasets.sources.episode import Episode, EpisodeRef
from robo_datasets.sources.reader import Reader


class FormatBuilder(Builder):
    """Reads with READER. The facts that the class leaves unset come from the recording."""

    READER: type[Reader]
    reader: Reader

    def list_episodes(self, source: UPath | None) -> list[EpisodeRef]:
        if source is None:
            raise needs_source(self.name)
        self.reader = reader = self.READER(source, self.options)
        episodes = reader.list_episodes()
        self.RATE_HZ = self.RATE_HZ or reader.rate_hz
        self.ROBOT = self.ROBOT or reader.robot
        self.LICENSE = self.LICENSE or reader.license
        self.CITATION = self.CITATION or reader.citation
        self.notes += reader.notes
        return episodes

    def read_episode(self, episode: EpisodeRef) -> Episode:
        return self.reader.read_episode(episode)

    def announce(self, episodes: Sequence[EpisodeRef]) -> str | None:
        return self.reader.announce(episodes)


class Recording(FormatBuilder):
    """Any recording, in whichever format it turns out to have."""

    def list_episodes(self, source: UPath | None) -> list[EpisodeRef]:
        if source is not None:
            self.READER = detect.reader_for(source)
        return super().list_episodes(source)

    def _origin(self) -> dict[str, str]:
        return {"format": self.READER.FORMAT}
