"""Finds ROS 1 bags, ROS 2 bags and MCAP files, and which files make one recording."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from robo_datasets import files, limits
from robo_datasets.errors import SetupError, import_extra, listed
from robo_datasets.options import Options
from robo_datasets.sources.columns import digest
from robo_datasets.sources.logs.source import LogSource, Offer
from robo_datasets.sources.logs.tracks import Log, every_part
from robo_datasets.sources.source import EpisodeRef

_SUFFIXES = (".bag", ".bag.active", ".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_METADATA = "metadata.yaml"
_NUMBERED = re.compile(r"(.*)_(\d+)\.(?:mcap|db3)(?:\.zstd)?", re.IGNORECASE)


def _topics() -> ModuleType:
    return import_extra("robo_datasets.sources.logs.topics", extra="ros")


class BagSource(LogSource):
    """A location is (the log's path, its files, the .msg files, the messages that it should have, a warning)."""

    FORMAT = "bag"
    LOOKS_FOR = "ROS bags or MCAP files (.bag, .db3, .mcap)"

    @classmethod
    def matches(cls, source: Any) -> bool:
        names = [source.name] if files.is_file(source) else (name for name, _ in files.walk(source))
        return any(name.lower().endswith(_SUFFIXES) for name in names)

    def logs(self, source: Any) -> list[EpisodeRef]:
        _topics()
        if self.options.clock not in (None, "header", "log"):
            raise SetupError(f"--clock is {self.options.clock!r}. For a bag, give header or log.")
        if self.options.source_rate:
            raise SetupError("--source-rate has no effect on a bag, whose messages have times. Leave it out.")
        found = {name: (location, mark) for name, location, mark in files.find(source, *_SUFFIXES, ".msg", _METADATA)}
        definitions = tuple(found[name] for name in found if name.lower().endswith(".msg"))
        folders: dict[str, list[str]] = {}
        for name in (name for name in found if name.lower().endswith(_SUFFIXES)):
            if (twin := name.removesuffix(".zstd").replace(".orig.bag", ".bag")) != name and twin in found:
                self.facts.notes.append(f"{name} was passed over as a copy of {twin}.")
            else:
                folders.setdefault(posixpath.dirname(name), []).append(name)
        logs = []
        for folder, names in folders.items():
            metadata = found.get(posixpath.join(folder, _METADATA))
            own_name = posixpath.basename(folder) or source.name
            for members, count, warning, error in _recordings(names, own_name, metadata and metadata[0]):
                is_folder = len(members) > 1 or count is not None
                name = (folder or source.name) if is_folder and len(members) >= len(names) else members[0]
                marks = [found[member][1] for member in members], [mark for _, mark in definitions], count
                paths = tuple(found[member][0] for member in members)
                location = (posixpath.dirname(paths[0]) if paths[1:] else paths[0], paths, definitions, count, warning)
                logs.append(EpisodeRef(name, location, fingerprint=digest(marks), error=error))
        order = {location: place for place, (location, _) in enumerate(found.values())}
        return sorted(logs, key=lambda log: order[log.location[1][0]])

    @classmethod
    def read_log(cls, location: tuple[Any, ...], options: Options) -> Log:
        _, paths, definitions, count, warning = location
        log: Log = _topics().read(paths, definitions, every_part(options), count)
        return Log(log.tracks, [*log.warnings, warning] if warning else log.warnings)

    def offers(self, log: EpisodeRef) -> list[Offer]:
        return list(_topics().offers(*log.location[1:3]))


def _recordings(
    names: Sequence[str], folder: str, metadata: str | None
) -> Iterator[tuple[list[str], int | None, str | None, str | None]]:
    """Groups one folder's files. Yields each recording's files, its stated messages, a warning and an error.

    Numbered files are one recording if metadata.yaml says so, or else if they are named after their folder, as the
    recorder names them. Other files, such as episode_0.mcap and episode_1.mcap, are a recording each.
    """
    by_name = {posixpath.basename(name).removesuffix(".zstd"): name for name in names}
    numbered = {name: match for name in names if (match := _NUMBERED.fullmatch(posixpath.basename(name)))}
    stated, count = _stated(metadata) if metadata else ([], None)
    members = [by_name[name] for name in stated if name in by_name]
    if stated and not members and len(stated) == len(names) == 1:  # The file was renamed.
        members, stated = list(names), []
    stems = {numbered[name][1] for name in members if name in numbered} if members else {folder}
    members += [name for name, match in numbered.items() if match[1] in stems and name not in members]
    if members:
        absent = [name for name in stated if name not in by_name]
        if count is None and members[1:]:
            numbers = {int(numbered[name][2]) for name in members}
            absent = [f"{folder}_{number + 1}" for number in sorted(numbers)[:-1] if number + 1 not in numbers]
        error = f"the recording lacks {listed(absent)}. Copy it again, or build its files one by one."
        joined = f"; its {len(members)} numbered files were read as one recording" if members[1:] else ""
        warning = f"{_METADATA} is missing or unreadable, as after a crash, so the end may be lost{joined}"
        yield members, count, warning if count is None else None, error if absent else None
    for name in (name for name in names if name not in members):
        is_piece = name in numbered and ".db3" in name.lower() and metadata is None and name != folder
        warning = f"it has no {_METADATA}, as after a crash, and was read by itself"
        yield [name], None, warning if is_piece else None, None


def _stated(metadata: str) -> tuple[list[str], int | None]:
    """Returns the files and the count of messages that a ROS 2 bag's metadata gives, if it is that and is whole."""
    yaml = import_extra("yaml", extra="ros")
    text = files.read(files.path(metadata))
    limits.check(f"bytes in {metadata}", len(text), limits.METADATA_BYTES)
    try:
        about = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["rosbag2_bagfile_information"]
        names = [re.split(r"[/\\]", path)[-1].removesuffix(".zstd") for path in about["relative_file_paths"]]
        return list(dict.fromkeys(names)), int(about["message_count"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        return [], None
