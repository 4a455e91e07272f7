"""Writes tiny zarr and npz sources as their real writers would."""

import numpy as np
import zarr
from numcodecs import Blosc

BLOSC = Blosc("zstd", 5, Blosc.BITSHUFFLE)


def write_zarr(path, arrays, lengths, *, rows=4, zarr_format=2, empty_chunks=True, **options):
    root = zarr.open_group(str(path), mode="w", zarr_format=zarr_format)
    options = {"compressors": BLOSC, **options} if zarr_format == 2 else options
    for name, values in arrays.items():
        settings = {"chunks": (rows, *values.shape[1:]), "config": {"write_empty_chunks": empty_chunks}, **options}
        root.create_array(f"data/{name}", shape=values.shape, dtype=values.dtype, **settings)[:] = values
    root.create_array("meta/episode_ends", data=np.cumsum(lengths))
    return path


def pusht_arrays(steps, *, seed=0, dtype=np.float32, side=8):
    rng = np.random.default_rng(seed)
    shapes = {"state": (5,), "action": (2,), "keypoint": (9, 2), "n_contacts": (1,)}
    arrays = {name: rng.uniform(1, 512, (steps, *shape)).astype(np.float32) for name, shape in shapes.items()}
    return {"img": rng.integers(0, 256, (steps, side, side, 3)).astype(dtype), **arrays}


def write_pusht(path, lengths=(5, 1, 7), **options):
    arrays = pusht_arrays(sum(lengths))
    write_zarr(path, arrays, lengths, **options)
    return arrays


def rollout(steps, seed=0, side=8):
    """Returns the arrays of one file as zacwellmer writes them."""
    rng = np.random.default_rng(seed)
    return {
        "obs": rng.integers(0, 256, (steps, side, side, 3), dtype=np.uint8),
        "action": rng.uniform(-1, 1, (steps, 3)).astype(np.float16),
        "reward": rng.normal(size=steps).astype(np.float16),
        "done": np.arange(steps) == steps - 1,
        "N": np.full(steps, 300 + seed, np.uint16),
    }


def write_rollouts(folder, lengths=(4, 6, 3, 5, 2, 7)):
    folder.mkdir(parents=True, exist_ok=True)
    episodes = [rollout(steps, seed) for seed, steps in enumerate(lengths)]
    for number, arrays in enumerate(episodes):
        np.savez_compressed(folder / f"{number}.npz", **arrays)
    return episodes


def shard_bytes(folder):
    return {file.name: file.read_bytes() for file in sorted(folder.glob("*-of-*"))}


def is_published(data_dir):
    return any(data_dir.rglob("dataset_info.json"))
