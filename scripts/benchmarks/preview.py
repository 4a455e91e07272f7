"""The time and size of the preview page."""

import time
from pathlib import Path

from benchmarks.harness import Bench, Figures, measure


def write_page(folder: str, output: str) -> Figures:
    start = time.perf_counter()  # Before the imports: the user waits for them too.
    from robo_datasets.checking.preview.preview import write_preview
    from robo_datasets.store.dataset import Dataset

    write_preview(Dataset(folder), output)
    return {"seconds": time.perf_counter() - start, "mb": Path(output).stat().st_size / 1e6}


def run(bench: Bench) -> None:
    folder, output = bench.built("pusht_frames", "zarr/pusht"), bench.fresh_folder() / "page.html"
    page = bench.median(lambda: measure(write_page, folder=folder, output=output), by="seconds")
    bench.target("PushT page, seconds", page["seconds"], at_most=30)
    bench.target("PushT page, MB", page["mb"], at_most=10)
    bench.row("PushT page, peak memory", f"{page['peak_mb']:,.0f} MB")
