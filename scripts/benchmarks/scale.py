"""A Dask cluster, a plan of a million episodes, and reading from a bucket."""

import math
import time
from functools import partial
from typing import Any

from benchmarks import build, servers
from benchmarks.harness import Bench, Figures, measure

_JOB_SECONDS = 66  # For one worker.


def million_episodes(data_dir: str) -> Figures:
    """Runs the driver of a million-episode build until the workers have begun, and then stops it."""
    import numpy as np

    import robo_datasets as rd

    class Million(rd.Builder, skip_registration=True):
        def list_episodes(self, source: Any) -> list[rd.EpisodeRef]:
            return [
                rd.EpisodeRef(
                    f"session_{n // 1000:04}/episode_{n:07}",
                    f"/data/recordings/session_{n // 1000:04}/episode_{n:07}.npz",
                    steps=100_000,
                    fingerprint=f"{1_000_000 + n}:{1_700_000_000_000_000_000 + n}",
                )
                for n in range(1_000_000)
            ]

        def read_episode(self, episode: rd.EpisodeRef) -> dict[str, Any]:
            reads.append(time.perf_counter())
            if len(reads) > 50:
                raise rd.Error("enough")
            return {"action": actions}

    reads: list[float] = []
    actions, start = np.zeros((100_000, 2), np.float32), time.perf_counter()
    try:
        rd.build(Million, data_dir=data_dir, workers=2)
    except rd.Error as error:
        if "enough" not in str(error):
            raise
    return {"seconds": reads[1] - start}


def block_shuffle(folder: str) -> Figures:
    """Reads two epochs of 16-step clips in batches of 32, within 256 MiB."""
    import robo_datasets as rd

    clips = rd.windows(folder, split="train", length=16, fields=["observation/image", "action"])
    batches = iter(rd.batches(clips, batch_size=32, shuffle="block", memory_budget=256 << 20, epochs=2))
    next(batches)
    start, count = time.perf_counter(), sum(1 for _ in batches)
    return {"rate": 32 * count / (time.perf_counter() - start)}


def run(bench: Bench) -> None:
    source = bench.recordings / build.PUSHT
    sample = measure(build.ours, source=source, data_dir=bench.fresh_folder(), copies=3, workers=1)
    copies, seconds = math.ceil(3 * _JOB_SECONDS / sample["seconds"]), []
    for workers in (1, 2):
        with servers.dask_cluster(bench.fresh_folder(), workers=workers) as cluster:
            job = partial(measure, build.ours, source=source, data_dir=bench.fresh_folder(), copies=copies)
            seconds.append(job(beam_pipeline_options=cluster.options)["seconds"])
        bench.row(f"PushT {copies} times over on {workers} Dask worker(s)", f"{seconds[-1]:.1f} s")
    bench.target("two Dask workers over one", seconds[0] / seconds[1], at_least=1.6)

    plan = measure(million_episodes, data_dir=bench.fresh_folder())
    bench.row("a million episodes, until the workers begin", f"{plan['seconds']:.1f} s")
    bench.target("the driver's peak memory, MB", plan["peak_mb"], at_most=1000)

    if not servers.find_weed():
        bench.row("block shuffle from a bucket", "not measured: SeaweedFS is missing (scripts/test installs it)")
        return
    with servers.s3_server(bench.fresh_folder()) as bucket:
        rates = []
        for place, data_dir in (("a disk", bench.fresh_folder()), ("a bucket", bucket)):
            measure(build.ours, source=source, data_dir=data_dir)
            rates.append(bench.median(partial(measure, block_shuffle, folder=f"{data_dir}/pusht"), by="rate")["rate"])
            bench.row(f"block shuffle from {place}", f"{rates[-1]:,.0f} windows/s")
    bench.target("the bucket's speed over the disk's", rates[1] / rates[0], at_least=0.5)
