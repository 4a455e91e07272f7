"""Applies a transform to chosen fields of a sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from robo_datasets.errors import SetupError, unknown


def replace_fields(
    sample: Mapping[str, Any],
    fields: Sequence[str],
    change: Callable[[str, np.ndarray], np.ndarray],
    *,
    where: str,
    partial: bool = False,
) -> dict[str, Any]:
    """Returns a new sample with each field changed. With `partial` some may be absent, but not all of them."""
    check_sample(sample, where=where)
    present = [name for name in fields if name in sample]
    if len(present) < (1 if partial else len(fields)):
        absent = next(name for name in fields if name not in sample)
        raise unknown("field", absent, sample, where=f"the sample given to {where}")
    return {**sample, **{name: change(name, to_array(sample[name])) for name in present}}


def check_sample(sample: object, *, where: str) -> None:
    if not isinstance(sample, Mapping):
        raise SetupError(
            f"{where} takes a dict of fields, not {type(sample).__name__}. Give one such as {{'action': values}}."
        )


def to_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except NotImplementedError as error:  # A symbolic tensor.
        raise SetupError(
            "This transform runs on NumPy arrays, not inside tf.data. Map it over rd.windows, and take "
            "rd.batches(...).as_dataset() of those."
        ) from error
