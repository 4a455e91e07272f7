#!/usr/bin/env python
"""Kills a build with SIGKILL at random moments, and checks what it leaves behind and what the rerun does."""

import argparse
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import robo_datasets as rd


def digests(folder: Path) -> dict[str, str]:
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.glob("[!.]*")}


def identity(file: Path) -> tuple[int, int]:
    """Survives a move, but not a second writing."""
    return file.stat().st_ino, file.stat().st_mtime_ns


class Trial:
    def __init__(self, source: Path, data_dir: Path, extra: list[str]) -> None:
        program = str(Path(sys.executable).with_name("robo-datasets"))
        self.command = [program, "build", str(source), "--name", "trial", "--data-dir", str(data_dir), *extra]
        self.folder, self.work = data_dir / "trial/1.0.0", data_dir / ".robo_datasets/trial--1.0.0"

    def finish(self) -> None:
        subprocess.run(self.command, check=True, capture_output=True)

    def kill_when(self, has_come: Callable[[], bool], delay: float) -> bool:
        """Kills the driver and its workers `delay` seconds after the moment. Returns False if the build had ended."""
        with subprocess.Popen(
            self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        ) as process:
            while process.poll() is None and not has_come():
                time.sleep(0.0001)
            time.sleep(delay)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode == -signal.SIGKILL

    def finished_shards(self) -> set[tuple[int, int]]:
        """Returns the shards that have a receipt, whether or not they have been moved yet."""
        names = [json.loads(receipt.read_text())["shard"]["file"] for receipt in self.work.glob("*.receipt")]
        waiting = [self.work / name for name in names if (self.work / name).exists()]
        return {identity(file) for file in [*waiting, *self.folder.glob("*.tfrecord-*")]}

    def stage(self) -> str:
        if (self.folder / "dataset_info.json").exists():
            return "after publishing"
        if (self.work / "journal").exists():
            return "while publishing"
        return "while writing shards" if any(self.work.glob("*.receipt")) else "before the first shard"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `robo-datasets build`.")
    parser.add_argument("source", type=Path, help="any recording that `robo-datasets build` detects")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, extra = parser.parse_known_args()
    rng, stages = random.Random(arguments.seed), Counter[str]()

    with tempfile.TemporaryDirectory() as scratch:
        trial, start = Trial(arguments.source, Path(scratch, "data"), extra), time.perf_counter()
        trial.finish()
        seconds, expected = time.perf_counter() - start, digests(trial.folder)
        while stages.total() < arguments.kills:
            shutil.rmtree(Path(scratch, "data"))
            # Publishing takes milliseconds, so one kill in three is aimed at it.
            if stages.total() % 3 == 2:
                was_killed = trial.kill_when((trial.work / "journal").exists, rng.uniform(0, 0.005))
            else:
                was_killed = trial.kill_when(lambda: True, rng.uniform(0, seconds))
            if not was_killed:
                continue
            stage, finished = trial.stage(), trial.finished_shards()
            if stage == "after publishing" and digests(trial.folder) != expected:
                sys.exit(f"Killed {stage}, the data folder held a partial dataset.")
            trial.finish()
            if digests(trial.folder) != expected:
                sys.exit(f"Killed {stage}, the rerun gave other bytes.")
            if not finished <= trial.finished_shards():
                sys.exit(f"Killed {stage}, the rerun wrote a finished shard again.")
            stages[stage] += 1
            print(f"{stages.total():3}  killed {stage}; {len(finished)} finished shards kept", flush=True)
        print(rd.verify(trial.folder))
    print("Every rerun gave the same bytes. Kills: " + ", ".join(f"{n} {stage}" for stage, n in stages.items()))


if __name__ == "__main__":
    main()
