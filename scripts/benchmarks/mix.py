"""A mix beside one dataset of the same size, its time to the first batch, and a mix of 1,000 members beside 10."""

import contextlib
import io
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

import robo_datasets as rd
from benchmarks.harness import Bench, Figures, measure
from benchmarks.load import timed

BATCH = 256
MEMBERS, EPISODES, STEPS = 25, 2, 40  # Of two 256x256 cameras: 0.6 GB at 224x224, which the default budget holds.
OFFSETS = {"observation": [-1, 0], "action": range(4), "language_instruction": [0]}
NAMES = {"observation/top": "observation/primary"}


def build(data_dir: str, name: str, episodes: int, side: int) -> str:
    """Builds episodes of smooth, moving pictures with some noise, which compress about as photographs do."""

    class Robot(rd.Builder, skip_registration=True):
        VERSION, RATE_HZ = "1.0.0", 10

        def list_episodes(self, source: Any) -> list[rd.EpisodeRef]:
            return [rd.EpisodeRef(str(number), (number,), split="train", fingerprint="") for number in range(episodes)]

        def read_episode(self, episode: rd.EpisodeRef) -> dict[str, Any]:
            rng = np.random.default_rng(int(episode.id))
            rows, columns = np.mgrid[:side, :side, :3][:2]
            picture = 120 + 100 * np.sin(rows / 17 + rng.random(3)) * np.cos(columns / 23) + 8 * rng.random(rows.shape)
            frames = np.stack([np.roll(picture.astype(np.uint8), step, axis=1) for step in range(STEPS)])
            return {
                "observation/top": frames,
                "observation/wrist": frames[::-1],
                "action": rng.random((STEPS, 7), np.float32),
                "language_instruction": f"put away object {episode.id}",
            }

    with contextlib.redirect_stdout(io.StringIO()):
        return str(rd.build(Robot, name=name, data_dir=data_dir, image_format="jpeg", workers=1).data_dir)


def load(
    folder: str, members: int, *, size: int | None, seconds: float, fields: list[str] | None = None, **options: Any
) -> Figures:
    """Loads the folder's windows, or a mix of so many members that each open it with transforms of their own.

    Every fifth member of a mix with cameras lacks one. Members share the files, and no cache.
    """
    statistics = rd.statistics(folder)

    def member(number: int) -> Any:
        lacking = ["observation/top", "action", "language_instruction"] if number % 5 == 4 else None
        windows = rd.windows(folder, offsets=OFFSETS, pad="edge", fields=fields or lacking)
        windows = windows.map(rd.Resize((size, size))) if size else windows
        return (windows if fields else windows.map(rd.Rename(NAMES))).map(rd.Normalize(statistics, ["action"]))

    def open_batches() -> Iterable[Any]:
        weights = 1 + np.random.default_rng(0).random(members)
        data = rd.mix(map(member, range(members)), weights, fill_missing=True) if members else member(0)
        return rd.batches(data, BATCH, **options)

    is_cached = seconds and options.get("memory_budget") != 0
    warm_batches = (40 + members // 2) if is_cached else 0  # Enough to draw nearly every step.
    return timed(open_batches, warm_batches=warm_batches, seconds=seconds, batch_size=BATCH)


def _compare(bench: Bench, labels: tuple[str, str], *takes: Any) -> float:
    """Shows two measurements, and returns the second's speed over the first's."""
    results = bench.medians(takes, by="windows_per_s")
    for label, figures in zip(labels, results, strict=True):
        rate, cpu = figures["windows_per_s"], 1e3 * figures["cpu_ms_per_window"]
        bench.row(label, f"{rate:9,.0f} samples/s, {cpu:,.1f} µs of CPU each")
    return float(results[1]["windows_per_s"] / results[0]["windows_per_s"])


def run(bench: Bench) -> None:
    root = str(bench.fresh_folder())
    whole, part = build(root, "whole", MEMBERS * EPISODES, 256), build(root, "part", EPISODES, 256)
    for label, budget, duration in (("cached", 2 << 30, 3), ("uncached", 0, 8)):
        take = partial(measure, load, size=224, seconds=duration, memory_budget=budget)
        ratio = _compare(
            bench,
            (f"one dataset, 256x256 to 224x224, {label}", f"{MEMBERS} members, {label}"),
            partial(take, folder=whole, members=0),
            partial(take, folder=part, members=MEMBERS),
        )
        bench.target("  times one dataset", ratio, at_least=0.8)
    for step in (0, 10**6):
        take = partial(measure, load, folder=part, members=MEMBERS, size=224, seconds=0, start_step=step)
        seconds = bench.median(take, by="first_batch_s")["first_batch_s"]
        bench.row(f"opening {MEMBERS} members, to batch {step:,} of {BATCH}", f"{seconds:.2f} s")
    small = build(root, "small", 5, 16)
    for label, fields in (("16x16 cameras", None), ("actions alone", ["action"])):
        take = partial(measure, load, folder=small, size=None, seconds=2, fields=fields)
        labels = f"10 members, {label}", f"1,000 members, {label}"
        ratio = _compare(bench, labels, partial(take, members=10), partial(take, members=1000))
        bench.target("  times as long", 1 / ratio, at_most=3)
    # Without a cache, each member in a batch costs a round of file access, which such small frames do not hide.
    take = partial(measure, load, folder=small, size=None, seconds=2, memory_budget=0)
    labels = "10 members, 16x16 cameras, uncached", "1,000 members, 16x16 cameras, uncached"
    ratio = _compare(bench, labels, partial(take, members=10), partial(take, members=1000))
    bench.row("  times as long", f"{1 / ratio:.2f}")
