"""Windows of steps by random access."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np

from robo_datasets import files
from robo_datasets.errors import SetupError, counted
from robo_datasets.loading.episodes import position_of
from robo_datasets.loading.layout import Layout, Offsets, Pads, whole_number
from robo_datasets.loading.table import Table
from robo_datasets.loading.transforms import chain
from robo_datasets.loading.transforms.chain import RandomTransform, Sample, Stage, Transform
from robo_datasets.loading.transforms.resize import BoundResize, Resize
from robo_datasets.selection import EpisodeChoice
from robo_datasets.store.dataset import Dataset


class Windows:
    """A sequence of samples that pickles and holds no open file.

    A sample is a flat dict of arrays that belong to the caller: each field, [offsets, *shape], its "<field>_is_pad",
    [offsets], and the scalars "episode_index" and "step_index", which is the anchor.
    """

    def __init__(self, table: Table, stages: tuple[Stage, ...] = ()) -> None:
        self._table, self._stages = table, stages

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Reads several samples together. A PyTorch `DataLoader` calls this with each batch."""
        numbers = [position_of(index, len(self), "window") for index in indices]
        arrays = self._table.empty(len(numbers))
        self._table.read_into(np.array(numbers, np.int64), arrays)
        samples = ({name: array[row, ...] for name, array in arrays.items()} for row in range(len(numbers)))
        return [
            chain.apply(self._stages, sample, seed=0, epoch=0, window=number)
            for sample, number in zip(samples, numbers, strict=True)
        ]

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<{counted(len(self), 'window')} of {self._table.dataset.name}: {', '.join(self._table.layout.offsets)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle refuses a lambda, and a spawned worker cannot import a function from a notebook.
        return {"table": self._table, "stages": cloudpickle.dumps(self._stages)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._table, self._stages = state["table"], cloudpickle.loads(state["stages"])

    def map(self, transform: Transform) -> "Windows":
        """Returns these windows with `transform(sample)` applied. It may edit the sample, and must return one."""
        if not isinstance(transform, Resize):
            return Windows(self._table, (*self._stages, Stage(transform)))
        table = self._table
        resize = BoundResize(transform, {name: table.dataset.fields[name] for name in table.layout.offsets})
        if not self._stages:
            cameras = [name for name, field in resize.stored.items() if field.is_camera]
            names = resize.named(resize.stored, where="these windows")
            names = cameras if names is None else names
            if all(name in cameras and name not in table.frame_sizes for name in names):
                sizes = table.frame_sizes | dict.fromkeys(names, transform.size)
                return Windows(dataclasses.replace(table, frame_sizes=sizes))
        return Windows(table, (*self._stages, Stage(resize)))

    def random_map(self, transform: RandomTransform, *, seed: int = 0) -> "Windows":
        """As `map`, with `transform(sample, rng)`.

        The generator is fixed by `seed`, the window's number and, under `rd.batches`, its seed and the epoch.
        Indexing has no epoch: there, only a new `seed` gives new draws.
        """
        return Windows(self._table, (*self._stages, Stage(transform, whole_number("seed", seed, least=0))))

    def _without_images(self) -> "Windows":
        """Returns the same windows and transforms, less the cameras and their resizing."""
        table = self._table
        kept = {name: steps for name, steps in table.layout.offsets.items() if not table.dataset.fields[name].is_camera}
        table = dataclasses.replace(table, layout=dataclasses.replace(table.layout, offsets=kept), frame_sizes={})
        return Windows(table, tuple(stage for stage in self._stages if not isinstance(stage.function, BoundResize)))


def windows(
    name: files.Location,
    split: str = "train",
    *,
    data_dir: files.Location | None = None,
    length: int | None = None,
    offsets: Offsets | None = None,
    fields: Iterable[str] | None = None,
    stride: int = 1,
    pad: Pads = None,
    max_pad: tuple[int, int] | None = None,
    max_per_episode: int | None = None,
    episodes: EpisodeChoice | None = None,
) -> Windows:
    """Opens the windows of a built dataset, by name or folder. No window crosses an episode.

    Args:
        split: A split's name, several joined by "+", or "all".
        length: Takes offsets 0 to length - 1 of each field.
        offsets: In place of `length`, the steps to take, counted from the anchor: a list, or a list by field or group.
        fields: Fields, or groups such as "observation". By default all, or those in `offsets`.
        stride: Steps from one anchor to the next.
        pad: Without it, only windows wholly inside an episode exist. With "edge" or "zero" every step anchors one.
            In a dict by field, a field that is left out must lie inside the episode.
        max_pad: The most steps that a window may hang over the start and the end.
        max_per_episode: Keeps the first so many windows of each episode.
        episodes: Keeps only these values of `episode_index`.
    """
    dataset = Dataset(name, data_dir)
    layout = Layout.parse(
        dataset.fields,
        where=dataset.name,
        length=length,
        offsets=offsets,
        fields=fields,
        stride=stride,
        pad=pad,
        max_pad=max_pad,
        max_per_episode=max_per_episode,
    )
    chosen = dataset.select(split, episodes)
    lengths = dataset.lengths[chosen]
    long_enough = chosen[layout.counts(lengths) > 0]
    if not len(long_enough):
        raise SetupError(
            f"A window needs an episode of {counted(layout.first + layout.tail + 1, 'step')}, and the longest chosen "
            f"from split {split!r} of {dataset.name} has {lengths.max(initial=0):,}. Shorten the window, or pad it "
            "with pad='edge'."
        )
    return Windows(Table(dataset, layout, long_enough, {}))
