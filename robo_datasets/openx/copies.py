"""Finds a config's copy under a source, and makes sure that it is that dataset and no other."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from upath import UPath

import robo_datasets as rd
from robo_datasets.openx import table
from robo_datasets.openx.table import Row

PREPARED = (
    "it is 256x256, unlike the original, as in copies prepared for Octo and OpenVLA. Those are RGB already, so its "
    "colours were left alone. If they look wrong, give --bgr"
)
_INFO = "dataset_info.json"
_AS_IT_IS = "build it as it is with `robo-datasets build PATH --name NAME`."
_STANDARD = f"is in the common layout already. Give the original, or {_AS_IT_IS}"


def find(source: UPath, row: Row) -> tuple[UPath, str | None]:
    """Returns the copy's folder, and its format where that should not be detected.

    The source is that folder, or one that holds it by name. A conversion comes first, as it does by default.
    """
    if source.protocol in ("http", "https"):  # It cannot be listed.
        _check_name(source, source.parent.name, row)
        return source, "rlds"
    if source.protocol == "hf" or (source / "meta").is_dir():
        if not row.conversion:
            raise rd.Error(f"{source} is a LeRobot dataset. Give the original RLDS of {row.name}, or {_AS_IT_IS}")
        return source, "lerobot"
    for pattern in (f"{row.name}_lerobot", f"{row.name}_[0-9]*_lerobot") if row.conversion else ():
        if len(found := sorted(source.glob(pattern))) > 1:  # The converter puts a version in the name.
            raise rd.Error(f"{source} holds several copies of {row.name}: {', '.join(map(str, found))}. Give one.")
        if found:
            return found[0], "lerobot"
    for folder in (source, *(source / name for name in row.names)):
        versions = [folder, folder / row.version, *sorted(folder.glob("[0-9]*.[0-9]*.[0-9]*"), reverse=True)]
        if original := next((each for each in versions if (each / _INFO).is_file()), None):
            with contextlib.suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):  # The reader explains.
                _check_name(original, json.loads((original / _INFO).read_bytes())["name"], row)
            return original, None
    names = [*([f"{row.name}_lerobot"] if row.conversion else []), *row.names]
    raise rd.Error(f"{source} has no {_INFO}, and holds no {' or '.join(names)}. Give a copy of {row.name}.")


def _check_name(folder: UPath, name: str, row: Row) -> None:
    """Many datasets have the same fields, and another's recipe would swap their colours or invert their gripper."""
    if name == "openx":
        raise rd.Error(f"{folder} {_STANDARD}")
    if name not in row.names and any(name in other.names for other in table.rows().values()):
        raise rd.Error(f"{folder} is {name}, not {row.name}. Choose its own config, or {_AS_IT_IS}")


def check_untouched(folder: UPath, facts: rd.Facts) -> None:
    """Whatever it is named, a config's own output may have the original's widths, and would be inverted again."""
    if "primary_camera" in facts.conventions:
        raise rd.Error(f"{folder} {_STANDARD}")


def check_conversion(reader: Any, row: Row) -> list[str]:
    """Returns what to report. All six have the same widths, so another's columns would take this one's names."""
    assert row.conversion and row.rate_hz
    info, robot, notes = reader.info, reader.facts.robot, [*row.conversion.caveats]
    found, expected = (
        ", ".join(sorted(name.removeprefix("observation/") for name in names)) for names in (info.cameras, row.pictures)
    )
    # Later versions of the converter cut the rate to a whole number.
    if found != expected or info.fps not in (row.rate_hz, int(row.rate_hz)):
        raise rd.Error(
            f"{reader.source} is not {row.name}: it has the cameras [{found}] at {info.fps:g} Hz, not [{expected}] at "
            f"{row.rate_hz:g} Hz. Choose its own config, or {_AS_IT_IS}"
        )
    if info.fps != row.rate_hz:
        notes.append(f"This copy's timestamps assume {info.fps:g} Hz, but the rate is {row.rate_hz:g} Hz.")
    if robot and row.conversion.robot_word not in robot.lower():
        notes.append(f"This copy's robot is {robot!r}, not {row.robot}. Is it {row.name}?")
    return notes


def is_prepared(episode: Mapping[str, Any], row: Row) -> bool:
    """Tells a copy that went through Octo's preparation, which resizes the cameras and turns BGR to RGB."""
    for name in (f"observation/{camera}" for camera in row.bgr):
        if isinstance(frames := episode.get(name), rd.Frames) and len(frames):
            return frames.shape[1:3] == (256, 256) != row.specs[name].shape[:2]
    return False
