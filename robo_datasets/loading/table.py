"""Numbers a dataset's windows, and reads them before any transform."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from robo_datasets.loading import steps
from robo_datasets.loading.layout import INDEX_KEYS, PAD_SUFFIX, Layout
from robo_datasets.store.dataset import Dataset

Arrays = dict[str, np.ndarray]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Read = Callable[[np.ndarray, np.ndarray, Arrays, Arrays], None]  # Given window numbers, episodes, steps and `out`.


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
        slots = self.bounds.searchsorted(numbers, "right") - 1
        return self.episodes[slots], self.layout.first + (numbers - self.bounds[slots]) * self.layout.stride

    def empty(self, count: int, allocate: Allocate = np.empty) -> Arrays:
        """Returns the arrays that `count` windows fill."""
        arrays = {}
        for name, offsets in self.layout.offsets.items():
            arrays[name] = allocate((count, len(offsets), *self.step_shape(name)), self.dtype(name))
            arrays[name + PAD_SUFFIX] = np.zeros((count, len(offsets)), bool)
        return arrays | {key: np.empty(count, np.int64) for key in INDEX_KEYS}

    def read_into(self, numbers: np.ndarray, out: Arrays, through: Read | None = None) -> None:
        """Fills `out`, made by `empty`, with these windows, from the files or `through` a cache."""
        episodes, anchors = self.locate(numbers)
        out["episode_index"][:], out["step_index"][:] = self.dataset.episode_indices[episodes], anchors
        taken = {}
        for name, offsets in self.layout.offsets.items():
            taken[name] = asked = anchors[:, None] + offsets
            if self.layout.pads[name]:
                taken[name] = np.minimum(np.maximum(asked, 0), self.dataset.lengths[episodes, None] - 1)
                np.not_equal(asked, taken[name], out=out[name + PAD_SUFFIX])
        if through:
            through(numbers, episodes, taken, out)
        else:
            steps.read_into(self.dataset, [self.wanted(name, episodes, taken[name], out[name]) for name in taken])
        for name in self.layout.offsets:
            if self.layout.pads[name] == "zero":
                out[name][out[name + PAD_SUFFIX]] = "" if out[name].dtype.hasobject else 0

    def wanted(self, name: str, episodes: np.ndarray, taken: np.ndarray, out: np.ndarray) -> steps.Wanted:
        """Lists one by one the steps, [windows, offsets], that windows of these episodes take of a field."""
        flat = out.reshape(taken.size, *out.shape[2:])
        each = episodes.repeat(taken.shape[1])
        return steps.Wanted(self.dataset.fields[name], each, taken.ravel(), flat, np.arange(taken.size))
