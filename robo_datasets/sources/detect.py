"""Recognises a recording's format."""

import importlib
from collections.abc import Iterator

from upath import UPath

from robo_datasets import files
from robo_datasets.errors import SetupError, listed
from robo_datasets.sources.lerobot.info import PATH as LEROBOT_INFO
from robo_datasets.sources.reader import Reader

# Formats that a file name gives away come first; each reader is imported only when its turn comes.
_READERS = (
    "lerobot.reader.LeRobotReader",
    "rlds.RldsReader",
    "replay_buffer.ReplayBufferReader",
    "image_memory.ImageMemoryReader",
    "robomimic.RobomimicReader",
    "aloha.AlohaReader",
    "rollouts.RolloutReader",
)


def readers() -> Iterator[type[Reader]]:
    for entry in _READERS:
        module, _, name = entry.rpartition(".")
        yield getattr(importlib.import_module(f"robo_datasets.sources.{module}"), name)


def reader_for(source: UPath) -> type[Reader]:
    for reader in readers():
        if reader.matches(source):
            return reader
    nearby = [source.parent, source.parent.parent, *(source / name for name in files.subfolders(source)[:64])]
    if datasets := [folder for folder in nearby if (folder / LEROBOT_INFO).is_file()]:
        raise SetupError(
            f"{source} is not itself a recording. Give a LeRobot dataset's own folder: {listed(datasets)}."
        )
    if source.is_file():
        files.open_source(source).close()  # Names a Git LFS pointer for what it is.
    held = (
        f" It holds {listed(sorted(child.name for child in source.iterdir())) or 'nothing'}." if source.is_dir() else ""
    )
    looked_for = "".join(f"\n  {reader.FORMAT}: {reader.LOOKS_FOR}" for reader in readers())
    raise SetupError(
        f"{source} is in no format that can be read.{held} Looked for:{looked_for}\n"
        "Give the folder of one such recording, or subclass rd.Builder for your own format."
    )
