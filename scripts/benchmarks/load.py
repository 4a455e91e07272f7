"""The loader beside the two usual ways to window `tfds.load`, its memory, and its time to the first batch.

`decode_late`, `decode_first` and `ours` each take a built folder and run through `harness.measure`. They return
`windows_per_s`, `cpu_ms_per_window`, `first_batch_s` and `above_imports_mb`.
"""

import contextlib
import io
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import robo_datasets as rd
from benchmarks.harness import Bench, Figures, measure, own_peak_mb
from robo_datasets.loading.batching.threads import default_count
from robo_datasets.store.codecs import jpeg
from robo_datasets.store.dataset import Dataset

BATCH = 32
LENGTH = 16
IMAGE = "observation/image"
CLIP = {IMAGE: list(range(LENGTH)), "action": list(range(LENGTH))}
MIB = 1 << 20
VIDEO = "lerobot/v21-g1-av1"


def timed(
    open_batches: Callable[[], Iterable[Any]], *, warm_batches: int, seconds: float, batch_size: int = BATCH
) -> Figures:
    """Times the first batch, opening included, and then the steady rate after `warm_batches`."""
    bare, start = own_peak_mb(), time.perf_counter()
    batches = iter(open_batches())
    next(batches)
    first = time.perf_counter() - start
    for _ in range(warm_batches):
        next(batches)
    count, start, cpu = 0, time.perf_counter(), time.process_time()
    while not count or time.perf_counter() - start < seconds:
        next(batches)
        count += batch_size
    return {
        "windows_per_s": count / (time.perf_counter() - start),
        "cpu_ms_per_window": 1e3 * (time.process_time() - cpu) / count,
        "first_batch_s": first,
        "above_imports_mb": own_peak_mb() - bare,
    }


def _started_tensorflow() -> Any:
    """Imports TensorFlow and starts its runtime, which no loader should be charged for."""
    import tensorflow as tf

    list(tf.data.Dataset.range(1))
    return tf


def _stock_clips(folder: str, *, late: bool) -> Any:
    """Clips from stock TFDS. Only the camera is decoded, and every costly stage is parallel and free to reorder."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    builder = tfds.builder_from_directory(folder)
    frame_shape = builder.info.features["steps"]["observation"]["image"].shape
    decoders = {"steps": tfds.decode.SkipDecoding()}

    def decode(data: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.io.decode_png(data, channels=3), frame_shape)

    def columns(episode: dict[str, Any]) -> dict[str, tf.Tensor]:
        frames = episode["steps"]["observation"]["image"]
        frames = frames if late else tf.map_fn(decode, frames, fn_output_signature=tf.uint8)
        return {IMAGE: frames, "action": episode["steps"]["action"]}

    def decode_clip(clip: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {**clip, IMAGE: tf.stack([decode(data) for data in tf.unstack(clip[IMAGE], LENGTH)])}

    def clips(steps: dict[str, tf.Tensor]) -> Any:
        starts = tf.data.Dataset.range(tf.shape(steps["action"], tf.int64)[0] - LENGTH + 1)
        return starts.map(lambda start: {name: column[start : start + LENGTH] for name, column in steps.items()})

    episodes = builder.as_dataset(split="train", shuffle_files=True, decoders=decoders).repeat()
    windows = episodes.map(columns, **parallel).flat_map(clips).shuffle(20_000 if late else 2_000)
    if late:
        windows = windows.map(decode_clip, **parallel)
    return windows.batch(BATCH, drop_remainder=True, **parallel).prefetch(tf.data.AUTOTUNE)


def decode_late(folder: str, seconds: float = 10) -> Figures:
    """Shuffles 20,000 encoded windows and then decodes each, as dlimp does."""
    _started_tensorflow()
    return timed(lambda: _stock_clips(folder, late=True), warm_batches=100, seconds=seconds)


def decode_first(folder: str, seconds: float = 10) -> Figures:
    """Decodes each episode once, and shuffles 2,000 decoded windows: far from a global shuffle."""
    _started_tensorflow()
    return timed(lambda: _stock_clips(folder, late=False), warm_batches=100, seconds=seconds)


def ours(
    folder: str,
    offsets: dict[str, list[int]] = CLIP,
    *,
    resize: Sequence[int] | None = None,
    tensorflow: bool = True,
    warm_batches: int = 100,
    seconds: float = 10,
    **options: Any,
) -> Figures:
    """Runs `rd.batches` with `options`, through `as_dataset()` unless `tensorflow` is false."""
    from robo_datasets import Resize, batches, windows

    if tensorflow:
        _started_tensorflow()

    def open_batches() -> Iterable[Any]:
        samples = windows(folder, offsets=offsets)
        loader = batches(samples.map(Resize((resize[0], resize[1]))) if resize else samples, BATCH, **options)
        return loader.as_dataset() if tensorflow else loader

    return timed(open_batches, warm_batches=warm_batches, seconds=seconds)


def build_short_episodes(data_dir: str, count: int) -> Figures:
    """Builds `count` episodes of 20 steps with a tiny camera."""

    class Short(rd.Builder, skip_registration=True):
        VERSION, RATE_HZ = "1.0.0", 10

        def list_episodes(self, source: Any) -> list[rd.EpisodeRef]:
            return [rd.EpisodeRef(str(number), (number,), split="train", fingerprint="") for number in range(count)]

        def read_episode(self, episode: rd.EpisodeRef) -> dict[str, Any]:
            rng = np.random.default_rng(int(episode.id))
            return {IMAGE: rng.integers(1, 256, (20, 4, 4, 3), np.uint8), "action": rng.random((20, 2), np.float32)}

    return {"folder": rd.build(Short, name="short", data_dir=data_dir).data_dir}


def _built(bench: Bench, dataset: str | Path, **options: Any) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        return Path(rd.build(dataset, data_dir=bench.fresh_folder(), **options).data_dir)


def _show(bench: Bench, label: str, figures: Figures) -> None:
    bench.row(
        label,
        f"{figures['windows_per_s']:7,.0f} windows/s, {figures['cpu_ms_per_window']:.2f} ms of CPU each, "
        f"first batch {figures['first_batch_s']:.2f} s, {figures['above_imports_mb']:,.0f} MB above imports",
    )


def _clips(bench: Bench, folder: Path) -> None:
    cases = [
        ("global, 2 GiB (frames cached)", "global", 2048 * MIB, "decode-late", 10),
        ("block, 256 MiB", "block", 256 * MIB, "decode-first", 1.5),
        ("global, 64 MiB (frames uncached)", "global", 64 * MIB, "decode-late", 2.5),
    ]
    takes = [partial(measure, baseline, folder=folder) for baseline in (decode_late, decode_first)]
    takes += [partial(measure, ours, folder=folder, shuffle=case[1], memory_budget=case[2]) for case in cases]
    late, first, *results = bench.medians(takes, by="windows_per_s")
    baselines = {"decode-late": late, "decode-first": first}
    for name, figures in baselines.items():
        _show(bench, name, figures)
    in_flight = (default_count() + 5) * BATCH * LENGTH * 96 * 96 * 3
    for (label, _, budget, name, ratio), figures in zip(cases, results, strict=True):
        _show(bench, label, figures)
        bench.target(f"  times {name}", figures["windows_per_s"] / baselines[name]["windows_per_s"], at_least=ratio)
        bench.target("  MB above imports", figures["above_imports_mb"], at_most=round((budget + in_flight) / 1e6))


def _first_batches(bench: Bench, pusht: Path) -> None:
    short = measure(build_short_episodes, data_dir=bench.fresh_folder(), count=100_000)["folder"]
    for name, folder in (("PushT", pusht), ("100,000 episodes", short)):
        for shuffle in ("global", "block"):
            options: dict[str, Any] = {"shuffle": shuffle, "start_step": 10**9, "memory_budget": 64 * MIB}
            figures = measure(ours, folder=folder, warm_batches=0, seconds=0, **options)
            bench.target(f"s to batch 1,000,000,000 of {name}, {shuffle}", figures["first_batch_s"], at_most=2)


def _video(bench: Bench) -> None:
    folder = _built(bench, bench.recordings / VIDEO, name="camera", skip_bad=True)  # A partial copy: four episodes.
    camera = next(name for name, value in rd.windows(folder, length=1)[0].items() if value.ndim == 4)
    options: dict[str, Any] = {
        "folder": folder,
        "offsets": {camera: [-1, 0], "action": CLIP["action"]},
        "memory_budget": 0,
    }
    sizes = {
        "full size": None,
        "Resize to 224x224": (224, 224),
        "Resize to 240x320": (240, 320),
        "Resize to 96x128": (96, 128),
    }
    takes = [partial(measure, ours, resize=size, warm_batches=10, seconds=5, **options) for size in sizes.values()]
    results = bench.medians(takes, by="windows_per_s")
    for label, figures in zip(sizes, results, strict=True):
        _show(bench, f"2 frames of 480x640, uncached, {label}", figures)
    full, resized, halved, _ = (figures["windows_per_s"] for figures in results)
    bench.target("  224x224, times full size", resized / full, at_least=1.1)
    bench.row("  its limit: 240x320, which needs no filter, times full size", f"{halved / full:.2f}")
    for stage, microseconds in _jpeg_profile(Dataset(folder).read_encoded(0, camera, 0, 20)).items():
        bench.row(f"  one frame: {stage}", f"{microseconds:,.0f} µs of CPU")


def _jpeg_profile(frames: Sequence[bytes]) -> dict[str, float]:
    """Times each stage of `Resize` on a JPEG. At an eighth of the scale, little is left but the entropy decoding."""
    from PIL import Image

    def scaled(data: bytes, scale: int) -> Image.Image:
        picture = Image.open(io.BytesIO(data))
        picture.draft("RGB", (picture.width // scale, picture.height // scale))
        picture.load()
        return picture

    full, half = np.empty((480, 640, 3), np.uint8), scaled(frames[0], 2)
    stages: dict[str, Callable[[bytes], object]] = {
        "decoding at full size": partial(jpeg.decode_into, out=full),
        "decoding at an eighth": partial(scaled, scale=8),
        "decoding at a half": partial(scaled, scale=2),
        "filtering a half to 224x224": lambda _: half.resize((224, 224), Image.Resampling.BILINEAR),
    }
    return {
        name: 1e6 / len(frames) * min(timeit.repeat(lambda: [*map(stage, frames)], timer=time.thread_time, number=1))  # noqa: B023
        for name, stage in stages.items()
    }


def run(bench: Bench) -> None:
    pusht = _built(bench, "pusht", source=bench.recordings / "zarr/pusht")
    bench.row(f"{LENGTH}-step PushT clips with actions, batches of {BATCH}", "through tf.data")
    _clips(bench, pusht)
    _first_batches(bench, pusht)
    _video(bench)
