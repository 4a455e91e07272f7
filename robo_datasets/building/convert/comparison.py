"""Compares one stored episode with a fresh reading of its source."""

import itertools
import math

import numpy as np

from robo_datasets.building.convert.cameras import Camera, psnr
from robo_datasets.building.convert.episode import PreparedEpisode
from robo_datasets.building.convert.spec import Spec
from robo_datasets.errors import Error
from robo_datasets.store import wire
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_PIXELS_AT_ONCE = 64 << 20
RELABELLED = "Its numbers and frames are equal."

_VALUES_AT_ONCE = 1 << 22


def compare(dataset: Dataset, position: int, episode: PreparedEpisode) -> dict[str, float]:
    """Raises `Error` at the first difference. Returns the worst PSNR, in dB, of each camera stored lossily."""
    stored, steps = dataset.manifest, int(dataset.lengths[position])
    if episode.length != steps:
        raise Error(f"the source has {episode.length} steps but {steps} are stored.")
    episode.conform(Spec(stored.fields, stored.metadata_fields, "the stored dataset", is_shared=True))
    for field in stored.fields:
        if field.is_numeric:
            _compare_values(dataset, position, episode, field)
    worst = {name: _compare_frames(dataset, position, name, camera) for name, camera in episode.cameras.items()}
    try:
        _compare_labels(dataset, position, episode)
    except Error as error:
        raise Error(f"{error} {RELABELLED}") from error
    return {name: psnr for name, psnr in worst.items() if psnr is not None}


def _compare_labels(dataset: Dataset, position: int, episode: PreparedEpisode) -> None:
    for field in dataset.manifest.fields:
        if field.is_text:
            _compare_values(dataset, position, episode, field)
    metadata = dataset.metadata(position)
    for name, value in episode.metadata(0).items():
        # As text, so that NaN equals NaN. The build gives the ids and index, which are the caller's to check.
        if name not in ("episode_id", "episode_index", "source_episode_id") and repr(value) != repr(metadata[name]):
            raise Error(f"its metadata {name!r} is {value!r} in the source but {metadata[name]!r} as stored.")


def _compare_values(dataset: Dataset, position: int, episode: PreparedEpisode, field: Field) -> None:
    steps, stride = int(dataset.lengths[position]), max(1, _VALUES_AT_ONCE // field.size)
    for start in range(0, steps, stride):
        stop = min(start + stride, steps)
        expected = episode.values(field.name, start, stop)
        found = dataset.read(position, field.name, start, stop)
        differs = (found != expected) & ((found == found) | (expected == expected))  # NaN equals NaN here.
        if differs.any():
            at = tuple(np.argwhere(differs)[0])
            raise Error(
                f"{field.name!r} at step {start + at[0]} is {expected[at]} in the source but {found[at]} as stored."
            )


def _compare_frames(dataset: Dataset, position: int, name: str, camera: Camera) -> float | None:
    field, codec, worst = dataset.fields[name], camera.codec, None
    steps, stride, sources = int(dataset.lengths[position]), max(1, _PIXELS_AT_ONCE // field.size), camera.frames()
    for start in range(0, steps, stride):
        request, decoded = (position, name, start, min(start + stride, steps)), None
        items = [item for run in dataset.fetch([request])[0] for item in wire.byte_strings(run.data)]
        for number, (item, source) in enumerate(zip(items, itertools.islice(sources, len(items)), strict=True)):
            if isinstance(source, bytes) and source == item:
                continue
            decoded = dataset.read(*request) if decoded is None else decoded
            found, pixels = decoded[number], codec.decode_step(source) if isinstance(source, bytes) else source
            matches = found.tobytes() == pixels.tobytes()
            if field.lossy and not isinstance(source, bytes):
                matches, worst = (
                    matches or codec.is_encoding_of(item, pixels),
                    min(worst or math.inf, psnr(found, pixels)),
                )
            if not matches:
                step = start + number
                raise Error(f"{name!r} at step {step} differs from the source's frame ({psnr(found, pixels):.1f} dB).")
    next(sources, None)  # At its end a camera checks its count.
    return worst
