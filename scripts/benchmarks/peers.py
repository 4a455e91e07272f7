"""Building and loading beside LeRobot, Lance, granular and stock TFDS, on PushT and on a 480x640 recording.

Every tool converts the same recording and then draws the same windows from what it wrote, on all the cores. LeRobot
decodes its AV1 with torchcodec. Lance and granular hold PNG or JPEG as we do, and decode them with imagecodecs.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from benchmarks import peer_environment, peer_granular, peer_lance, peer_lerobot, peer_ours, peer_tfds
from benchmarks.harness import CORES, Bench, Figures, folder_mb, measure
from benchmarks.load import decode_late
from benchmarks.peer_jobs import BATCH_SIZE, JOBS, SECONDS

MIB = 1 << 20
# Each peer, and the numbers of loader workers to try.
PEERS = {
    "LeRobot": (peer_lerobot, (CORES, 2 * CORES)),
    "Lance": (peer_lance, (0, CORES)),
    "granular": (peer_granular, (CORES, 2 * CORES)),
}


def run(bench: Bench) -> None:
    python = peer_environment.interpreter()
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(bench.fresh_folder()))
    ours, peers = _compare(bench, "pusht", python)
    bench.target("PushT, ours uncached over the fastest peer", ours / max(peers.values()), at_least=1)
    ours, peers = _compare(bench, "camera", python)
    bench.target("480x640, ours uncached over LeRobot", ours / peers["LeRobot"], at_least=2)


def _compare(bench: Bench, job_name: str, python: str) -> tuple[float, dict[str, float]]:
    """Prints one job's figures. Returns the windows a second of ours uncached, and of each peer."""
    job = JOBS[job_name]
    source = bench.recordings / job.recording

    def build(label: str, function: Callable[..., Figures], **options: Any) -> str:
        folder = bench.fresh_folder()
        figures = measure(function, source=source, folder=folder, **options)
        written = figures.get("folder", folder)
        size = f"{folder_mb(written):6.1f} MB on disk"
        bench.row(f"  {label}", f"{figures['seconds']:7.1f} s, {size}, peak {figures['peak_mb']:,.0f} MB")
        return str(written)

    def load(function: Callable[..., Figures], **options: Any) -> Figures:
        return bench.median(functools.partial(measure, function, job_name=job_name, **options), by="windows_per_s")

    bench.row(f"{job.title}: build", "")
    built = build("ours", peer_ours.build, job_name=job_name)
    folders = {name: build(name, peer.build, python=python, job_name=job_name) for name, (peer, _) in PEERS.items()}
    if job_name == "camera":  # The build topic has these for PushT.
        build("stock TFDS, serial", peer_tfds.build, on_beam=False)
        build("stock TFDS on Beam", peer_tfds.build, on_beam=True)
    limit = measure(peer_ours.codecs, job_name=job_name, source=source, folder=built)
    bench.row("  the codecs alone", f"{limit['seconds']:7.1f} s")

    window = f"{len(job.frame_offsets)} frames and {len(job.action_offsets)} actions"
    bench.row(f"{job.title}: {window}, batch {BATCH_SIZE}, global shuffle", "")
    uncached = load(peer_ours.load, folder=built, memory_budget=64 * MIB, cached=False)
    _show(bench, "ours, uncached (64 MiB)", uncached)
    rates = {}
    for name, (peer, settings) in PEERS.items():
        runs = {workers: load(peer.load, python=python, folder=folders[name], workers=workers) for workers in settings}
        best = max(settings, key=lambda workers: runs[workers]["windows_per_s"])
        _show(bench, f"{name}, uncached, {best} workers (best of {', '.join(map(str, settings))})", runs[best])
        rates[name] = runs[best]["windows_per_s"]
    if job_name == "pusht":
        late = measure(decode_late, folder=built, seconds=SECONDS)
        _show(bench, "stock TFDS, decode-late, 20,000-window shuffle buffer", late)
        rates["stock TFDS"] = late["windows_per_s"]
    bench.row("  our decoder alone", f"{limit['windows_per_s']:7,.0f} windows/s")
    cached = load(peer_ours.load, folder=built, memory_budget=2048 * MIB, cached=True)
    _show(bench, "ours, decoded frames cached (2 GiB), as no peer's are", cached)
    return uncached["windows_per_s"], rates


def _show(bench: Bench, label: str, figures: Figures) -> None:
    shared = f" ({figures['steady_mb']:,.0f} MB with shared pages counted once)" if "steady_mb" in figures else ""
    bench.row(
        f"  {label}",
        f"{figures['windows_per_s']:7,.0f} windows/s, first batch {figures['first_batch_s']:.2f} s, "
        f"peak {figures['peak_mb']:,.0f} MB{shared}",
    )
