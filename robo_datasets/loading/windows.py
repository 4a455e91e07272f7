"""Windows of steps by random access."""

import dataclasses
import pickle
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from robo_datasets import files
from robo_datasets.errors import SetupError, counted
from robo_datasets.loading.episodes import position_of
from robo_datasets.loading.layout import GOAL_INDEX, GOAL_PREFIX, Goal, Layout, Offsets, Pads, whole_number
from robo_datasets.loading.member import Column, Member
from robo_datasets.loading.table import Table
from robo_datasets.loading.transforms import chain
from robo_datasets.loading.transforms.chain import RandomTransform, Sample, Stage, Transform
from robo_datasets.loading.transforms.resize import Resize
from robo_datasets.selection import EpisodeChoice, choose_fields
from robo_datasets.store.dataset import Dataset


class Windows:
    """A sequence of samples that pickles and holds no open file.

    A sample is a flat dict of arrays that belong to the caller: each field, [offsets, *shape], its "<field>_is_pad",
    [offsets], and the scalars "episode_index" and "step_index", which is the anchor.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._table: Table | None = None

    def __len__(self) -> int:
        return self._member.count

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Reads several samples together. A PyTorch `DataLoader` calls this with each batch."""
        numbers = [position_of(index, len(self), "window") for index in indices]
        self._table = self._table or Table([self._member])
        arrays = self._table.read(np.array(numbers, np.int64), epochs=np.zeros(len(numbers), np.int64))
        samples = ({name: array[row, ...] for name, array in arrays.items()} for row in range(len(numbers)))
        return [
            chain.apply(self._member.stages, sample, seed=0, epoch=0, window=number)
            for sample, number in zip(samples, numbers, strict=True)
        ]

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'window')} of {self._member.dataset.name}: {', '.join(self._member.columns)}>"

    def __getstate__(self) -> dict[str, Any]:
        import loky

        # Plain pickle refuses a lambda, and a spawned worker cannot import a function from a notebook.
        stages = pickle.dumps(loky.wrap_non_picklable_objects(self._member.stages, keep_wrapper=False))
        return {"member": dataclasses.replace(self._member, stages=()), "stages": stages}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._member, self._table = dataclasses.replace(state["member"], stages=pickle.loads(state["stages"])), None

    def map(self, transform: Transform) -> "Windows":
        """Returns these windows with `transform(sample)` applied. It may edit the sample, and must return one."""
        member = self._member
        if isinstance(transform, Resize):
            return Windows(transform._after(member))
        fold = vars(type(transform)).get("_fold")  # Not inherited: a subclass may do something else.
        folded = fold(transform, member) if fold and not member.stages else None
        return Windows(folded or member.then(Stage(transform)))

    def random_map(self, transform: RandomTransform, *, seed: int = 0) -> "Windows":
        """As `map`, with `transform(sample, rng)`.

        The generator is fixed by `seed`, the window's number and, under `rd.batches`, its seed and the epoch.
        Indexing has no epoch: there, only a new `seed` gives new draws.
        """
        return Windows(self._member.then(Stage(transform, whole_number("seed", seed, least=0))))

    def _signature(self) -> chain.Signature:
        """Describes a sample. Only a stage makes it read one."""
        return chain.signature(chain.as_arrays(self[0])) if self._member.stages else self._member.signature()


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
    goal: Goal | None = None,
) -> Windows:
    """Opens the windows of a built dataset, by name or folder. No window crosses an episode.

    Args:
        split: As in TFDS: a name, "all", "train+eval", "train[:95%]" or one of `tfds.even_splits`.
        length: Takes offsets 0 to length - 1 of each field.
        offsets: In place of `length`, the steps to take, counted from the anchor: a list, or a list by field or group.
        fields: Fields, or groups such as "observation". By default all, or those in `offsets`.
        stride: Steps from one anchor to the next, counted from an episode's first window.
        pad: Without it, only windows wholly inside an episode exist. With "edge" (the nearest step) or "zero"
            (zeros, or empty text) every step anchors one. In a dict by field, one left out must lie inside.
        max_pad: The most steps that a window may hang over the start and the end.
        max_per_episode: Keeps the first so many windows of each episode.
        episodes: Keeps only these values of `episode_index`.
        goal: An `rd.Goal`, which adds a later step of the episode to each sample.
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
    counts = layout.counts(lengths)
    if not counts.any():
        raise SetupError(
            f"A window needs an episode of {counted(layout.first + layout.tail + 1, 'step')}, and the longest chosen "
            f"from split {split!r} of {dataset.name} has {lengths.max(initial=0):,}. Shorten the window, or pad it "
            "with pad='edge'."
        )
    columns = {key: Column.of(dataset.fields[key], steps, layout.pads[key]) for key, steps in layout.offsets.items()}
    if goal is not None:
        columns |= _goal_columns(goal, dataset, columns)
    episodes, count = chosen[counts > 0], int(counts.sum())
    return Windows(Member(dataset=dataset, layout=layout, episodes=episodes, count=count, columns=columns, goal=goal))


def _goal_columns(goal: Goal, dataset: Dataset, others: Collection[str]) -> dict[str, Column]:
    if not isinstance(goal, Goal):
        raise SetupError(f"goal={goal!r} is not a goal. Give one such as rd.Goal(['observation/image']).")
    names = choose_fields(goal.fields, dataset.fields, where=dataset.name)
    columns = {GOAL_PREFIX + name: Column.of(dataset.fields[name]) for name in names}
    if taken := [name for name in (GOAL_INDEX, *columns) if name in others]:
        raise SetupError(
            f"In {dataset.name}, the field {taken[0]!r} has a name that goals use. Leave it out of `fields`."
        )
    return columns
