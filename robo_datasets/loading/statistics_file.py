"""Reads and writes statistics in the layout of openpi's norm_stats.json.

Our files add `min` and `max`, and mark a field that is itself called `state` or `actions` so that it keeps that name.
openpi passes over keys that it does not know.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from upath import UPath

from robo_datasets import files
from robo_datasets.errors import Error
from robo_datasets.loading.accumulator import FieldStatistics

FILE_NAME = "norm_stats.json"
OPENPI_NAMES = {"observation/state": "state", "action": "actions"}

_OPENPI_KEYS = ("mean", "std", "q01", "q99")
_KEYS = (*_OPENPI_KEYS, "min", "max")
_OWN_NAME = "keep_name"


def file_at(location: files.Location) -> UPath:
    """Takes a file, or as openpi does its folder: one that exists, or a name that ends in a slash."""
    path = files.path(location)
    return path / FILE_NAME if str(location).endswith("/") or path.is_dir() else path


def to_json(stats: Mapping[str, FieldStatistics], *, openpi_only: bool = False) -> bytes:
    """JSON has no NaN, so that becomes null."""
    entries = {}
    for name, field in stats.items():
        entry = {key: getattr(field, key) for key in (_OPENPI_KEYS if openpi_only else _KEYS)}
        if name in OPENPI_NAMES.values():
            entry[_OWN_NAME] = True
        alias = OPENPI_NAMES.get(name, name)
        entries[name if alias in stats else alias] = entry
    content = msgspec.json.encode({"norm_stats": entries}, enc_hook=lambda values: values.tolist())
    return msgspec.json.format(content, indent=2) + b"\n"


def read(file: UPath) -> dict[str, FieldStatistics]:
    if not file.is_file():
        raise Error(f"No statistics file at {file}. Write one with `robo-datasets export norm-stats`.")
    content = files.read_json(file)
    entries = content.get("norm_stats") if isinstance(content, dict) else None
    if not (entries and isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise Error(
            f'{file} holds no statistics under "norm_stats". Give an openpi {FILE_NAME}, or a file from '
            "Statistics.save."
        )
    our_names = {theirs: ours for ours, theirs in OPENPI_NAMES.items() if ours not in entries}
    return {
        key if entry.get(_OWN_NAME) or key not in our_names else our_names[key]: _parse(entry, where=f"{file}, {key!r}")
        for key, entry in entries.items()
    }


def _parse(entry: Mapping[str, Any], *, where: str) -> FieldStatistics:
    arrays = {}
    for key in _KEYS:
        if key in ("mean", "std") and key not in entry:
            raise Error(f"{where} has no {key!r}. Write the file again.")
        if key in ("mean", "std") or entry.get(key) is not None:
            try:
                arrays[key] = np.array(entry[key], np.float64)
            except (TypeError, ValueError, OverflowError) as error:
                raise Error(f"{where}: {key!r} is not an array of numbers ({error}). Write the file again.") from error
            if arrays[key].shape != arrays["mean"].shape:
                raise Error(
                    f"{where}: {key!r} has shape {list(arrays[key].shape)} but 'mean' has "
                    f"{list(arrays['mean'].shape)}. Write the file again."
                )
    if (arrays["std"] < 0).any():
        raise Error(f"{where}: 'std' holds {np.nanmin(arrays['std'])}, which is negative. Write the file again.")
    return FieldStatistics(**arrays)
