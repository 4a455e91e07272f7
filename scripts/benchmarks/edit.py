"""Appending beside a full build, and deriving a dataset beside copying its folder."""

import contextlib
import io
import subprocess
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import servers, video
from benchmarks.harness import Bench, Figures, folder_mb, measure


def _timed(*arguments: Any, **options: Any) -> float:
    import robo_datasets as rd

    build, start = rd.build, time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        build(*arguments, **options)
    return time.perf_counter() - start


def append(dataset: str, data_dir: str, count: int, **options: Any) -> Figures:
    """Builds all but the last 1% of the episodes, then adds those. A first, tiny dataset does the imports."""
    warm, timed = (f"{data_dir}/{uuid.uuid4().hex}" for _ in range(2))
    _timed(dataset, data_dir=warm, episodes=0, **options)
    _timed(dataset, data_dir=warm, episodes=1, append=True, **options)
    full = _timed(dataset, data_dir=timed, episodes=f"0:{count - round(count / 100)}", **options)
    added = _timed(dataset, data_dir=timed, append=True, **options)
    return {"full": full, "added": added, "share": 100 * added / full}


def derive(folder: str, data_dir: str) -> Figures:
    _timed(folder, name="warm", data_dir=data_dir, episodes=0, fields="action")
    return {"seconds": _timed(folder, name="derived", data_dir=data_dir, exclude=0, rename="action=command")}


def copy(folder: str, data_dir: str) -> Figures:
    """A build ends with its files on the disk, so this does too."""
    start = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", folder, f"{data_dir}/copy"], check=True)
    cached = time.perf_counter() - start
    subprocess.run(["sync", *map(str, Path(data_dir, "copy").iterdir())], check=True)
    return {"seconds": cached, "synced": time.perf_counter() - start}


def _run_derive(bench: Bench, folder: Path) -> None:
    take = partial(bench.measure_writing, folder=folder)
    copied, derived = bench.medians([partial(take, copy), partial(take, derive)], by="seconds")
    size = f"{folder_mb(folder):,.0f} MB"
    bench.row(f"cp of {size} of 480x640 JPEGs", f"{copied['seconds']:.2f} s, {copied['synced']:.2f} s with sync")
    bench.row("deriving a dataset from it, synced", f"{derived['seconds']:.2f} s")
    bench.target(f"deriving's speed over cp's, at {size}", copied["seconds"] / derived["seconds"], at_least=1 / 3)


def run(bench: Bench) -> None:
    """PushT builds so soon that its append shows the fixed cost. The larger recording is built only once a place."""
    cameras, large = (
        video._repeated(bench.recordings / "lerobot/v21-g1-av1", bench.fresh_folder(), copies) for copies in (4, 25)
    )
    pusht = partial(measure, append, dataset="pusht", source=bench.recordings / "zarr/pusht", count=206)
    with contextlib.ExitStack() as stack:
        places = {"on a disk": str(bench.fresh_folder())}
        if servers.find_weed():
            places["in a bucket"] = stack.enter_context(servers.s3_server(bench.fresh_folder()))
        for place, data_dir in places.items():
            results = {
                "PushT": bench.median(partial(pusht, data_dir=data_dir), by="share"),
                "100 episodes of 480x640": measure(append, dataset=large, name="large", count=100, data_dir=data_dir),
            }
            for label, found in results.items():
                bench.row(f"{label} {place}: 99%, then the rest", f"{found['full']:.2f} s, {found['added']:.3f} s")
                bench.target(f"  appending to {label} {place}, % of the build", found["share"], at_most=5)

    _run_derive(bench, bench.built("cameras", cameras))
    _run_derive(bench, bench.built("large", large))
