"""Encoding beside the encoder's own time, the time that statistics take, and the memory of `export series`."""

import contextlib
import functools
import io
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import robo_datasets as rd
from benchmarks.harness import Bench, Figures, measure
from robo_datasets.export.series import export_series
from robo_datasets.store.dataset import Dataset

CAMERA = "observation/image"
JOB_SECONDS = 36  # The encoder's own time to aim for: the target is for jobs of 30 s or more.
BATCH_SIZES = (32, 64, 128, 256, 512)


def run(bench: Bench) -> None:
    pusht = bench.built("pusht_frames", "zarr/pusht")
    figures = bench.median(lambda: measure(statistics, folder=pusht), by="seconds")
    bench.target("statistics of PushT, seconds", figures["seconds"], at_most=1)
    series_memory(bench)
    encoding(bench)


def statistics(folder: str) -> Figures:
    return timed(functools.partial(rd.statistics, folder))


def series_memory(bench: Bench) -> None:
    rng = np.random.default_rng(0)
    widths = {"action": 3, "observation/mu": 32, "observation/logvar": 32}
    episode = {name: rng.normal(size=(200, width)).astype(np.float32) for name, width in widths.items()}
    peaks = []
    for count in (100, 10_000):
        folder = build_copies(bench.fresh_folder(), [episode], count)
        figures = measure(series, folder=folder, output=bench.fresh_folder() / "series.npz")
        bench.row(f"export series, {count:,} episodes", describe(figures))
        peaks.append(figures["peak_mb"])
    bench.target("export series, memory at 10,000 episodes over 100", peaks[1] / peaks[0], at_most=1.1)


def series(folder: str, output: str) -> Figures:
    return timed(lambda: export_series(Dataset(folder), output, max_frames=1000))


def build_copies(data_dir: Path, episodes: list[dict[str, np.ndarray]], copies: int) -> Path:
    class Copies(rd.Builder, skip_registration=True):
        def list_episodes(self, source: Any) -> list[rd.EpisodeRef]:
            return [rd.EpisodeRef(str(number), fingerprint="") for number in range(copies * len(episodes))]

        def read_episode(self, episode: rd.EpisodeRef) -> dict[str, np.ndarray]:
            return episodes[int(episode.id) % len(episodes)]

    with contextlib.redirect_stdout(io.StringIO()):
        return Path(rd.build(Copies, data_dir=data_dir).data_dir)


def encoding(bench: Bench) -> None:
    """Repeats the CarRacing rollouts until the encoder alone needs JOB_SECONDS for them."""
    cars = bench.built("car_frames", "npz/carracing-zacwellmer")
    model = bench.fresh_folder() / "encoder.keras"
    trial = measure(save_and_tune_encoder, folder=cars, model=model)
    copies = math.ceil(JOB_SECONDS / trial["seconds"])
    folder = build_copies(bench.fresh_folder(), list(rd.episodes(cars, fields=[CAMERA, "action"], split="all")), copies)
    alone = measure(encoder_alone, folder=cars, model=model, batch_size=trial["batch_size"], copies=copies)
    whole = measure(encode, folder=folder, model=model, data_dir=bench.fresh_folder())
    bench.row(f"the encoder alone, {alone['frames']:,} frames, {trial['batch_size']} a batch", describe(alone))
    bench.row("rd.encode, the same frames", describe(whole))
    bench.target("rd.encode over the encoder alone", whole["seconds"] / alone["seconds"], at_most=1.5)


def save_and_tune_encoder(folder: str, model: str) -> Figures:
    """Saves the encoder of the World Models paper's VAE, untrained, and finds its quickest batch size."""
    import keras

    x = frames = keras.Input((64, 64, 3))
    for filters in (32, 64, 128, 256):
        x = keras.layers.Conv2D(filters, 4, 2, activation="relu")(x)
    x = keras.layers.Flatten()(x)
    keras.Model(frames, [keras.layers.Dense(32)(x) for _ in range(2)]).save(model)
    trials = [{**encoder_alone(folder, model, size, copies=1), "batch_size": size} for size in BATCH_SIZES]
    return min(trials, key=lambda figures: figures["seconds"])


def encoder_alone(folder: str, model: str, batch_size: int, copies: int) -> Figures:
    """Times the loaded, traced model on frames that are already decoded and scaled."""
    import keras

    episodes = rd.episodes(folder, split="all", fields=[CAMERA])
    frames = np.concatenate([episode[CAMERA] for episode in episodes]) / np.float32(255)
    batches = np.split(frames, range(batch_size, len(frames), batch_size))
    predict = keras.saving.load_model(model).predict_on_batch
    for batch in batches[-2:]:
        predict(batch)
    return {**timed(lambda: [predict(batch) for batch in batches * copies]), "frames": len(frames) * copies}


def encode(folder: str, model: str, data_dir: str) -> Figures:
    """Times the whole call, from loading the model to publishing."""
    import apache_beam  # noqa: F401
    import keras  # noqa: F401

    return timed(functools.partial(rd.encode, folder, encoder=model, name="latents", data_dir=data_dir))


def timed(work: Callable[[], object]) -> Figures:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def describe(figures: Figures) -> str:
    return f"{figures['seconds']:.1f} s, {figures['cpu_seconds']:.1f} s of CPU, {figures['peak_mb']:.0f} MB"
