"""Encoding beside the model's own time, reading features beside a memory map, statistics, and the exports' memory."""

import contextlib
import functools
import importlib
import io
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import robo_datasets as rd
from benchmarks.harness import Bench, Figures, measure
from robo_datasets.store.dataset import Dataset

CAMERA, PUSHT_CAMERA = "observation/image", "observation/img"
PATCHES = "observation/patches"
JOB_SECONDS = 25  # The model's own time to aim for.
BATCH_SIZES = (64, 256, 512)
FEATURE_STEPS, WINDOW_STEPS, BATCH_WINDOWS = 5000, 4, 32


def run(bench: Bench) -> None:
    pusht = bench.built("pusht_frames", "zarr/pusht")
    figures = bench.median(lambda: measure(statistics, folder=pusht), by="seconds")
    bench.target("statistics of PushT, seconds", figures["seconds"], at_most=1)
    export_memory(bench)
    reading_features(bench)
    encoding_patches(bench, pusht)
    encoding_latents(bench)


def statistics(folder: str) -> Figures:
    return timed(functools.partial(rd.statistics, folder))


def export_memory(bench: Bench) -> None:
    rng = np.random.default_rng(0)
    widths = {"action": 3, "observation/mu": 32, "observation/logvar": 32}
    episode = {name: rng.normal(size=(200, width)).astype(np.float32) for name, width in widths.items()}
    for kind, counts, most in (("series", (100, 3000), 1.1), ("lerobot", (300, 900), 1.2)):
        peaks = []
        for count in counts:
            folder = build_copies(bench.fresh_folder(), [episode], count)
            figures = measure(export, kind=kind, folder=folder, output=bench.fresh_folder() / "export")
            bench.row(f"export {kind}, {count:,} episodes", describe(figures))
            peaks.append(figures["peak_mb"])
        bench.target(
            f"export {kind}, memory at {counts[1]:,} episodes over {counts[0]}", peaks[1] / peaks[0], at_most=most
        )


def export(kind: str, folder: str, output: str) -> Figures:
    write: Callable[..., object]
    if kind == "series":
        from robo_datasets.export.series import export_series as write
    else:
        from robo_datasets.export.lerobot.export import export_lerobot as write
    return timed(lambda: write(Dataset(folder), output))


def reading_features(bench: Bench) -> None:
    """Features as DINOv2-small's, 1 GB in all, in the page cache for both readers."""
    patches = np.random.default_rng(0).standard_normal((125, 256, 384), np.float32).astype(np.float16)
    copies, file = FEATURE_STEPS // len(patches), bench.fresh_folder() / "patches"
    folder = build_copies(bench.fresh_folder(), [{PATCHES: rd.Column(patches, encoding="bytes")}], copies)
    with file.open("wb") as stream:
        stream.writelines([patches.tobytes()] * copies)
    takes = [functools.partial(measure, windows, folder=folder, file=each) for each in (None, file)]
    ours, mapped = bench.medians(takes, by="seconds")
    for label, figures in (("rd.batches, uncached", ours), ("np.memmap", mapped)):
        speed = f"{figures['windows'] / figures['seconds']:,.0f} windows/s, {describe(figures)}"
        bench.row(f"windows of {WINDOW_STEPS} float16 steps, {label}", speed)
    bench.target("shuffled windows of features over np.memmap", mapped["seconds"] / ours["seconds"], at_least=0.5)


def windows(folder: str, file: str | None) -> Figures:
    """Times eight epochs of a global shuffle, from the dataset or as the same reads from the raw array in `file`."""

    def batches(field: str) -> Any:
        chosen = rd.windows(folder, split="all", length=WINDOW_STEPS, fields=[field])
        return rd.batches(chosen, BATCH_WINDOWS, seed=0, epochs=8, memory_budget=0)

    dataset = Dataset(folder)
    firsts = [batch["episode_index"] * dataset.lengths[0] + batch["step_index"] for batch in batches("is_first")]
    if file is None:
        figures = timed(lambda: sum(len(batch[PATCHES]) for batch in batches(PATCHES)))
    else:
        mapped = np.memmap(file, np.float16, "r").reshape(-1, *dataset.fields[PATCHES].shape)
        figures = timed(lambda: sum(len(mapped[first[:, None] + np.arange(WINDOW_STEPS)]) for first in firsts))
    return {**figures, "windows": len(firsts) * BATCH_WINDOWS}


def encoding_patches(bench: Bench, pusht: Path) -> None:
    """Takes as many frames of PushT as the model alone needs JOB_SECONDS for."""
    model = bench.fresh_folder()
    alone = measure(save_and_time_dino, folder=pusht, model=model)
    frames = np.concatenate([each[PUSHT_CAMERA] for each in rd.episodes(pusht, fields=[PUSHT_CAMERA], episodes="0:60")])
    episodes = [{CAMERA: part} for part in np.array_split(frames[: alone["frames"]], 4)]
    folder = build_copies(bench.fresh_folder(), episodes, 1)
    whole = measure(encode, folder=folder, model=model, data_dir=bench.fresh_folder(), dtype="float16")
    bench.row(f"DINOv2-small alone, {alone['frames']:,} frames already preprocessed", describe(alone))
    bench.row("rd.encode, the same frames", describe(whole))
    bench.target("rd.encode over DINOv2-small alone", whole["seconds"] / alone["seconds"], at_most=1.2)


def save_and_time_dino(folder: str, model: str) -> Figures:
    """Saves a DINOv2-small with random weights, which take as long as the real ones and need no download."""
    import torch
    import transformers

    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    dino = transformers.Dinov2Model(config).eval()
    dino.save_pretrained(model)
    settings = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}}
    Path(model, "preprocessor_config.json").write_text(json.dumps(settings))
    frames = list(rd.episodes(folder, fields=[PUSHT_CAMERA])[0][PUSHT_CAMERA][:16])
    pixels = transformers.AutoImageProcessor.from_pretrained(model)(frames, return_tensors="pt")["pixel_values"]
    with torch.inference_mode():
        dino(pixels[:1])
        count = math.ceil(JOB_SECONDS / timed(lambda: dino(pixels))["seconds"])
        return {**timed(lambda: [dino(pixels).pooler_output for _ in range(count)]), "frames": count * len(pixels)}


def build_copies(data_dir: Path, episodes: list[dict[str, Any]], copies: int) -> Path:
    class Copies(rd.Builder, skip_registration=True):
        def list_episodes(self, source: Any) -> list[rd.EpisodeRef]:
            return [rd.EpisodeRef(str(number), fingerprint="") for number in range(copies * len(episodes))]

        def read_episode(self, episode: rd.EpisodeRef) -> dict[str, Any]:
            return episodes[int(episode.id) % len(episodes)]

    with contextlib.redirect_stdout(io.StringIO()):
        return Path(rd.build(Copies, data_dir=data_dir).data_dir)


def encoding_latents(bench: Bench) -> None:
    """Repeats the CarRacing rollouts until the encoder alone needs JOB_SECONDS for them."""
    cars = bench.built("car_frames", "npz/carracing-zacwellmer")
    model = bench.fresh_folder() / "encoder.keras"
    trial = measure(save_and_tune_encoder, folder=cars, model=model)
    copies = math.ceil(JOB_SECONDS / trial["seconds"])
    folder = build_copies(bench.fresh_folder(), list(rd.episodes(cars, fields=[CAMERA, "action"], split="all")), copies)
    alone = measure(encoder_alone, folder=cars, model=model, batch_size=trial["batch_size"], copies=copies)
    whole = measure(encode, folder=folder, model=model, data_dir=bench.fresh_folder())
    bench.row(
        f"a small VAE's encoder alone, {alone['frames']:,} frames, {trial['batch_size']} a batch", describe(alone)
    )
    bench.row("rd.encode, the same frames", describe(whole))
    bench.target("rd.encode over the VAE's encoder alone", whole["seconds"] / alone["seconds"], at_most=1.2)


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


def encode(folder: str, model: str, data_dir: str, dtype: str = "float32") -> Figures:
    """Times the whole call, from loading the model to publishing, after imports."""
    importlib.import_module("apache_beam")
    importlib.import_module("keras" if model.endswith(".keras") else "transformers.models.dinov2.modeling_dinov2")
    return timed(functools.partial(rd.encode, folder, encoder=model, name="latents", data_dir=data_dir, dtype=dtype))


def timed(work: Callable[[], object]) -> Figures:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def describe(figures: Figures) -> str:
    return f"{figures['seconds']:.1f} s, {figures['cpu_seconds']:.1f} s of CPU, {figures['peak_mb']:.0f} MB"
