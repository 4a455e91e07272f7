"""Builds small datasets from arrays through the real pipeline, and reads any dataset back with stock TFDS."""

from pathlib import Path

import numpy as np

import robo_datasets as rd


def episode(steps, seed=0, size=(8, 12)):
    rng = np.random.default_rng(seed)
    return {
        "observation/image": rng.integers(0, 256, (steps, *size, 3), dtype=np.uint8),
        "observation/state": rng.normal(size=(steps, 3)).astype(np.float32),
        "action": rng.normal(size=(steps, 2)).astype(np.float32),
    }


def build(data_dir, episodes, /, *, name="toy", splits=None, rate_hz=10, **options):
    """Builds a list of {field: column} and returns the folder. All are `train` unless `splits` lists sides."""

    class Toy(rd.Builder, skip_registration=True):
        VERSION, RATE_HZ = "1.0.0", rate_hz

        def list_episodes(self, source):
            sides = splits or ["train"] * len(episodes)
            return [rd.EpisodeRef(f"episode_{i}", (i,), split=side, fingerprint="") for i, side in enumerate(sides)]

        def read_episode(self, episode):
            return episodes[episode.location[0]]

    return Path(rd.build(Toy, name=name, data_dir=data_dir, **{"workers": 1, **options}).data_dir)


def flatten(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value})
    return flat


def read_with_tfds(folder, split="all"):
    """Returns each record as {field: column, "episode_metadata/NAME": value}, in source order."""
    import tensorflow_datasets as tfds

    records = []
    for record in tfds.builder_from_directory(str(folder)).as_dataset(split=split):
        steps = record.pop("steps")
        columns = flatten(steps.batch(int(steps.cardinality())).get_single_element()) | flatten(record)
        records.append({name: value.numpy() for name, value in columns.items()})
    return sorted(records, key=lambda r: (r["episode_metadata/episode_index"], r["episode_metadata/first_step"]))
