"""Reads ALOHA and ACT recordings: one `episode_<i>.hdf5` an episode, with raw or JPEG frames."""

import contextlib
import dataclasses
import re
from typing import Any

import h5py
from upath import UPath

from robo_datasets.editing.episode import Column, Episode, LeftOut
from robo_datasets.errors import Error
from robo_datasets.sources.columns import NO_ROWS, measured_rate, rates_differ, with_warnings
from robo_datasets.sources.io import hdf5
from robo_datasets.sources.source import EpisodeRef, Source, damage
from robo_datasets.store.fields import METADATA

_NAME = re.compile(r"episode_?\d+$", re.IGNORECASE)
_CAMERAS = "observations/images"
_JOINT_FIELDS = ("action", "observation/qpos", "observation/qvel", "observation/effort")
_JOINTS = [f"{arm}_{joint}" for arm in ("left", "right") for joint in (*(f"joint_{i}" for i in range(6)), "gripper")]
_USUAL_HZ = 50.0
_RATE_NAME = re.compile(r"fps|hz|(frame_?|control_|sampling_)?(rate|freq|frequency)(_hz)?", re.IGNORECASE)
_CLOCK_NAME = re.compile(r"(observations/)?(time_?stamps?|times?|ts|t)(_[mun]?s)?", re.IGNORECASE)
_COLOUR_ORDER = (
    "colours are read in the order that the JPEGs state; ALOHA's recorder swaps red and blue when its cameras "
    "deliver RGB, so preview an episode: --bgr with the camera's name swaps them back"
)


class AlohaReader(Source):
    FORMAT = "aloha"
    LOOKS_FOR = "episode_<i>.hdf5 files with observations and action"

    @classmethod
    def matches(cls, source: UPath) -> bool:
        return hdf5.matches(source, group="observations", named=_NAME.search)

    def list_episodes(self, source: UPath) -> list[EpisodeRef]:
        found, rate = hdf5.find(source), None
        for _, location, _ in found:  # The first file that opens speaks for all. Reading compares the others.
            try:
                with hdf5.open_file(location) as root:
                    rate = next(iter(_rates(root).values()), None)
                break
            except Error as error:
                damage(error)
        if not (rate or self.options.source_rate):
            self.facts.notes.append(
                f"The files state no rate, so ALOHA's {_USUAL_HZ:g} Hz is assumed. State another with --source-rate."
            )
        self.facts.rate_hz = rate or self.options.source_rate or _USUAL_HZ
        self.facts.conventions["action_kind"] = "absolute"
        return [EpisodeRef(name, location, fingerprint=mark) for name, location, mark in found]

    def read_episode(self, episode: EpisodeRef) -> Episode:
        columns: dict[str, Any] = {}
        with hdf5.open_file(episode.file) as root:
            steps = len(hdf5.require(root, "action"))
            for key, array in hdf5.arrays(root).items():
                field = re.sub(rf"^({_CAMERAS}|observations)/", "observation/", key)
                field = key if field in columns else field
                if key == "compress_len":
                    columns[key] = LeftOut("it only gives the lengths of the JPEG frames")
                elif not key.startswith(("observations/", "base_action")) and (array.shape or ())[:1] != (steps,):
                    columns[key] = NO_ROWS
                else:
                    column = hdf5.column(
                        episode.file, array, key=key, wanted=self.options.wants(field), padded=key.startswith(_CAMERAS)
                    )
                    columns[field] = _described(field, column) if isinstance(column, Column) else column
            if (simulated := hdf5.scalar(root, "sim")) is not None:
                columns[METADATA + "sim"] = bool(simulated)
            taken, rates = self.options.source_rate or self.facts.rate_hz, _rates(root)
        if any(rates_differ(rate, taken) for rate in rates.values()):
            stated = " and ".join(f"{rate:g} Hz by its {what}" for what, rate in rates.items())
            warning = f"the file runs at {stated}, but is taken to be at {taken:g} Hz; --source-rate sets that"
            return with_warnings(columns, [warning], self.options)
        return columns


def _rates(root: h5py.File) -> dict[str, float]:
    """Returns the rate that each attribute declares, and then that which each clock shows."""
    rates: dict[str, Any] = {}
    for name in (name for name in root.attrs if isinstance(name, str)):
        if (name.lower() == "dt" or _RATE_NAME.fullmatch(name)) and (value := hdf5.scalar(root, name)):
            with contextlib.suppress(ValueError, ZeroDivisionError):
                rates[f"attribute {name}"] = float(f"{float(value) ** (-1 if name.lower() == 'dt' else 1):.6g}")
    group = hdf5.get(root, "observations")
    inner = [f"observations/{name}" for name in hdf5.names(group)] if isinstance(group, h5py.Group) else []
    for key in filter(_CLOCK_NAME.fullmatch, [*hdf5.names(root), *inner]):
        if isinstance(array := hdf5.get(root, key), h5py.Dataset) and array.shape and array.size == len(array):
            rates[f"array {key}"] = measured_rate(hdf5.read(array))
    return {what: rate for what, rate in rates.items() if rate and 0 < rate < 1e6}


def _described(field: str, column: Column) -> Column:
    if column.kind == "encoded":
        return dataclasses.replace(column, warnings=[_COLOUR_ORDER])
    if field in _JOINT_FIELDS and getattr(column.values, "shape", ())[1:] == (len(_JOINTS),):
        return dataclasses.replace(column, names=_JOINTS)
    return column
