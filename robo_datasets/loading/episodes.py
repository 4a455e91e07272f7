"""Whole episodes by random access."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from robo_datasets import files
from robo_datasets.errors import SetupError, counted
from robo_datasets.selection import EpisodeChoice, choose_fields
from robo_datasets.store.dataset import Dataset


def position_of(index: int, count: int, noun: str) -> int:
    """Resolves an index as a list does."""
    position = operator.index(index)
    if not -count <= position < count:
        raise IndexError(f"Index {position} is outside {counted(count, noun)}.")
    return position % count


class Episodes:
    """Episodes in source order. Each is a flat dict of arrays, [steps, *shape]; text comes as `str` objects."""

    def __init__(self, dataset: Dataset, positions: np.ndarray, fields: list[str]) -> None:
        self._dataset, self._positions, self._fields = dataset, positions, fields

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        episode = int(self._positions[position_of(index, len(self), "episode")])
        steps = int(self._dataset.lengths[episode])
        columns = self._dataset.read_many([(episode, name, 0, steps) for name in self._fields])
        return dict(zip(self._fields, columns, strict=True))

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'episode')} of {self._dataset.name}: {', '.join(self._fields)}>"

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The steps in each episode."""
        return self._dataset.lengths[self._positions]

    @functools.cached_property
    def metadata(self) -> list[dict[str, Any]]:
        """The `episode_metadata` of each episode, as plain Python."""
        return [self._dataset.metadata(episode) for episode in self._positions.tolist()]


def episodes(
    name: files.Location,
    split: str = "all",
    *,
    data_dir: files.Location | None = None,
    fields: Iterable[str] | None = None,
    episodes: EpisodeChoice | None = None,
) -> Episodes:
    """Opens a built dataset, by name or folder, without reading any step.

    Args:
        split: As in TFDS: a name, "all", "train+eval", "train[:95%]" or one of `tfds.even_splits`.
        fields: Fields, or groups such as "observation". By default all of them.
        episodes: Keeps only these values of `episode_index`.
    """
    dataset = Dataset(name, data_dir)
    chosen = choose_fields(dataset.fields if fields is None else fields, dataset.fields, where=dataset.name)
    if not chosen:
        raise SetupError("`fields` is empty. Name at least one field, or leave it out to get them all.")
    return Episodes(dataset, dataset.select(split, episodes), chosen)
