"""Scales fields by their statistics, with openpi's formulas, and scales them back."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from robo_datasets.errors import SetupError, unknown
from robo_datasets.loading.accumulator import FieldStatistics, name_dimensions
from robo_datasets.loading.member import Member
from robo_datasets.loading.transforms.chain import replace_fields
from robo_datasets.selection import choose_fields

Mode = Literal["zscore", "quantile", "minmax"]

_EPSILON = 1e-6
_NEEDS = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "minmax": ("min", "max")}


@dataclasses.dataclass(frozen=True)
class _Scale:
    """One field's arrays, each of one step's shape."""

    origin: np.ndarray
    spread: np.ndarray
    scaled: np.ndarray  # False where values pass through.


class Normalize:
    """Scales the trailing axes of each field, so it takes a step, a window or a batch.

    Statistics wider than the data are cut to fit, which suits older openpi files that are padded to 32. Results are
    float32, unless the input is float64. A constant dimension becomes 0 under "zscore", and otherwise -1.

    Args:
      stats: From `statistics` or `Statistics.load`.
      fields: Those to scale; by default every field of `stats`.
      mode: "zscore" is (x - mean) / (std + 1e-6). "quantile" maps q01..q99, and "minmax" min..max, to -1..1.
      mask: A boolean for each dimension, or a dict of those by field. Where it is False, values pass through.
      clip: Limits scaled values to -clip..clip, or to a (low, high) pair. True is 1. `inverse` cannot undo that.
    """

    def __init__(
        self,
        stats: Mapping[str, FieldStatistics],
        fields: Sequence[str] | None = None,
        *,
        mode: Mode = "zscore",
        mask: ArrayLike | Mapping[str, ArrayLike] | None = None,
        clip: float | tuple[float, float] | None = None,
    ) -> None:
        if not isinstance(stats, Mapping) or not all(isinstance(each, FieldStatistics) for each in stats.values()):
            raise SetupError(
                f"Normalize takes the whole result of rd.statistics or rd.Statistics.load, not {type(stats).__name__}."
            )
        if mode not in _NEEDS:
            raise unknown("mode", str(mode), _NEEDS)
        names = choose_fields(stats if fields is None else fields, stats, where="the statistics")
        if not names:
            raise SetupError("Normalize needs at least one field.")
        masks = mask if isinstance(mask, Mapping) else dict.fromkeys(names, mask)
        if strays := [name for name in masks if name not in names]:
            raise unknown("field", strays[0], names, where="the fields to normalise, though `mask` names it")
        self._mode, self._bounds = mode, _bounds(clip)
        self._scales = {name: _scale(name, stats[name], mode, masks.get(name)) for name in names}
        if self._bounds is None:
            for name, scale in self._scales.items():
                _warn_of_flat_dimensions(name, stats[name], scale)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return replace_fields(sample, list(self._scales), self._forward, where="Normalize")

    def inverse(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Scales back those of the fields that the sample holds. Columns past the statistics pass through."""
        return replace_fields(sample, list(self._scales), self._backward, where="Normalize.inverse", partial=True)

    def _fold(self, member: Member) -> Member | None:
        return member.changed(list(self._scales), self._forward)

    def _forward(self, name: str, values: np.ndarray) -> np.ndarray:
        scale = self._fitted(name, values.shape, widen=False)
        result = (values.astype(np.float64) - scale.origin) / scale.spread
        if self._mode != "zscore":
            result = result * 2 - 1
        if self._bounds:
            result = np.clip(result, *self._bounds)
        return _merged(scale, result, values)

    def _backward(self, name: str, values: np.ndarray) -> np.ndarray:
        scale = self._fitted(name, values.shape, widen=True)
        exact = values.astype(np.float64)  # NumPy 1 would otherwise work in float32 beside a scalar.
        unit = exact if self._mode == "zscore" else (exact + 1) / 2
        return _merged(scale, unit * scale.spread + scale.origin, values)

    def _fitted(self, name: str, shape: tuple[int, ...], *, widen: bool) -> _Scale:
        """Returns the field's scale with its last axis as wide as the data's."""
        scale = self._scales[name]
        known = scale.origin.shape
        found = shape[max(len(shape) - len(known), 0) :]
        if found == known:
            return scale
        if len(found) != len(known) or found[:-1] != known[:-1] or (found[-1] > known[-1] and not widen):
            raise SetupError(
                f"The statistics of {name!r} have shape {list(known)}, but a step of the data has shape {list(found)}. "
                "Use statistics of this dataset, and normalise before packing."
            )
        fit = functools.partial(_with_width, width=found[-1])
        # openpi gives extra columns a mean of 0 and a std of 1 under z-score, and leaves them alone otherwise.
        return _Scale(fit(scale.origin, 0), fit(scale.spread, 1 + _EPSILON), fit(scale.scaled, self._mode == "zscore"))


def _with_width(array: np.ndarray, fill: float, *, width: int) -> np.ndarray:
    fitted = np.full((*array.shape[:-1], width), fill, array.dtype)
    fitted[..., : array.shape[-1]] = array[..., :width]
    return fitted


def _merged(scale: _Scale, result: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(scale.scaled, result, values).astype(np.float64 if values.dtype == np.float64 else np.float32)


def _bounds(clip: float | tuple[float, float] | None) -> tuple[float, float] | None:
    if clip is None or clip is False:
        return None
    ends = np.array(clip, np.float64)
    low, high = ends.tolist() if ends.shape == (2,) else (-ends.max(initial=0), ends.max(initial=0))
    if ends.shape not in ((), (2,)) or not low < high:
        raise SetupError(f"clip={clip!r} leaves no range. Give a positive number, or (low, high).")
    return low, high


def _scale(name: str, stats: FieldStatistics, mode: Mode, mask: ArrayLike | None) -> _Scale:
    origin, other = (getattr(stats, key) for key in _NEEDS[mode])
    if origin is None or other is None:
        raise SetupError(
            f"Mode {mode!r} needs the {' and '.join(_NEEDS[mode])} of {name!r}, which these statistics lack. "
            "Choose another mode, or take statistics from the dataset."
        )
    scaled = np.ones(origin.shape, bool) if mask is None else np.array(mask)
    if scaled.ndim == origin.ndim == 1 and len(scaled) < len(origin) and not stats.std[len(scaled) :].any():
        scaled = _with_width(scaled, False, width=len(origin))  # Older openpi files are padded to 32 with zeros.
    if scaled.shape != origin.shape or not np.isin(scaled, (0, 1)).all():
        raise SetupError(
            f"The mask of {name!r} is {scaled.dtype} {list(scaled.shape)}, but its statistics have shape "
            f"{list(origin.shape)}. Give True or False for each dimension."
        )
    scaled = scaled.astype(bool)
    spread = other if mode == "zscore" else other - origin
    if (unusable := scaled & ~(np.isfinite(origin) & np.isfinite(spread))).any():
        raise SetupError(
            f"The statistics of {name_dimensions(name, unusable)} are not finite, as the data had no number there. "
            "Leave it unscaled with `mask`."
        )
    return _Scale(np.where(scaled, origin, 0.0), np.where(scaled, spread + _EPSILON, 1.0), scaled)


def _warn_of_flat_dimensions(name: str, stats: FieldStatistics, scale: _Scale) -> None:
    flat = stats.std <= _EPSILON
    if stats.q01 is not None and stats.q99 is not None:
        flat = flat | (stats.q99 - stats.q01 <= _EPSILON)
    if (flat := flat & scale.scaled).any():
        warnings.warn(
            f"No spread in {name_dimensions(name, flat)}: constant, or constant but for rare steps, so any other value "
            "can be scaled to a huge one. Give Normalize a `mask` to leave these unscaled, or `clip` to bound them.",
            stacklevel=3,
        )
