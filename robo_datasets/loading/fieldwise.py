"""Applies a transform to chosen fields of a sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from robo_datasets.errors import unknown


def replace_fields(
    sample: Mapping[str, Any],
    fields: Sequence[str],
    change: Callable[[str, np.ndarray], np.ndarray],
    *,
    where: str,
    partial: bool = False,
) -> dict[str, Any]:
    """Returns a new sample with each field changed. With `partial` some may be absent, but not all of them."""
    present = [name for name in fields if name in sample]
    if len(present) < (1 if partial else len(fields)):
        absent = next(name for name in fields if name not in sample)
        raise unknown("field", absent, sample, where=f"the sample given to {where}")
    return {**sample, **{name: change(name, np.asarray(sample[name])) for name in present}}
