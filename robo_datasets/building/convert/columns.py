"""Makes sense of the values that `read_episode` returns."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from robo_datasets.building.convert.cameras import peek
from robo_datasets.sources.episode import Column
from robo_datasets.store.codecs import images


def flattened(columns: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in columns.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def plain(values: Any) -> Any:
    """Turns another library's array into NumPy's, and one text in any wrapping into `str`."""
    if hasattr(values, "__array__") and not isinstance(getattr(values, "dtype", None), np.dtype):
        values = np.asarray(values)  # Iterating a DataFrame would give the names of its columns.
    if isinstance(values, np.ndarray) and not values.ndim and values.dtype.kind in "USO":
        values = values.item()
    return values.decode(errors="surrogateescape") if isinstance(values, bytes) else values


def with_kind(column: Column, declared: Any) -> Column:
    """Decides an "auto" column's kind, from its declared feature or else from its first value."""
    if column.kind != "auto":
        return column
    values = column.values
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind not in "OS":
        dtype, shape = values.dtype, values.shape[1:]
    elif isinstance(values, Iterable) and not (hasattr(values, "shape") and not len(values.shape)):
        everything, first = peek(values)
        values = values if isinstance(values, Sequence | np.ndarray) else everything
        if isinstance(first, bytes) and images.format_of(first):
            return dataclasses.replace(column, values=values, kind="encoded")
        dtype, shape = (
            (np.asarray(first).dtype, np.shape(first))
            if hasattr(first, "__array_interface__")
            else (np.dtype(object), ())
        )
    else:
        dtype, shape = np.dtype(object), ()
    if declared is not None:
        is_camera = isinstance(declared, tfds.features.Image)
    else:
        looks_like_frame = (len(shape) == 3 and shape[2] in (1, 3, 4)) or (len(shape) == 2 and min(shape) >= 16)
        is_camera = looks_like_frame and dtype.kind == "u" and dtype.itemsize <= 2
    return dataclasses.replace(column, values=values, kind="frames" if is_camera else "tensor")
