"""Mixtures of several datasets' windows."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

from robo_datasets.errors import SetupError, counted
from robo_datasets.loading.layout import PAD_SUFFIX
from robo_datasets.loading.member import Column, Member
from robo_datasets.loading.transforms import chain
from robo_datasets.loading.transforms.chain import RandomTransform, Sample, Signature, Transform
from robo_datasets.loading.transforms.rename import Rename
from robo_datasets.loading.windows import Windows

DATASET_INDEX = "dataset_index"

AnyMix = TypeVar("AnyMix", bound="Mix")


@dataclasses.dataclass(frozen=True, eq=False)
class _Add:
    """Adds the same values to every sample of a source: its number, and zeros for the fields that it lacks."""

    values: Mapping[str, np.ndarray]

    def __call__(self, sample: Sample) -> Sample:
        return sample | {name: value.copy() for name, value in self.values.items()}

    def _fold(self, member: Member) -> Member | None:
        if self.values.keys() & member.signature().keys():
            return None
        constants, columns = dict(self.values), dict(member.columns)
        for name, value in self.values.items():
            mask = self.values.get(name + PAD_SUFFIX)
            if mask is not None and value.ndim and mask.shape == value.shape[:1] and mask.dtype == bool:
                offsets = np.zeros(len(mask), np.int64)
                columns[name] = Column(field=None, shape=value.shape[1:], dtype=value.dtype, offsets=offsets)
                del constants[name], constants[name + PAD_SUFFIX]
        return dataclasses.replace(member, columns=columns, constants=constants)


class Mix:
    """Windows of several sources, for `rd.batches`. An epoch has as many samples as the sources together.

    It takes the arguments of `rd.mix`. A subclass keeps its type and attributes through `map` and `random_map`.
    """

    def __init__(
        self, sources: Iterable[Windows], weights: Iterable[float] | None = None, *, fill_missing: bool = False
    ) -> None:
        sources = [] if isinstance(sources, Windows) else list(sources)
        if not sources or not all(isinstance(source, Windows) for source in sources):
            raise SetupError("rd.mix takes a list of results of rd.windows. Put every source in that one list.")
        shares = [float(weight) for weight in (map(len, sources) if weights is None else weights)]
        if len(shares) != len(sources) or not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise SetupError(
                f"weights={shares} does not suit {counted(len(sources), 'source')}. "
                "Give one finite weight for each, none negative and not all zero."
            )
        signatures = [source._signature() for source in sources]
        _check_alike(sources, signatures, shared_only=fill_missing)
        fills = _fills(signatures) if fill_missing else [{} for _ in sources]
        filled = [own | chain.signature(fill) for own, fill in zip(signatures, fills, strict=True)]
        _check_alike(sources, filled, shared_only=False)
        self._sources = [
            source.map(_Add(fill | {DATASET_INDEX: np.array(number, np.int64)}))
            for number, (source, fill) in enumerate(zip(sources, fills, strict=True))
        ]
        self._weights = [Fraction(share) for share in shares]
        self._filled = [set(fill) for fill in fills]

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    def __repr__(self) -> str:
        return f"<mix of {counted(len(self), 'window')} from {counted(len(self._sources), 'source')}>"

    def map(self: AnyMix, transform: Transform) -> AnyMix:
        """As `map` of windows. The sample has its "dataset_index"."""
        mapped = copy.copy(self)
        mapped._sources = [source.map(transform) for source in self._sources]
        if isinstance(transform, Rename):
            mapped._filled = [{transform._match(name, ())[1] for name in names} for names in self._filled]
        return mapped

    def random_map(self: AnyMix, transform: RandomTransform, *, seed: int = 0) -> AnyMix:
        """As `random_map` of windows."""
        mapped = copy.copy(self)
        mapped._sources = [source.random_map(transform, seed=seed) for source in self._sources]
        return mapped


def mix(sources: Iterable[Windows], weights: Iterable[float] | None = None, *, fill_missing: bool = False) -> Mix:
    """Mixes windows whose samples agree in fields, shapes and types, and adds "dataset_index" to each sample.

    Args:
        weights: Shares of the samples, whatever the sources' sizes. They need not add up to 1, and by default follow
            the sizes. Each source goes through all of its windows before it repeats one, and the shares are met
            every 1,024 samples of a rank.
        fill_missing: Gives a source zeros, or empty text, for each field that it lacks, with "<field>_is_pad" all
            true. A field that has no such mask, as a goal has not, gets a scalar one in every source.
    """
    return Mix(sources, weights, fill_missing=fill_missing)


def _fills(signatures: Sequence[Signature]) -> list[dict[str, np.ndarray]]:
    """Returns what to add to the samples of each source, so that all have every field."""
    union = {name: kind for signature in signatures for name, kind in signature.items()}
    masks = {name + PAD_SUFFIX for name in union}
    fills: list[dict[str, np.ndarray]] = [{} for _ in signatures]
    for name, kind in union.items():
        if name in masks or name == DATASET_INDEX or all(name in signature for signature in signatures):
            continue
        mask, zeros = name + PAD_SUFFIX, chain.zeros(*kind)
        shape, dtype = union.get(mask, ((), np.dtype(bool)))
        for signature, fill in zip(signatures, fills, strict=True):
            if name not in signature:
                fill |= {name: zeros, mask: np.ones(shape, dtype)}
            elif mask not in union:
                fill[mask] = np.array(False)
    return fills


def _check_alike(sources: Sequence[Windows], signatures: Sequence[Signature], *, shared_only: bool) -> None:
    """Compares each source with the first, and with the first that has each of its fields."""
    first_with: dict[str, int] = {}
    for number, second in enumerate(signatures):
        for other in sorted({0, *(first_with.setdefault(name, number) for name in second)}):
            first = signatures[other]
            differences = chain.differences(first, second)
            masks = {name + PAD_SUFFIX for name in differences}
            if found := [
                f"{name!r} is {ours} in the first and {theirs} in the second: {_remedy(name, first, second)}."
                for name, (ours, theirs) in differences.items()
                if name not in masks and (not shared_only or (name in first and name in second))
            ]:
                names = [f"source {each} ({sources[each]._member.dataset.name})" for each in (other, number)]
                raise SetupError(f"Cannot mix {names[0]} with {names[1]}. {' '.join(found)}")


def _remedy(name: str, first: Signature, second: Signature) -> str:
    if name not in first or name not in second:
        if name.endswith(PAD_SUFFIX):
            return "make the transforms keep it, or drop it from both"
        return "leave it out with fields=, rename it with .map(rd.Rename(...)), or give fill_missing=True"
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
