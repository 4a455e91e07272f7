"""Video stored as video, on the 480x640 AV1 recording repeated to 30,000 frames: its size, build and loading."""

import functools
import math
import os
import shutil
import time
import timeit
from pathlib import Path

import av
import numpy as np

from benchmarks import peer_environment, peer_lerobot, peer_ours, video
from benchmarks.harness import CORES, Bench, Figures, folder_mb, measure

FRAMES = 30_000
CLIP = 16
CLIP_SHARE = 4  # Clips are timed over a whole epoch of this part of the episodes, which is still thrice the cache.
CAMERA = "observation/cam_high"


def run(bench: Bench, frames: int = FRAMES) -> None:
    recording = bench.recordings / "lerobot/v21-g1-av1"
    copies = math.ceil(frames / len(_packets(recording)))
    source = video._repeated(recording, bench.fresh_folder(), copies)
    as_jpeg = measure(build, source=source, data_dir=bench.fresh_folder(), image_format="jpeg")
    jpeg_mb = folder_mb(as_jpeg["folder"])
    shutil.rmtree(as_jpeg["folder"])
    as_video = bench.median(
        lambda: measure(build, source=source, data_dir=bench.fresh_folder(), image_format="video"), by="seconds"
    )
    folder, source_mb = as_video["folder"], folder_mb(source / "videos") + folder_mb(source / "data")
    bench.row(f"the source's videos and tables, {len(_packets(source)):,} frames", f"{source_mb:,.0f} MB")
    bench.row("built as JPEG", f"{jpeg_mb:,.0f} MB in {as_jpeg['seconds']:.1f} s")
    bench.row("built as video", f"{folder_mb(folder):,.0f} MB in {as_video['seconds']:.1f} s")
    bench.target("size over the source's", folder_mb(folder) / source_mb, at_most=1.1)
    bench.target("build speed over the JPEG build's", as_jpeg["seconds"] / as_video["seconds"], at_least=10)
    _windows(bench, source, folder)
    _clips(bench, video._repeated(recording, bench.fresh_folder(), math.ceil(copies / CLIP_SHARE)))


def _windows(bench: Bench, source: Path, folder: str) -> None:
    from robo_datasets.export.lerobot.export import export_lerobot
    from robo_datasets.store.dataset import Dataset

    exported = bench.fresh_folder()
    export_lerobot(Dataset(folder), exported / "lerobot")
    if _packets(exported) != _packets(source):
        raise RuntimeError("LeRobot's copy does not hold the source's packets, so the two would do different jobs.")
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(bench.fresh_folder()))
    job = functools.partial(measure, job_name="camera")
    peer = functools.partial(job, peer_lerobot.load, python=peer_environment.interpreter(), folder=exported)
    takes = [functools.partial(job, peer_ours.load, folder=folder, memory_budget=0, cached=False)]
    takes += [functools.partial(peer, workers=workers) for workers in (CORES, 2 * CORES)]
    ours, *theirs = (figures["windows_per_s"] for figures in bench.medians(takes, by="windows_per_s"))
    bench.row("two frames and 16 actions, global shuffle, uncached", f"{ours:,.0f} windows/s")
    bench.row(f"LeRobot on the same packets, best of {CORES} and {2 * CORES} workers", f"{max(theirs):,.0f} windows/s")
    bench.target("windows over LeRobot's", ours / max(theirs), at_least=1.5)


def _clips(bench: Bench, source: Path) -> None:
    folder = measure(build, source=source, data_dir=bench.fresh_folder(), image_format="video")["folder"]
    takes = [functools.partial(measure, video.decode, source=source, cores=CORES)]
    takes += [functools.partial(measure, clips, folder=folder, stride=stride) for stride in (1, CLIP)]
    straight, overlapping, apart = (each["frames"] / each["seconds"] for each in bench.medians(takes, by="seconds"))
    bench.row("PyAV straight through", f"{straight:,.0f} frames/s")
    for label, rate in (("at every step", overlapping), ("end to end", apart)):
        bench.row(f"{CLIP}-frame clips {label}, block shuffle", f"{rate:,.0f} new frames/s")
        bench.target(f"new frames of clips {label} over PyAV's", rate / straight, at_least=0.7)
    decoding, copying = CORES / straight, _clip_copy_seconds()
    bench.row("a new frame: decoding it, and copying its clip", f"{1e3 * decoding:.2f} and {1e3 * copying:.2f} ms")
    bench.row("the limit that those two set for clips at every step", f"{decoding / (decoding + copying):.2f}")


def _clip_copy_seconds() -> float:
    """Times NumPy alone, copying a clip from a pool of frames to a batch."""
    pool, batch = np.ones((64, CLIP, 480, 640, 3), np.uint8), np.ones((16, CLIP, 480, 640, 3), np.uint8)
    chosen = np.random.default_rng(0).permutation(len(pool))[: len(batch)]
    return min(timeit.repeat(lambda: pool.take(chosen, axis=0, out=batch, mode="clip"), number=1)) / len(batch)


def _packets(folder: Path) -> list[int]:
    """Returns the size of every packet in a LeRobot dataset's videos."""
    sizes = []
    for file in sorted(folder.rglob("*.mp4")):
        with av.open(str(file)) as container:
            sizes += [packet.size for packet in container.demux(video=0) if packet.size]
    return sizes


def build(source: str, data_dir: str, image_format: str) -> Figures:
    import robo_datasets as rd

    run = functools.partial(rd.build, source, data_dir=data_dir, workers=CORES, image_format=image_format)
    run(name="warm", episodes=0)  # Does the imports.
    start = time.perf_counter()
    built = run(name="timed")
    return {"seconds": time.perf_counter() - start, "folder": built.data_dir}


def clips(folder: str, stride: int) -> Figures:
    """Times one epoch, in which a frame is new the first time that a clip holds it."""
    import robo_datasets as rd

    windows, open_batches = rd.windows(folder, "all", length=CLIP, stride=stride, fields=[CAMERA]), rd.batches
    seen, start = set[tuple[int, int]](), time.perf_counter()
    for batch in open_batches(windows, 4, shuffle="block", epochs=1, workers=CORES):
        for episode, step in zip(batch["episode_index"].tolist(), batch["step_index"].tolist(), strict=True):
            seen.update((episode, step + offset) for offset in range(CLIP))
    return {"seconds": time.perf_counter() - start, "frames": len(seen)}
