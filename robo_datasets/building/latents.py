"""`rd.encode`: builds a dataset of latents from a built dataset of frames."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from upath import UPath

from robo_datasets import files
from robo_datasets.building.api import build
from robo_datasets.building.builder import Builder
from robo_datasets.building.convert.listing import EVAL_NAMES
from robo_datasets.building.encoder import EncodeFunction, Encoder
from robo_datasets.building.output.workspace import WORK_FOLDER
from robo_datasets.editing.episode import Column, Episode
from robo_datasets.errors import Error, SetupError, listed, unknown
from robo_datasets.sources.source import EpisodeRef
from robo_datasets.store import features, locate, manifest
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import IDENTITY, METADATA, Field

MU, LOGVAR = "observation/mu", "observation/logvar"

_BATCH_FRAMES = 256
_BATCH_VALUES = 8 << 20  # Large frames come fewer to a batch.
_TRIAL_FRAMES = 8

T = TypeVar("T")


def encode(
    dataset: files.Location,
    *,
    encoder: EncodeFunction | files.Location,
    name: str,
    data_dir: files.Location | None = None,
    camera: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    beam_pipeline_options: Any = None,
) -> Builder:
    """Builds `name`: a built dataset with `observation/mu` and `observation/logvar` in place of one camera.

    Prints the report and returns the new dataset's TFDS builder. Resuming and `overwrite` are as in `build`.

    Args:
      encoder: A function, a Keras model, "MODULE:FUNCTION" or a .keras file. It maps float32 frames [B, H, W, C],
        divided by 255, to (mu, logvar), each [B, Z].
      camera: Needed where there are several. The others are copied as they are.
    """
    source, root = Dataset(dataset, data_dir), locate.data_root(data_dir)
    for folder in (source.folder, source.shard_folder):
        if files.resolved(folder).is_relative_to(files.resolved(root / name)):
            raise SetupError(f"The latents would replace {folder}, which holds the frames. Give them another --name.")
    held_out = [split for split in source.splits if split in EVAL_NAMES]
    if len(held_out) > 1:
        raise SetupError(f"{source.name} has the splits {listed(held_out)}, which a build would join. Rename one.")
    if len(empty := source.episode_indices[source.lengths == 0]):
        raise SetupError(
            f"Episode {empty[0]} of {source.name} has no steps. Copy the dataset without it first: "
            f"robo-datasets build {source.shard_folder} --name NAME --skip-bad"
        )
    recipe = EncodedDataset(data_dir=root / WORK_FOLDER)
    recipe.prepare(source, _choose_camera(source, camera), Encoder(encoder))
    if not overwrite:
        _refuse_other_encoder(root / name / str(recipe.version), recipe.latent_fields[0])
    return build(
        recipe,
        source=source.folder,
        name=name,
        data_dir=root,
        eval_split_name=held_out[0] if held_out else "eval",
        overwrite=overwrite,
        workers=workers,
        # Threads share one model, which uses every core or the GPU itself. Each process would load its own.
        beam_pipeline_options=beam_pipeline_options or "direct_running_mode=in_memory",
    )


@dataclasses.dataclass(frozen=True)
class _Lazy:
    """A column that is read when it is sliced, so that the build's look at one step does not encode an episode."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]

    def __getitem__(self, steps: slice) -> np.ndarray:
        return self.read(*steps.indices(self.shape[0])[:2])


class EncodedDataset(Builder, skip_registration=True):
    """Reads a built dataset's episodes, passing one camera through the encoder."""

    def prepare(self, dataset: Dataset, camera: Field, encoder: Encoder) -> None:
        """Tries the encoder on a few frames, to learn its width and its identity."""
        self._dataset, self._camera, self._encoder = dataset, camera, encoder
        trial = self._run_encoder(0, 0, min(_TRIAL_FRAMES, int(dataset.lengths[0])))
        # The build sends a builder's own functions whole to workers that cannot import them.
        self._function = encoder.function
        identity = encoder.identity(trial)
        origin = f"the latent of {camera.name}, from the encoder whose hash is {identity[:16]}."
        self.latent_fields = (
            Field(MU, "float32", trial.shape[2:], doc=f"The mean of {origin}"),
            Field(LOGVAR, "float32", trial.shape[2:], doc=f"The log variance of {origin}"),
        )
        facts = dataset.manifest
        self._fingerprint = hashlib.sha256(manifest.to_json([facts, camera.name, identity])).hexdigest()
        self._kept = [field for field in facts.fields if field != camera]
        self._scalars = [field for field in facts.metadata_fields if field.name not in (own.name for own in IDENTITY)]
        self.RATE_HZ, self.ROBOT, self.LICENSE, self.CITATION = (
            facts.rate_hz,
            facts.robot,
            facts.license,
            facts.citation,
        )
        self.DESCRIPTION = f"{dataset.name}, with latents in place of {camera.name}."
        self.FEATURES = features.connectors([*self._kept, *self.latent_fields])
        self.FEATURES |= {METADATA + name: value for name, value in features.connectors(self._scalars).items()}

    def list_episodes(self, source: UPath) -> Iterator[EpisodeRef]:
        dataset = self._dataset
        for position in range(len(dataset)):
            yield EpisodeRef(
                id=dataset.metadata(position)["episode_id"],
                location=(position,),
                split=dataset.split_of(position),
                steps=int(dataset.lengths[position]),
                fingerprint=self._fingerprint,
                index=int(dataset.episode_indices[position]),
            )

    def read_episode(self, episode: EpisodeRef) -> Episode:
        position = int(episode.location[0])
        steps = int(self._dataset.lengths[position])
        columns: dict[str, Any] = {field.name: self._copied(position, steps, field) for field in self._kept}
        metadata = self._dataset.metadata(position)
        for field in self._scalars:
            columns[METADATA + field.name] = np.array(metadata[field.name], field.array_dtype)[()]

        both = functools.lru_cache(maxsize=1)(functools.partial(self._latents, position))
        readers = (lambda start, stop: both(start, stop)[0], lambda start, stop: both(start, stop)[1])
        conversion = f"encoded from {self._camera.name} by {self._encoder.name}"
        for field, read in zip(self.latent_fields, readers, strict=True):
            values = _Lazy((steps, *field.shape), field.array_dtype, read)
            columns[field.name] = Column(values, kind="tensor", conversions=[conversion])
        return columns

    def _copied(self, position: int, steps: int, field: Field) -> Column:
        if field.is_camera:
            runs = (_read(self._dataset.read_encoded, position, field.name, *run) for run in _batches(field, 0, steps))
            frames = (frame for run in runs for frame in run)
            return Column(frames, kind="encoded", source_name=field.source_name, frame_dtype=field.dtype)
        values = _Lazy(
            (steps, *field.shape), field.array_dtype, functools.partial(_read, self._dataset.read, position, field.name)
        )
        return Column(values, kind="tensor", source_name=field.source_name, names=field.names)

    def _latents(self, position: int, start: int, stop: int) -> np.ndarray:
        """Returns mu and logvar, [2, stop - start, Z]."""
        [width] = self.latent_fields[0].shape
        latents = np.empty((2, stop - start, width), np.float32)
        for first, last in _batches(self._camera, start, stop):
            batch = self._run_encoder(position, first, last)
            if batch.shape[2] != width:
                raise SetupError(
                    f"{self._where(position)}: the encoder {self._encoder.name} returned latents {batch.shape[2]} "
                    f"wide, but {width} wide at first. It must return one width."
                )
            latents[:, first - start : last - start] = batch
        return latents

    def _run_encoder(self, position: int, start: int, stop: int) -> np.ndarray:
        frames = _read(self._dataset.read, position, self._camera.name, start, stop)
        return self._encoder(frames, where=f"{self._where(position)}, steps {start}:{stop}")

    def _where(self, position: int) -> str:
        episode_id = self._dataset.metadata(position)["episode_id"]
        return f"{self._dataset.name}, episode {self._dataset.episode_indices[position]} ({episode_id!r})"

    def _origin(self) -> dict[str, str]:
        return {"format": "latents"}


def _read(read: Callable[..., T], *arguments: Any) -> T:
    """Blames damage on the source dataset. For an episode's own fault the build would advise --skip-bad."""
    try:
        return read(*arguments)
    except Error as error:
        raise SetupError(str(error)) from error


def _batches(camera: Field, start: int, stop: int) -> Iterator[tuple[int, int]]:
    size = min(_BATCH_FRAMES, max(1, _BATCH_VALUES // camera.size))
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def _choose_camera(dataset: Dataset, asked: str | None) -> Field:
    if taken := [name for name in (MU, LOGVAR) if name in dataset.fields]:
        raise SetupError(f"{dataset.name} already has {taken[0]!r}. Encode the dataset that it was made from.")
    cameras = [name for name, field in dataset.fields.items() if field.dtype == "uint8" and len(field.shape) == 3]
    if not cameras:
        raise SetupError(f"{dataset.name} has no camera of 8-bit frames to encode. Build it with one.")
    # A camera goes by its full name or its last part.
    matches = [asked] if asked in cameras else [name for name in cameras if asked in (None, name.rpartition("/")[2])]
    if not matches:
        raise unknown("8-bit camera", str(asked), cameras, where=dataset.name)
    if len(matches) > 1:
        raise SetupError(f"{dataset.name} has several cameras: {listed(matches)}. Choose one with --camera.")
    return dataset.fields[str(matches[0])]


def _refuse_other_encoder(folder: UPath, mu: Field) -> None:
    """The build would refuse this too, but could say only that the source has changed."""
    if not (folder / manifest.DATASET_INFO).is_file() or not (folder / manifest.MANIFEST).is_file():
        return
    if any(field.name == MU and field.doc != mu.doc for field in manifest.read(folder).fields):
        raise SetupError(
            f"{folder} is already built, but with another encoder or camera. "
            "Pass --overwrite to replace it, or another --name to keep both."
        )
