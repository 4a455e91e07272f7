"""Our side of the comparison, under the same clock as the peers, and the limit that the codecs set."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import robo_datasets as rd
from benchmarks import video
from benchmarks.build import codecs_alone
from benchmarks.harness import CORES, Figures
from benchmarks.peer_jobs import BATCH_SIZE, JOBS, time_batches
from robo_datasets.store.codecs import images
from robo_datasets.store.codecs.codec import Run
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field


def build(job_name: str, source: str, folder: str) -> Figures:
    """Builds every field, where the peers write only the frames, state and action."""
    what: dict[str, Any] = {"dataset": "pusht", "source": source} if job_name == "pusht" else {"dataset": source}
    options, episodes = {**what, "data_dir": folder, "workers": CORES}, JOBS[job_name].episodes
    rd.build(**options, name="warm", episodes=episodes[0], fields="action")  # Does the imports.
    start = time.perf_counter()
    built = rd.build(**options, name="timed", episodes=episodes)
    return {"seconds": time.perf_counter() - start, "folder": built.data_dir}


def load(job_name: str, folder: str, memory_budget: int, cached: bool) -> Figures:
    """Draws NumPy batches. If the frames are to be `cached`, a first epoch goes untimed."""
    job, camera = JOBS[job_name], _camera(Dataset(folder)).name
    open_windows, open_batches = rd.windows, rd.batches  # Imports.
    started = time.perf_counter()
    windows = open_windows(folder, "all", offsets={camera: job.frame_offsets, "action": job.action_offsets})
    batches = open_batches(windows, BATCH_SIZE, workers=CORES, memory_budget=memory_budget)
    warm_up = len(windows) // BATCH_SIZE if cached else 0
    return time_batches(job, batches, started=started, camera=camera, warm_up=warm_up)


def codecs(job_name: str, source: str, folder: str) -> Figures:
    """Times only the codecs, on all the cores: the source's decoder, our encoder and our decoder."""
    job, dataset = JOBS[job_name], Dataset(folder)
    camera = _camera(dataset)
    whole = [(episode, camera.name, 0, steps) for episode, steps in enumerate(dataset.lengths.tolist())]
    episodes = dataset.fetch(whole)
    pixels = [np.ones((steps, *camera.shape), np.uint8) for steps in dataset.lengths]

    def decode(runs: list[Run], out: np.ndarray) -> None:
        camera.codec.decode_into(runs, out, np.arange(len(out)))

    decode_s = min(_on_all_cores(decode, episodes, pixels) for _ in range(3))
    if job_name == "pusht":
        build_s = codecs_alone(str(next(Path(source).glob("*.zarr"))))["seconds"]
    else:
        encode_s = _on_all_cores(lambda episode: [*map(images.encode_jpeg, episode)], pixels)
        build_s = video.decode(source, CORES)["seconds"] + encode_s
    windows = int(dataset.lengths.sum()) / len(job.frame_offsets)
    return {"seconds": build_s, "windows_per_s": windows / decode_s}


def _camera(dataset: Dataset) -> Field:
    [camera] = [field for field in dataset.fields.values() if field.is_camera]
    return camera


def _on_all_cores(function: Callable[..., Any], *arguments: Iterable[Any]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(function, *arguments))
    return time.perf_counter() - start
