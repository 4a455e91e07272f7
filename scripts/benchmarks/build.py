"""Building PushT, beside stock TFDS and beside the codecs alone."""

import dataclasses
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import stock
from benchmarks.harness import CORES, Bench, Figures, folder_mb, measure

PUSHT = "zarr/pusht/pusht_cchi_v7_replay.zarr"
PROCESSES = "direct_running_mode=multi_processing"


def ours(source: str, data_dir: str, copies: int = 1, **options: Any) -> Figures:
    """Builds PushT's episodes `copies` times over, and times it after the imports."""
    import apache_beam.runners.portability.fn_api_runner  # noqa: F401

    import robo_datasets as rd
    from robo_datasets.pusht.pusht_dataset_builder import Builder

    class Repeated(Builder, skip_registration=True):
        def list_episodes(self, source: Any) -> list[rd.EpisodeRef]:
            once = super().list_episodes(source)
            return [dataclasses.replace(ref, id=f"{copy}/{ref.id}") for copy in range(copies) for ref in once]

    build, start = rd.build, time.perf_counter()
    build(Repeated if copies > 1 else "pusht", source=source, data_dir=data_dir, **options)
    return {"seconds": time.perf_counter() - start}


def codecs_alone(source: str) -> Figures:
    """Decodes every image chunk once and encodes every frame, on all cores, and keeps nothing."""
    from robo_datasets.sources.io import zarr_codecs
    from robo_datasets.store.codecs import png

    folder, kept = Path(source, "data/img"), threading.local()
    metadata = json.loads((folder / ".zarray").read_text())
    rows = metadata["chunks"][0]

    def convert(first: int) -> None:
        _, frames = zarr_codecs.decode_blosc(metadata, (folder / f"{first // rows}.0.0.0").read_bytes(), vars(kept))
        pixels = frames[: metadata["shape"][0] - first].astype("uint8")
        list(png.encode_run(pixels))

    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(convert, range(0, metadata["shape"][0], rows)))
    return {"seconds": time.perf_counter() - start}


def run(bench: Bench) -> None:
    source = bench.recordings / PUSHT

    def build(function: Any, **arguments: Any) -> Figures:
        folder = bench.fresh_folder()
        return {**measure(function, source=source, data_dir=folder, **arguments), "mb": folder_mb(folder)}

    takes = [partial(build, stock.build_pusht), partial(build, ours), partial(measure, codecs_alone, source=source)]
    serial, once, limit = bench.medians(takes, by="seconds")
    tenfold = build(ours, copies=10)
    for label, result in {
        "PushT, stock TFDS": serial,
        "PushT, stock TFDS on Beam": build(stock.build_pusht, on_beam=True),
        "PushT, ours": once,
        "PushT, ours in worker processes, their start included": build(ours, beam_pipeline_options=PROCESSES),
        "PushT ten times over, ours": tenfold,
    }.items():
        bench.row(
            label, f"{result['seconds']:6.2f} s  {result['peak_mb']:6,.0f} MB peak  {result['mb']:6.1f} MB on disk"
        )
    bench.row("PushT, the codecs alone", f"{limit['seconds']:6.2f} s")
    bench.target("build speed over stock's", serial["seconds"] / once["seconds"], at_least=10)
    bench.target("peak memory over stock's", once["peak_mb"] / serial["peak_mb"], at_most=1)
    bench.target("peak memory at ten times the episodes", tenfold["peak_mb"] / once["peak_mb"], at_most=1.2)
