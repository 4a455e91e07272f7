"""Compares one stored episode with a fresh reading of its source."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from robo_datasets.building.convert.episode import PreparedEpisode
from robo_datasets.building.convert.faults import blaming
from robo_datasets.building.convert.spec import Spec
from robo_datasets.building.recipe import Recipe
from robo_datasets.errors import Error
from robo_datasets.sources.episode import EpisodeRef
from robo_datasets.store.codecs import images
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_FRAMES_AT_ONCE = 32
_VALUES_AT_ONCE = 1 << 22


def compare(dataset: Dataset, position: int, recipe: Recipe, ref: EpisodeRef) -> dict[str, float]:
    """Raises `BadEpisode` at the first difference. Returns the worst PSNR, in dB, of each camera stored lossily."""
    stored, steps = dataset.manifest, int(dataset.lengths[position])
    with blaming(ref):
        episode = PreparedEpisode(recipe, ref)
        episode.conform(Spec(stored.fields, stored.metadata_fields, "as it is stored"))
        if episode.length not in (None, steps):
            raise Error(f"the source has {episode.length} steps but {steps} are stored.")
        episode.length = steps
        metadata = dataset.metadata(position)
        for name, value in episode.metadata(metadata["episode_index"], 0).items():
            if repr(value) != repr(metadata[name]):  # As text, so that NaN equals NaN.
                raise Error(f"its metadata {name!r} is {value!r} in the source but {metadata[name]!r} as stored.")
        for field in stored.fields:
            if not field.is_camera:
                _compare_values(dataset, position, episode, field)
        return _compare_frames(dataset, position, episode)


def _compare_values(dataset: Dataset, position: int, episode: PreparedEpisode, field: Field) -> None:
    steps, stride = int(dataset.lengths[position]), max(1, _VALUES_AT_ONCE // field.size)
    for start in range(0, steps, stride):
        stop = min(start + stride, steps)
        expected = episode.values(field.name, start, stop, is_end=stop == steps)
        found = dataset.read(position, field.name, start, stop)
        differs = (found != expected) & ((found == found) | (expected == expected))  # NaN equals NaN here.
        if differs.any():
            at = tuple(np.argwhere(differs)[0])
            raise Error(
                f"{field.name!r} at step {start + at[0]} is {expected[at]} in the source but {found[at]} as stored."
            )


def _compare_frames(dataset: Dataset, position: int, episode: PreparedEpisode) -> dict[str, float]:
    if not episode.cameras:
        return {}
    worst: dict[str, float] = {}
    fresh = episode.together([camera.frames() for camera in episode.cameras.values()])
    stored = zip(*(_stored_frames(dataset, position, name) for name in episode.cameras), strict=True)
    for step, (sources, kept) in enumerate(zip(fresh, stored, strict=True)):
        for name, (pixels, copy), data in zip(episode.cameras, sources, kept, strict=True):
            if data == copy:
                continue
            found = np.empty(pixels.shape, pixels.dtype)
            images.decode_into(data, found)
            if dataset.fields[name].lossy and copy is None:
                # No bound on the error would do: in a still scene, the next frame is nearer than JPEG's own loss.
                matches = np.array_equal(found, images.decode(images.encode_jpeg(pixels)))
                worst[name] = min(worst.get(name, math.inf), _psnr(found, pixels))
            else:
                matches = found.tobytes() == pixels.tobytes()
            if not matches:
                raise Error(f"{name!r} at step {step} differs from the source's frame ({_psnr(found, pixels):.1f} dB).")
    return worst


def _stored_frames(dataset: Dataset, position: int, name: str) -> Iterator[bytes]:
    steps = int(dataset.lengths[position])
    runs = ((start, min(start + _FRAMES_AT_ONCE, steps)) for start in range(0, steps, _FRAMES_AT_ONCE))
    return itertools.chain.from_iterable(dataset.read_encoded(position, name, *run) for run in runs)


def _psnr(one: np.ndarray, other: np.ndarray) -> float:
    error = float(np.mean(np.square(np.subtract(one, other, dtype=np.float32))))
    return 10 * math.log10(255**2 / error) if error else math.inf
