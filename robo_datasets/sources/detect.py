"""Recognises a recording's format."""

import importlib
from collections.abc import Iterator

from upath import UPath

from robo_datasets import files
from robo_datasets.errors import SetupError, listed, unknown
from robo_datasets.sources.lerobot.info import PATH as LEROBOT_INFO
from robo_datasets.sources.source import Source

# Formats that a file name gives away come first; each is imported only when its turn comes.
_BUILT_IN = (
    "lerobot.reader.LeRobotReader",
    "built.BuiltSource",
    "rlds.RldsReader",
    "replay_buffer.ReplayBufferReader",
    "minari.MinariReader",
    "image_memory.ImageMemoryReader",
    "robomimic.RobomimicReader",
    "aloha.AlohaReader",
    "dreamer.DreamerReader",
    "rollouts.RolloutReader",
    "rollouts.WorldModelsReader",
    "logs.bags.BagSource",
    "logs.folders.FolderSource",
)


def formats() -> Iterator[type[Source]]:
    """Yields the formats that the program has defined, the latest first, and then the built-in ones."""
    for kind in reversed(Source.__subclasses__()):
        if not kind.__module__.startswith("robo_datasets."):
            yield kind
    for entry in _BUILT_IN:
        module, _, name = entry.rpartition(".")
        yield getattr(importlib.import_module(f"robo_datasets.sources.{module}"), name)


def named(name: str) -> type[Source]:
    if found := next((kind for kind in formats() if name == (kind.FORMAT or kind.__name__)), None):
        return found
    error = unknown("format", name, [kind.FORMAT for kind in formats() if kind.FORMAT])
    raise SetupError(f"{error} For a format of your own, import its module, or add --imports MODULE.")


def format_of(source: UPath) -> type[Source]:
    if source.protocol in ("http", "https") and named("rlds").matches(source):  # It alone needs no listing.
        return named("rlds")
    if found := next((kind for kind in formats() if kind.matches(source)), None):
        return found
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
    looked_for = "".join(f"\n  {kind.FORMAT}: {kind.LOOKS_FOR}" for kind in formats() if kind.LOOKS_FOR)
    raise SetupError(
        f"{source} is in no format that can be read.{held} Looked for:{looked_for}\n"
        "Give the folder of one such recording, or subclass rd.Builder for your own format."
    )
