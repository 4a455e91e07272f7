"""Accumulates one field's statistics from runs of steps, in bounded memory."""

import dataclasses
import math

import numpy as np

from robo_datasets.errors import listed

EXACT_STEPS = 10_000_000  # Past this many steps, quantiles come from a random sample of this size.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FieldStatistics:
    """Float64 arrays of one step's shape. `std` is the population value. Those that a loaded file lacks are None."""

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray | None = None
    max: np.ndarray | None = None
    q01: np.ndarray | None = None
    q99: np.ndarray | None = None


def name_dimensions(field: str, marked: np.ndarray) -> str:
    """Names the marked dimensions of a field for a message, as in "dimensions 0, 2 of 'action'"."""
    if not marked.ndim:
        return repr(field)
    places = [place[0] if marked.ndim == 1 else place for place in np.argwhere(marked).tolist()]
    return f"dimension{'s' if len(places) > 1 else ''} {listed(places, most=32)} of {field!r}"


class Accumulator:
    """Pools `steps` steps of one shape, leaving out each NaN and infinite value.

    The 1% and 99% quantiles depend only on the lowest and highest hundredth of the values, so only those are kept.
    """

    def __init__(self, shape: tuple[int, ...], steps: int) -> None:
        self.shape = shape
        self._steps, self._sampled_steps, self._seen = steps, min(steps, EXACT_STEPS), 0
        size = math.prod(shape)
        self._count, self._sampled_count = np.zeros((2, size), np.int64)
        self._mean, self._squares = np.zeros((2, size))
        self._min, self._max = np.full((2, size), np.nan)
        self._low, self._negated_high = (_Lowest(self._sampled_steps // 100 + 3) for _ in range(2))
        self._rng = np.random.default_rng(0)

    @property
    def left_out(self) -> np.ndarray:
        """How many values of each dimension were not finite."""
        return (self._seen - self._count).reshape(self.shape)

    def add(self, steps: np.ndarray) -> None:
        """Adds values of shape [n, *shape]."""
        values = steps.reshape(len(steps), -1).T.astype(np.result_type(steps.dtype, np.float32), order="C")
        finite = np.isfinite(values)
        values[~finite] = np.nan
        self._min = np.fmin(self._min, np.fmin.reduce(values, axis=1))
        self._max = np.fmax(self._max, np.fmax.reduce(values, axis=1))
        self._add_moments(values, finite)

        before, self._seen = self._seen, self._seen + len(steps)
        if self._sampled_steps < self._steps:
            share = self._seen * self._sampled_steps // self._steps - before * self._sampled_steps // self._steps
            chosen = self._rng.choice(len(steps), share, replace=False, shuffle=False)
            values, finite = values[:, chosen], finite[:, chosen]
        self._sampled_count += finite.sum(axis=1)
        self._low.add(values)
        self._negated_high.add(-values)

    def result(self) -> FieldStatistics:
        """Returns the statistics, which are NaN for a dimension with no finite value."""
        count = np.where(self._count, self._count, np.nan)
        flat = {
            "mean": np.where(self._count, self._mean, np.nan),
            "std": np.sqrt(self._squares / count),
            "min": self._min,
            "max": self._max,
            "q01": self._low.first_percentile(self._sampled_count),
            "q99": 0.0 - self._negated_high.first_percentile(self._sampled_count),
        }
        return FieldStatistics(**{name: values.reshape(self.shape) for name, values in flat.items()})

    def _add_moments(self, values: np.ndarray, finite: np.ndarray) -> None:
        # Two passes over the run, then Chan's merge: a plain sum of squares would cancel far from zero.
        count = finite.sum(axis=1)
        mean = values.sum(axis=1, dtype=np.float64, where=finite) / np.maximum(count, 1)
        squares = np.square(values - mean[:, None]).sum(axis=1, where=finite)
        shift, weight = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += squares + shift**2 * self._count * weight
        self._mean += shift * weight
        self._count += count


class _Lowest:
    """Keeps the lowest values of each row. NaN sorts last, so it never displaces a number."""

    def __init__(self, keep: int) -> None:
        self._keep, self._held = keep, 0
        self._runs: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        self._runs.append(values)
        self._held += values.shape[1]
        if self._held >= 2 * self._keep:
            pooled = np.concatenate(self._runs, axis=1)
            pooled.partition(self._keep, axis=1)
            self._runs, self._held = [pooled[:, : self._keep].copy()], self._keep

    def first_percentile(self, counts: np.ndarray) -> np.ndarray:
        """Interpolates as `np.quantile` does, given how many numbers each row has had."""
        lowest = np.sort(np.concatenate(self._runs, axis=1), axis=1)
        position = 0.01 * np.maximum(counts - 1, 0)
        below, above = (
            lowest[np.arange(len(lowest)), rounded(position).astype(int)].astype(np.float64)
            for rounded in (np.floor, np.ceil)
        )
        percentile: np.ndarray = below + (above - below) * (position % 1)
        return percentile
