"""Mixtures of several datasets' windows."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from robo_datasets.errors import SetupError, counted
from robo_datasets.loading import order
from robo_datasets.loading.layout import PAD_SUFFIX
from robo_datasets.loading.transforms import chain
from robo_datasets.loading.transforms.chain import RandomTransform, Sample, Transform
from robo_datasets.loading.windows import Windows

_ROUND = 1024  # Samples whose sources are shuffled together. Each round ends with every source at its share.


@dataclasses.dataclass(frozen=True)
class _Label:
    index: int

    def __call__(self, sample: Sample) -> Sample:
        return {**sample, "dataset_index": np.array(self.index, np.int64)}


class Mix:
    """Windows of several sources, for `rd.batches`. An epoch has as many samples as the sources together."""

    def __init__(self, sources: Sequence[Windows], weights: Sequence[Fraction]) -> None:
        self._sources, self._weights = sources, weights

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    def map(self, transform: Transform) -> "Mix":
        """As `map` of windows. The sample has its "dataset_index"."""
        return Mix([source.map(transform) for source in self._sources], self._weights)

    def random_map(self, transform: RandomTransform, *, seed: int = 0) -> "Mix":
        return Mix([source.random_map(transform, seed=seed) for source in self._sources], self._weights)


class Schedule:
    """Says which source each of a rank's samples comes from, at any position."""

    def __init__(self, weights: Sequence[Fraction], seed: int) -> None:
        self._seed = seed
        self._parts = [weight and weight / sum(weights[number:]) for number, weight in enumerate(weights)]
        self._held: tuple[int, list[int], np.ndarray] = (-1, [], np.empty(0, np.int64))

    def take(self, start: int, stop: int) -> tuple[np.ndarray, list[int]]:
        """Returns the source at each of these positions, and how many samples each source gave before them."""
        first, skipped = divmod(start, _ROUND)
        before, labels = self._round(first)
        labels = np.concatenate([labels, *(self._round(number)[1] for number in range(first + 1, -(-stop // _ROUND)))])
        given = np.bincount(labels[:skipped], minlength=len(before)).tolist()
        return labels[skipped : skipped + stop - start], [a + b for a, b in zip(before, given, strict=True)]

    def _counts(self, total: int) -> list[int]:
        """Divides a total by the weights, so that no count falls as the total grows."""
        counts = []
        for part in self._parts:
            counts.append(math.floor(total * part))
            total -= counts[-1]
        return counts

    def _round(self, number: int) -> tuple[list[int], np.ndarray]:
        if self._held[0] != number:
            before, after = self._counts(number * _ROUND), self._counts((number + 1) * _ROUND)
            labels = np.repeat(np.arange(len(before)), [b - a for a, b in zip(before, after, strict=True)])
            self._held = number, before, labels[order.shuffled(_ROUND, order.key("round", self._seed, number))]
        return self._held[1:]


def mix(sources: Iterable[Windows], weights: Iterable[float] | None = None) -> Mix:
    """Mixes windows whose samples agree in fields, shapes and types, and adds "dataset_index" to each sample.

    `weights` are shares of the samples, whatever the sources' sizes, and need not add up to 1. By default they follow
    the sizes. Each source goes through all of its windows before it repeats one.
    """
    sources = [] if isinstance(sources, Windows) else list(sources)
    if not sources or not all(isinstance(source, Windows) for source in sources):
        raise SetupError("rd.mix takes a list of results of rd.windows. Put every source in that one list.")
    shares = [float(weight) for weight in (map(len, sources) if weights is None else weights)]
    if len(shares) != len(sources) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise SetupError(
            f"weights={shares} does not suit {counted(len(sources), 'source')}. "
            "Give one finite weight for each, none negative and not all zero."
        )
    first, *others = (chain.signature(chain.as_arrays(source[0])) for source in sources)
    for number, other in enumerate(others, start=1):
        if differences := chain.differences(first, other):
            masks = {name + PAD_SUFFIX for name in differences}
            found = [
                f"{name!r} is {ours} in the first and {theirs} in the second: {_remedy(name, first, other)}."
                for name, (ours, theirs) in differences.items()
                if name not in masks
            ]
            names = [f"source {each} ({sources[each]._table.dataset.name})" for each in (0, number)]
            raise SetupError(f"Cannot mix {names[0]} with {names[1]}. {' '.join(found)}")
    labelled = [source.map(_Label(number)) for number, source in enumerate(sources)]
    return Mix(labelled, [Fraction(share) for share in shares])


def _remedy(name: str, first: chain.Signature, second: chain.Signature) -> str:
    if name not in first or name not in second:
        return "leave it out with fields=, or add or rename it with .map"
    (shape, dtype), (other, _) = first[name], second[name]
    if shape == other:
        return "cast it with .map"
    if shape[:1] != other[:1]:
        return "give both the same length or offsets"
    if len(shape) == len(other) == 4 and shape[3] == other[3]:
        return f"apply .map(rd.Resize({shape[1:3]})) to each source"
    if len(shape) == len(other) == 2 and not dtype.hasobject:
        return f"apply .map(rd.Pack(fields=[{name!r}], positions=..., width={max(shape[1], other[1])})) to each source"
    return "give it one shape with .map"
