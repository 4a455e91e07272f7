"""Reads RLDS folders, ours or anyone's, with no need of TensorFlow. Images are passed on as they are encoded."""

import functools
import io
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from upath import UPath

from robo_datasets import files, limits
from robo_datasets.errors import SetupError, counted
from robo_datasets.sources.episode import Column, Episode, EpisodeRef, LeftOut
from robo_datasets.sources.reader import PerThread, Reader
from robo_datasets.store import manifest, records, tfds_folder, wire
from robo_datasets.store.codecs import blocks, images
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import METADATA, STEPS, Field

_FRAMES_A_READ = 64


class RldsReader(Reader):
    FORMAT = "rlds"
    LOOKS_FOR = "dataset_info.json and features.json beside TFRecord shards"

    @classmethod
    def matches(cls, source: UPath) -> bool:
        # A dataset of ours further down is the output of an earlier build, kept beside the recording.
        found = tfds_folder.candidates(source)
        return any(source in (folder, folder.parent) or not tfds_folder.built_by_us(folder) for folder in found)

    def list_episodes(self) -> list[EpisodeRef]:
        self._folder = tfds_folder.find(self.source)
        self._open = PerThread()
        self._is_ours = tfds_folder.built_by_us(self._folder)
        return self._list_ours() if self._is_ours else self._list_records()

    def read_episode(self, episode: EpisodeRef) -> Episode:
        return self._read_ours(episode) if self._is_ours else self._read_record(episode)

    def _list_records(self) -> list[EpisodeRef]:
        info = tfds_folder.read_info(self._folder)
        self._spec = tfds_folder.read_spec(self._folder)
        self.citation, self.license = info.citation, info.license
        if {shard.split for shard in info.shards} == {"train"}:
            self.notes.append("The source's only split is train. To hold some of it out, give --eval-fraction.")
        episodes = []
        for shard, mark in tfds_folder.fingerprints(self._folder, info.shards).items():
            location = str(self._folder / shard.name)
            if mark and not shard.records and (self._folder / shard.name).stat().st_size:
                raise _surplus(location, 0)
            error = None if mark else f"{location} is missing. Copy it in, or choose other episodes with --episodes."
            episodes += [
                EpisodeRef(shard.episode_id(i), (location, i, shard.records), shard.split, None, mark, error=error)
                for i in range(shard.records)
            ]
        return episodes

    def _read_record(self, episode: EpisodeRef) -> Episode:
        number, count = map(int, episode.location[1:])
        if getattr(self._open, "location", None) != episode.file:
            self._open.shard, self._open.location = _Shard(episode.file, count), episode.file
        try:
            record = self._open.shard.read(number)
            spans = wire.parse_example(record)
            columns: dict[str, Any] = {field.name: _column(field, record, spans) for field in self._spec.fields}
            scalars = self._spec.read_scalars(record, spans)
        except wire.Malformed as error:
            raise tfds_folder.damaged(episode.file, number, error) from error
        columns.update({METADATA + name: _typed(self._spec.scalars[name], value) for name, value in scalars.items()})
        columns.update({f"feature {key}": LeftOut(reason) for key, reason in self._spec.left_out.items()})
        return columns

    def _dataset(self) -> Dataset:
        if not hasattr(self._open, "dataset"):
            self._open.dataset = Dataset(self._folder)
        dataset: Dataset = self._open.dataset
        return dataset

    def _list_ours(self) -> list[EpisodeRef]:
        """Lists through the index, which keeps source order and joins the records of a long episode."""
        dataset = self._dataset()
        facts = dataset.manifest
        self.rate_hz, self.robot = facts.rate_hz, facts.robot
        self.license, self.citation = facts.license, facts.citation
        mark = files.fingerprint(self._folder / manifest.MANIFEST)
        location, lengths = str(self._folder), dataset.lengths.tolist()
        return [
            EpisodeRef(dataset.metadata(i)["episode_id"], (location, i), dataset.split_of(i), lengths[i], mark, number)
            for i, number in enumerate(dataset.episode_indices.tolist())
        ]

    def _read_ours(self, episode: EpisodeRef) -> Episode:
        dataset, position = self._dataset(), int(episode.location[1])
        columns: dict[str, Any] = {}
        for name, field in dataset.fields.items():
            read = _stored_frames if field.is_camera else Dataset.read
            lossy = ["an earlier build encoded it as JPEG"] if field.lossy else []
            columns[name] = _described(field, functools.partial(read, dataset, position, name), lossy=lossy)
        scalars = dataset.metadata(position)
        for field in dataset.manifest.metadata_fields:
            if tfds_folder.free_name(field.name) == field.name:
                columns[METADATA + field.name] = _typed(field, scalars[field.name])
        columns.setdefault(METADATA + "source_episode_id", episode.id)
        return columns


class _Shard:
    """An open shard. It remembers where records start, so that reading on from the last one costs no scan."""

    def __init__(self, location: str, count: int) -> None:
        self._location, self._count = location, count
        self._stream = files.open_source(location)
        weakref.finalize(self, self._stream.close)
        self._size = self._stream.seek(0, io.SEEK_END)
        self._starts = [0]

    def read(self, number: int) -> bytes:
        while len(self._starts) <= number + 1:
            start = self._stream.seek(self._starts[-1])
            if start == self._size:
                raise wire.Malformed(f"the file ends after {len(self._starts) - 1} of its {self._count} records")
            size = records.read_length(self._stream, self._size)
            self._starts.append(start + records.HEADER_BYTES + size + records.FOOTER_BYTES)
        if number == self._count - 1 and self._starts[number + 1] < self._size:
            raise _surplus(self._location, self._count)
        self._stream.seek(self._starts[number])
        return records.read_record(self._stream, self._size).data


def _surplus(location: str, count: int) -> SetupError:
    return SetupError(
        f"{location} goes on past the {counted(count, 'record')} that {manifest.DATASET_INFO} lists for it. "
        "Copy both again, or correct its shardLengths."
    )


def _column(field: Field, record: bytes, spans: dict[str, wire.Span]) -> Column:
    span = spans.get(STEPS + field.name, wire.Span(None, 0, 0))
    data = memoryview(record)[span.start : span.stop]

    def values() -> np.ndarray:
        steps, _ = blocks.locate(field, record, span)
        limits.check(
            f"bytes in {field.name!r}", steps * field.size * np.dtype(field.dtype).itemsize, limits.CHUNK_BYTES
        )
        return blocks.decode(field, data)

    if not field.is_camera:
        return _described(field, values)

    def frames() -> Iterator[bytes]:
        return (bytes(data[start:stop]) for _, start, stop in wire.items(data, 0, len(data)))

    found = images.format_of(next(frames(), b""))
    warnings = [tfds_folder.contradiction(field, found)] if found and found != field.encoding else []
    return _described(field, frames, warnings=warnings)


def _described(field: Field, values: Any, **notes: Any) -> Column:
    return Column(
        values,
        kind="encoded" if field.is_camera else "tensor",
        source_name=field.source_name,
        names=field.names,
        frame_dtype="float32" if field.is_camera and field.dtype == "float32" else None,
        **notes,
    )


def _typed(field: Field, value: Any) -> Any:
    return value if field.is_text else np.dtype(field.dtype).type(value)


def _stored_frames(dataset: Dataset, position: int, name: str) -> Iterator[bytes]:
    steps = int(dataset.lengths[position])
    for start in range(0, steps, _FRAMES_A_READ):
        yield from dataset.read_encoded(position, name, start, min(start + _FRAMES_A_READ, steps))
