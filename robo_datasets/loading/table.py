"""Numbers a dataset's windows, and reads them before any transform."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from robo_datasets.loading import steps
from robo_datasets.loading.layout import INDEX_KEYS, PAD_SUFFIX, Layout
from robo_datasets.store.dataset import Dataset

Arrays = dict[str, np.ndarray]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Read = Callable[[np.ndarray, Sequence[steps.Wanted]], None]  # Given window numbers, and their steps field by field.


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Windows are numbered episode by episode, and by anchor within one. Nothing is kept for each window."""

    dataset: Dataset
    layout: Layout
    episodes: np.ndarray  # Positions in the dataset, of those that have a window.
    frame_sizes: dict[str, tuple[int, int]]  # For cameras that are resized as they are decoded.

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """The number of each episode's first window, and then the total."""
        return np.append(0, np.cumsum(self.layout.counts(self.dataset.lengths[self.episodes])))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def step_shape(self, name: str) -> tuple[int, ...]:
        shape = self.dataset.fields[name].shape
        return (*self.frame_sizes[name], shape[2]) if name in self.frame_sizes else shape

    def dtype(self, name: str) -> np.dtype:
        return self.dataset.fields[name].array_dtype

    def step_bytes(self, name: str) -> int:
        return math.prod(self.step_shape(name)) * self.dtype(name).itemsize

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each window's episode and anchor."""
        slots = np.searchsorted(self.bounds, numbers, "right") - 1
        return self.episodes[slots], self.layout.first + (numbers - self.bounds[slots]) * self.layout.stride

    def empty(self, count: int, allocate: Allocate = np.empty) -> Arrays:
        """Returns the arrays that `count` windows fill."""
        arrays = {}
        for name, offsets in self.layout.offsets.items():
            arrays[name] = allocate((count, len(offsets), *self.step_shape(name)), self.dtype(name))
            arrays[name + PAD_SUFFIX] = np.empty((count, len(offsets)), bool)
        return arrays | {key: np.empty(count, np.int64) for key in INDEX_KEYS}

    def read_into(self, numbers: np.ndarray, out: Arrays, through: Read | None = None) -> None:
        """Fills `out` with these windows, from the files or `through` a cache."""
        episodes, anchors = self.locate(numbers)
        out["episode_index"][:], out["step_index"][:] = self.dataset.episode_indices[episodes], anchors
        last = self.dataset.lengths[episodes, None] - 1
        wanted = []
        for name, offsets in self.layout.offsets.items():
            asked = anchors[:, None] + offsets  # [windows, offsets]
            held = np.minimum(np.maximum(asked, 0), last)
            np.not_equal(asked, held, out=out[name + PAD_SUFFIX])
            flat = out[name].reshape(held.size, *self.step_shape(name))
            field = self.dataset.fields[name]
            wanted.append(steps.Wanted(field, episodes.repeat(len(offsets)), held.ravel(), flat, np.arange(held.size)))
        if through:
            through(numbers, wanted)
        else:
            steps.read_into(self.dataset, wanted)
        for name in self.layout.offsets:
            if self.layout.pads[name] == "zero":
                out[name][out[name + PAD_SUFFIX]] = "" if out[name].dtype.hasobject else 0
