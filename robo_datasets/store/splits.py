"""TFDS's ways to name part of a dataset, such as "train[:95%]+eval" and `tfds.even_splits`, without TFDS."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from robo_datasets.errors import SetupError, counted, unknown
from robo_datasets.store.manifest import Manifest

_PART = re.compile(r"(?P<name>[^\[\]]*)(?:\[(?P<slice>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?:(?P<value>-?[\d_.]+)(?P<unit>%|shard)?)?")


class _Sizes(NamedTuple):
    """What TFDS's own split objects ask of a `SplitInfo`."""

    num_examples: int
    shard_lengths: Sequence[int]


def records(split: Any, manifest: Manifest) -> list[range]:
    """Returns the records that TFDS reads for a split, in its order, numbered through the manifest's shards."""
    sizes, firsts, total = {}, {}, 0
    for name, shards in manifest.splits.items():
        lengths = [shard.records for shard in shards]
        sizes[name], firsts[name] = _Sizes(sum(lengths), lengths), total
        total += sum(lengths)
    try:
        if hasattr(split, "to_absolute"):  # From `tfds.even_splits`, or a `tfds.core.ReadInstruction`.
            spans = [(str(each.splitname), each.from_, each.to) for each in split.to_absolute(sizes)]
        else:
            parts = [part.strip() for part in str(split).split("+")]
            parts = [name for part in parts for name in (sizes if part == "all" else [part])]
            spans = [_span(part, sizes, where=manifest.full_name) for part in parts]
        bounds = [slice(start, stop).indices(sizes[name].num_examples) for name, start, stop in spans]
        if any(stop < start for start, stop, _ in bounds):  # TFDS gives nothing, or the rest of a shard.
            raise ValueError("a slice ends before it starts")
    except SetupError:
        raise
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise SetupError(
            f"Cannot read split={split!r} of {manifest.full_name} ({error}). "
            "Give one such as 'train', 'train+eval', 'train[:95%]', 'train[10:20]' or 'train[2shard]'."
        ) from error
    return [range(firsts[name], firsts[name] + sizes[name].num_examples)[start:stop] for name, start, stop in spans]


def episodes(split: Any, manifest: Manifest, first_records: np.ndarray, stop_records: np.ndarray) -> np.ndarray:
    """Returns the positions of a split's episodes, each once, given the records that every episode takes.

    An episode of several records goes whole with its first, so slices that share no record share no episode.
    """
    chosen = np.zeros(int(stop_records.max(initial=0)), bool)
    for span in records(split, manifest):
        chosen[span.start : span.stop] = True
    before = np.append(0, chosen.cumsum())
    taken = before[stop_records] - before[first_records]
    if cut := np.count_nonzero((taken > 0) & (taken < stop_records - first_records)):
        warnings.warn(
            f"split={split!r} cuts through {counted(int(cut), 'long episode')} of {manifest.full_name}. TFDS would "
            "give some of the records of each. Here an episode goes whole to the slice that has its first record.",
            stacklevel=4,
        )
    return np.flatnonzero(chosen[first_records])


def _span(part: str, sizes: Mapping[str, _Sizes], *, where: str) -> tuple[str, int | None, int | None]:
    """Returns a split's name, and the bounds of a slice of its records."""
    if not (match := _PART.fullmatch(part)):
        raise ValueError("its brackets do not match")
    name, text = match["name"], match["slice"]
    if name == "all":
        raise ValueError("'all' takes no slice")
    if name not in sizes:
        raise unknown("split", name, [*sizes, "all"], where=where)
    if text is None:
        return name, None, None
    bounds = [bound for each in text.split(":") if (bound := _BOUND.fullmatch(each))]
    units = {bound["unit"] for bound in bounds} - {None}  # A bare number takes the other's unit.
    if len(bounds) != text.count(":") + 1 or len(bounds) > 2 or len(units) > 1 or not text.strip(":"):
        raise ValueError(f"[{text}] is no slice")
    count, lengths = sizes[name]
    values = [bound["value"] for bound in bounds]
    if len(bounds) == 1:
        if units != {"shard"}:
            raise ValueError("only a shard can be chosen without a colon")
        values.append(str(int(values[0]) + 1))
    if units == {"%"}:
        if any(abs(float(value)) > 100 for value in values if value):
            raise ValueError("percentages run from -100 to 100")
        start, stop = (round(float(value) * count / 100) if value else None for value in values)
    else:
        start, stop = (int(value) if value else None for value in values)
    if units == {"shard"}:
        stop = stop if stop is None or stop > 0 else len(lengths) + stop  # As in TFDS, 0 is the end.
        return name, sum(lengths[: start or 0]), sum(lengths[:stop])
    if max(abs(start or 0), abs(stop or 0)) > count:
        raise ValueError(f"{name!r} has only {counted(count, 'record')}")
    return name, start, stop
