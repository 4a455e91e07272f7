"""LeRobot: building from video beside decoding alone, the memory of a long episode, and listing a large dataset."""

import itertools
import json
import math
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter

from benchmarks.harness import CORES, Bench, Figures, measure

JOB_S = 30
LONG_STEPS = 5_000
MANY_EPISODES = 200_000
CAMERA = "observation.images.cam_high"


def run(bench: Bench) -> None:
    recording = bench.recordings / "lerobot/v21-g1-av1"
    _speed(bench, recording, CORES)
    _memory(bench, recording)
    for version in ("v2.1", "v3.0"):
        source = _many(recording, bench.fresh_folder(), version)
        listing = measure(list_episodes, source=source)
        label = f"list {listing['episodes']:,} episodes, {version} ({listing['peak_mb']:,.0f} MB), seconds"
        bench.target(label, listing["seconds"], at_most=10)
        shutil.rmtree(source)


def _speed(bench: Bench, recording: Path, cores: int) -> None:
    copies = math.ceil(1.1 * JOB_S * cores / measure(decode, source=recording, cores=1)["seconds"])
    source = _repeated(recording, bench.fresh_folder(), copies)
    alone = measure(decode, source=source, cores=cores)
    ours = measure(build, source=source, data_dir=source / ".built", workers=cores)
    bench.row(f"PyAV alone, {alone['frames']:,} frames of 480x640 AV1 to RGB", f"{alone['seconds']:.1f} s")
    bench.row(f"build of the same, {cores} workers", f"{ours['seconds']:.1f} s, {ours['peak_mb']:,.0f} MB")
    bench.target("build time over decoding time", ours["seconds"] / alone["seconds"], at_most=2)
    shutil.rmtree(source)


def _memory(bench: Bench, recording: Path) -> None:
    source = _long(recording, bench.fresh_folder())
    peak = measure(build, source=source, data_dir=source / ".built", workers=1)["peak_mb"]
    bench.target(f"{LONG_STEPS:,} steps of two 480x640 cameras, one worker, MB", peak, at_most=1500)
    shutil.rmtree(source)


def decode(source: str, cores: int) -> Figures:
    """PyAV at its fastest: a file for each core, one codec thread each, and the colour converter reused."""

    def frames_in(file: Path) -> int:
        reformatter, count = VideoReformatter(), 0
        with av.open(str(file)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for frame in container.decode(video=0):
                reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        frames = sum(pool.map(frames_in, sorted(Path(source).glob("videos/**/*.mp4"))))
    return {"seconds": time.perf_counter() - start, "frames": frames}


def build(source: str, data_dir: str, workers: int) -> Figures:
    import robo_datasets as rd

    # A build of next to nothing does the imports.
    rd.build(source, name="warm", data_dir=data_dir, workers=workers, episodes=0, fields="action")
    start = time.perf_counter()
    rd.build(source, name="timed", data_dir=data_dir, workers=workers)
    return {"seconds": time.perf_counter() - start}


def list_episodes(source: str) -> Figures:
    from robo_datasets import files
    from robo_datasets.sources.lerobot.reader import LeRobotReader

    start = time.perf_counter()
    episodes = LeRobotReader().list_episodes(files.path(source))
    return {"seconds": time.perf_counter() - start, "episodes": sum(not episode.error for episode in episodes)}


def _describe(recording: Path, folder: Path, lengths: Sequence[int], **changes: Any) -> dict[str, Any]:
    """Writes the recording's metadata for other episodes, and returns its info."""
    info = json.loads((recording / "meta/info.json").read_text()) | {"total_episodes": len(lengths), **changes}
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info))
    shutil.copyfile(recording / "meta/tasks.jsonl", folder / "meta/tasks.jsonl")
    entries = ({"episode_index": i, "tasks": ["pick"], "length": length} for i, length in enumerate(lengths))
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return info


def _place(folder: Path, template: str, episode: int, camera: str = CAMERA) -> Path:
    chunk, file = divmod(episode, 1000)
    path = folder / template.format(
        episode_index=episode, episode_chunk=chunk, chunk_index=chunk, file_index=file, video_key=camera
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _repeated(recording: Path, folder: Path, copies: int) -> Path:
    tables = [pq.read_table(file).drop_columns("episode_index") for file in sorted(recording.rglob("*.parquet"))]
    episodes = list(zip(tables, sorted(recording.rglob("*.mp4")), strict=True)) * copies
    info = _describe(recording, folder, [len(table) for table, _ in episodes])
    for index, (table, video) in enumerate(episodes):
        pq.write_table(table, _place(folder, info["data_path"], index))
        shutil.copyfile(video, _place(folder, info["video_path"], index))
    return folder


def _long(recording: Path, folder: Path) -> Path:
    """Loops the first 250 steps of a real episode, without encoding them again."""
    features = json.loads((recording / "meta/info.json").read_text())["features"]
    info = _describe(recording, folder, [LONG_STEPS], features=features | {f"{CAMERA}_2": features[CAMERA]})
    table = pq.read_table(min(recording.rglob("*.parquet"))).drop_columns(["episode_index", "frame_index"])
    pq.write_table(table.take(np.arange(LONG_STEPS) % 250), _place(folder, info["data_path"], 0))
    video = _place(folder, info["video_path"], 0)
    with av.open(str(min(recording.rglob("*.mp4")))) as short, av.open(str(video), "w") as long:
        stream, step = long.add_stream_from_template(short.streams.video[0], opaque=True), 0
        while step < LONG_STEPS:
            short.seek(0)
            for packet in itertools.islice(short.demux(video=0), 250):
                packet.pts = packet.dts = step * (packet.duration or 1)
                packet.stream = stream
                long.mux(packet)
                step += 1
    shutil.copyfile(video, _place(folder, info["video_path"], 0, f"{CAMERA}_2"))
    return folder


def _many(recording: Path, folder: Path, version: str) -> Path:
    """The episodes' files are empty, so that opening one would fail."""
    episodes, per_file, layout = np.arange(MANY_EPISODES), 1, {}
    if version == "v3.0":
        per_file, name = 500, "chunk-{chunk_index:03d}/file-{file_index:03d}"
        layout = {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    info = _describe(recording, folder, [30] * MANY_EPISODES, codebase_version=version, **layout)
    if version == "v3.0":
        place = {"chunk_index": episodes * 0, "file_index": episodes // per_file}
        clip = place | {"from_timestamp": episodes % per_file * 1.0, "to_timestamp": episodes % per_file + 1.0}
        table = {"episode_index": episodes, "length": episodes * 0 + 30, "tasks": [["pick"]] * MANY_EPISODES}
        table |= {f"data/{key}": value for key, value in place.items()}
        table |= {f"videos/{CAMERA}/{key}": value for key, value in clip.items()}
        pq.write_table(pa.table(table), _place(folder, "meta/episodes/chunk-000/file-000.parquet", 0))
    for number, template in itertools.product(range(MANY_EPISODES // per_file), ("data_path", "video_path")):
        _place(folder, info[template], number).touch()
    return folder
