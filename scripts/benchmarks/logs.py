"""Building a bag of compressed frames, beside rosbags' bare pass over it, and at ten times the length."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from benchmarks.harness import Bench, Figures, folder_mb, measure

STREAMS = {"observation/image": "/camera", "observation/state": "/joints.position", "action": "/command.data"}
SECONDS = 600


def write_bag(folder: Path, kind: str, seconds: int) -> Path:
    """Writes 50 KB JPEGs and commands at 30 Hz, and seven joints at 300 Hz."""
    from rosbags import rosbag1, rosbag2
    from rosbags.typesys import Stores, get_typestore

    is_ros1, rng = kind == "ROS 1", np.random.default_rng(0)
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    types, serialize = store.types, store.serialize_ros1 if is_ros1 else store.serialize_cdr
    scenes = rng.integers(0, 256, (30, 40, 40, 3), np.uint8).repeat(12, 1).repeat(16, 2)
    frames = [np.frombuffer(imagecodecs.jpeg8_encode(scene, level=85), np.uint8) for scene in scenes]
    path, names = folder / ("take.bag" if is_ros1 else "take"), [f"joint_{number}" for number in range(7)]
    plugin = rosbag2.StoragePlugin.MCAP if kind == "MCAP" else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer:
        connections = {}

        def put(topic: str, name: str, at: int, *values: Any) -> None:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=store)
            writer.write(connections[topic], at, serialize(types[name](*values), name))

        layout = types["std_msgs/msg/MultiArrayLayout"]([], 0)
        for tick in range(300 * seconds):
            at = 1_700_000_000 * 10**9 + tick * 10**9 // 300
            stamp = types["builtin_interfaces/msg/Time"](*divmod(at, 10**9))
            header = types["std_msgs/msg/Header"](*[tick] * is_ros1, stamp, "base")
            put("/joints", "sensor_msgs/msg/JointState", at, header, names, *rng.random((3, 7)))
            if tick % 10 == 0:
                put("/camera", "sensor_msgs/msg/CompressedImage", at, header, "jpeg", frames[tick // 10 % 30])
                put("/command", "std_msgs/msg/Float64MultiArray", at, layout, rng.random(7))
    return path


def bare_pass(bag: str) -> Figures:
    """Reads and deserializes every message, and keeps nothing."""
    from rosbags.highlevel import AnyReader

    start = time.perf_counter()
    with AnyReader([Path(bag)]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)
    return {"seconds": time.perf_counter() - start}


def ours(bag: str, data_dir: str) -> Figures:
    """Builds a step for every frame, and times it after the imports."""
    import apache_beam.runners.portability.fn_api_runner  # noqa: F401

    import robo_datasets as rd
    from robo_datasets.sources import detect
    from robo_datasets.sources.logs import topics  # noqa: F401

    list(detect.formats())
    build, start = rd.build, time.perf_counter()
    build(bag, name="arm", data_dir=data_dir, streams=STREAMS)
    return {"seconds": time.perf_counter() - start}


def run(bench: Bench, seconds: int = SECONDS) -> None:
    build = partial(bench.measure_writing, ours)
    for kind in ("ROS 1", "SQLite", "MCAP"):
        bag = write_bag(bench.fresh_folder(), kind, seconds)
        bare, built = bench.medians([partial(measure, bare_pass, bag=bag), partial(build, bag=bag)], by="seconds")
        label = f"{kind}, {seconds} s in {folder_mb(bag.parent):,.0f} MB"
        bench.row(label, f"{built['seconds']:.2f} s, {built['peak_mb']:,.0f} MB; bare pass {bare['seconds']:.2f} s")
        bench.target(f"{kind}: build / rosbags' bare pass", built["seconds"] / bare["seconds"], at_most=2)
        shutil.rmtree(bag.parent)
    short = build(bag=write_bag(bench.fresh_folder(), "MCAP", seconds // 10))
    bench.row(f"MCAP, {seconds // 10} s", f"{short['seconds']:.2f} s, {short['peak_mb']:,.0f} MB")
    bench.target(
        "Memory of a bag ten times as long / the short one's", built["peak_mb"] / short["peak_mb"], at_most=1.1
    )
