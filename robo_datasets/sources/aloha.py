"""Reads ALOHA and ACT recordings: one `episode_<i>.hdf5` an episode, with raw or JPEG frames."""

import dataclasses
import re

from upath import UPath

from robo_datasets.editing.episode import Column, Episode, LeftOut
from robo_datasets.sources.io import hdf5
from robo_datasets.sources.source import EpisodeRef, Source
from robo_datasets.store.fields import METADATA

_NAME = re.compile(r"episode_?\d+$", re.IGNORECASE)
_CAMERAS = "observations/images"
_JOINT_FIELDS = ("action", "observation/qpos", "observation/qvel", "observation/effort")
_JOINTS = [f"{arm}_{joint}" for arm in ("left", "right") for joint in (*(f"joint_{i}" for i in range(6)), "gripper")]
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
        self.facts.rate_hz = 50.0
        return [EpisodeRef(name, location, fingerprint=mark) for name, location, mark in hdf5.find(source)]

    def read_episode(self, episode: EpisodeRef) -> Episode:
        columns: dict[str, object] = {}
        with hdf5.open_file(episode.file) as root:
            steps = len(hdf5.require(root, "action"))
            for key, array in hdf5.arrays(root).items():
                field = re.sub(rf"^({_CAMERAS}|observations)/", "observation/", key)
                field = key if field in columns else field
                if key == "compress_len":
                    columns[key] = LeftOut("it only gives the lengths of the JPEG frames")
                elif not key.startswith(("observations/", "base_action")) and (array.shape or ())[:1] != (steps,):
                    columns[key] = LeftOut("it does not have a row for each step")
                else:
                    column = hdf5.column(
                        episode.file, array, key=key, wanted=self.options.wants(field), padded=key.startswith(_CAMERAS)
                    )
                    columns[field] = _described(field, column) if isinstance(column, Column) else column
            if (simulated := hdf5.scalar(root, "sim")) is not None:
                columns[METADATA + "sim"] = bool(simulated)
        return columns


def _described(field: str, column: Column) -> Column:
    if column.kind == "encoded":
        return dataclasses.replace(column, warnings=[_COLOUR_ORDER])
    if field in _JOINT_FIELDS and getattr(column.values, "shape", ())[1:] == (len(_JOINTS),):
        return dataclasses.replace(column, names=_JOINTS)
    return column
