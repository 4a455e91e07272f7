"""Writes openpi's `norm_stats.json`."""

import numpy as np

from robo_datasets import files
from robo_datasets.errors import Error, SetupError, listed
from robo_datasets.export.output import writing
from robo_datasets.loading.accumulator import name_dimensions
from robo_datasets.loading.statistics import statistics
from robo_datasets.loading.statistics_file import OPENPI_NAMES, file_at, to_json
from robo_datasets.selection import EpisodeChoice
from robo_datasets.store.dataset import Dataset


def policy_fields(dataset: Dataset) -> list[str]:
    """Returns those of the state and the action that the dataset has, refusing one that has neither."""
    fields = [name for name in OPENPI_NAMES if name in dataset.fields]
    if not fields:
        raise SetupError(
            f"{dataset.name} has no 'observation/state' and no 'action'; its fields are "
            f"{listed(list(dataset.fields), most=30)}. For other fields, use rd.statistics in Python."
        )
    return fields


def export_norm_stats(
    dataset: Dataset, output: files.Location, *, split: str = "train", episodes: EpisodeChoice | None = None
) -> list[str]:
    """Writes the statistics of the stored state and action. Returns lines to report."""
    stats = statistics(dataset.folder, split=split, episodes=episodes, fields=policy_fields(dataset))
    for name, field in stats.items():
        if field.mean.ndim != 1:
            raise SetupError(
                f"{name!r} of {dataset.name} has shape {list(field.mean.shape)}, but openpi takes vectors. "
                "Reshape it in a window transform, and save rd.statistics of those windows."
            )
        if (empty := np.isnan(field.mean)).any():
            raise Error(
                f"{dataset.name} has no finite value in {name_dimensions(name, empty)}, which openpi cannot "
                "normalise. Mend the recording, or choose other episodes."
            )
    file = file_at(output)
    with writing(file) as temporary:
        temporary.write_bytes(to_json(stats, openpi_only=True))
    notes = [f"Wrote {file}: {', '.join(OPENPI_NAMES[name] for name in stats)}"]
    return notes + [f"Left out, as the dataset lacks it: {name}" for name in OPENPI_NAMES if name not in stats]
