"""Compares one stored episode with a fresh reading of its source."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from robo_datasets.building.convert.cameras import Camera
from robo_datasets.building.convert.episode import PreparedEpisode
from robo_datasets.building.convert.spec import Spec
from robo_datasets.errors import Error
from robo_datasets.store.codecs import images
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_FRAMES_AT_ONCE = 32
_VALUES_AT_ONCE = 1 << 22


def compare(dataset: Dataset, position: int, episode: PreparedEpisode) -> dict[str, float]:
    """Raises `Error` at the first difference. Returns the worst PSNR, in dB, of each camera stored lossily."""
    stored, steps = dataset.manifest, int(dataset.lengths[position])
    if episode.length != steps:
        raise Error(f"the source has {episode.length} steps but {steps} are stored.")
    episode.conform(Spec(stored.fields, stored.metadata_fields, "the stored dataset", is_shared=True))
    for field in stored.fields:
        if not field.is_camera:
            _compare_values(dataset, position, episode, field)
    metadata = dataset.metadata(position)
    for name, value in episode.metadata(0).items():
        # As text, so that NaN equals NaN. The build gives the id and index, which are the caller's to check.
        if name not in ("episode_id", "episode_index") and repr(value) != repr(metadata[name]):
            raise Error(f"its metadata {name!r} is {value!r} in the source but {metadata[name]!r} as stored.")
    worst = {name: _compare_frames(dataset, position, name, camera) for name, camera in episode.cameras.items()}
    return {name: psnr for name, psnr in worst.items() if psnr is not None}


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
    field, worst = dataset.fields[name], None
    for step, (source, data) in enumerate(zip(camera.frames(), _stored_frames(dataset, position, name), strict=True)):
        if isinstance(source, bytes) and source == data:
            continue
        found = field.codec.decode_step(data)
        pixels = field.codec.decode_step(source) if isinstance(source, bytes) else source
        if field.lossy and not isinstance(source, bytes):
            # No bound on the error would do: in a still scene, the next frame is nearer than JPEG's own loss.
            matches = np.array_equal(found, images.decode(images.encode_jpeg(pixels)))
            worst = min(worst or math.inf, _psnr(found, pixels))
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
