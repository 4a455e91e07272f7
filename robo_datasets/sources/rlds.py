"""Reads RLDS folders, ours or anyone's, with no need of TensorFlow. Images are passed on as they are encoded."""

import io
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from upath import UPath

from robo_datasets import files, limits
from robo_datasets.editing.episode import Column, Episode, LeftOut
from robo_datasets.errors import SetupError, counted
from robo_datasets.retries import PerThread
from robo_datasets.sources.source import EpisodeRef, Source
from robo_datasets.store import manifest, records, tfds_folder, wire
from robo_datasets.store.codecs import blocks, images
from robo_datasets.store.fields import METADATA, STEPS, Field


class RldsReader(Source):
    FORMAT = "rlds"
    LOOKS_FOR = "dataset_info.json and features.json beside TFRecord shards"

    @classmethod
    def matches(cls, source: UPath) -> bool:
        # A dataset of ours further down is the output of an earlier build, kept beside the recording.
        found = tfds_folder.candidates(source)
        return any(not tfds_folder.built_by_us(folder) for folder in found)

    def list_episodes(self, source: UPath) -> list[EpisodeRef]:
        self._folder = tfds_folder.find(source)
        self._open = PerThread()
        info = tfds_folder.read_info(self._folder)
        self._spec = tfds_folder.read_spec(self._folder)
        self.facts.citation, self.facts.license = info.citation, info.license
        if {shard.split for shard in info.shards} == {"train"}:
            self.facts.notes.append("The source's only split is train. To hold some of it out, give --eval-fraction.")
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

    def read_episode(self, episode: EpisodeRef) -> Episode:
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
        doc=field.doc,
        frame_dtype="float32" if field.is_camera and field.dtype == "float32" else None,
        **notes,
    )


def _typed(field: Field, value: Any) -> Any:
    return value if field.is_text else np.dtype(field.dtype).type(value)
