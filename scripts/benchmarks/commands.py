"""How long the quick commands take, beside a bare import of TFDS."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import build
from benchmarks.harness import Bench, measure


def _seconds(*command: object) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        subprocess.run([str(part) for part in command], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run(bench: Bench) -> None:
    program, data_dir = Path(sys.executable).with_name("robo-datasets"), bench.fresh_folder()
    measure(build.ours, source=bench.recordings / build.PUSHT, data_dir=data_dir)
    bare = _seconds(sys.executable, "-c", "import tensorflow_datasets")
    bench.row("import tensorflow_datasets", f"{bare:.2f} s")
    bench.target("--help, over that", _seconds(program, "--help") / bare, at_most=2)
    bench.target("list, over that", _seconds(program, "list", "--data-dir", data_dir) / bare, at_most=4)
    bench.target("info, over that", _seconds(program, "info", "pusht", "--data-dir", data_dir) / bare, at_most=4)
