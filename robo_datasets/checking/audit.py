"""Checks a built dataset's files against each other, reading every byte."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import msgspec
import numpy as np
from upath import UPath

from robo_datasets import files
from robo_datasets.errors import Error, SetupError
from robo_datasets.store import index, records, tfds_folder, wire
from robo_datasets.store.fields import METADATA, STEPS
from robo_datasets.store.manifest import DATASET_INFO, FEATURES, Manifest, Shard


@dataclasses.dataclass
class ShardAudit:
    faults: list[str] = dataclasses.field(default_factory=list)
    episodes: list[tuple[int, str, bytes]] = dataclasses.field(default_factory=list)  # Index, id, hash of the steps.


def audit_documents(manifest: Manifest, shard_folder: UPath) -> Iterator[str]:
    """Yields the faults of the two files that TFDS reads."""
    try:
        listed = [(shard.split, shard.name, shard.records) for shard in tfds_folder.read_info(shard_folder).shards]
        spec = tfds_folder.read_spec(shard_folder)
    except Error as error:
        yield str(error)
        return
    expected = [(split, shard.file, shard.records) for split, shards in manifest.splits.items() for shard in shards]
    for split, name, count in sorted(set(listed) ^ set(expected)):
        side = "lists" if (split, name, count) in listed else "does not list"
        yield f"{DATASET_INFO} {side} {name} with {count} records in {split!r}, unlike the manifest"
    declared = {field.name: field for field in (*spec.fields, *spec.scalars.values())}
    stored_fields = list(manifest.fields)
    if manifest.source.format != tfds_folder.INDEXED:  # An index adds our metadata, and may leave fields out.
        stored_fields += [msgspec.structs.replace(f, name=METADATA + f.name) for f in manifest.metadata_fields]
        for name in sorted({*declared, *spec.left_out} - {field.name for field in stored_fields}):
            yield f"{FEATURES} declares {name!r}, which is not stored"
    for field in stored_fields:
        found = declared.get(field.name)
        sides = zip(found.shape, field.shape, strict=False) if found else ()
        if (
            not found
            or (found.dtype, len(found.shape), found.is_camera) != (field.dtype, len(field.shape), field.is_camera)
            or any(side not in (tfds_folder.ANY_SIZE, stored) for side, stored in sides)
        ):
            yield f"{FEATURES} does not declare {field.name!r} as {field.describe()}, unlike the manifest"


def audit_shard(manifest: Manifest, shard: Shard, folder: UPath, advance: Callable[[int], object]) -> ShardAudit:
    """Reads a shard, makes its index anew, and compares both with what is stored. `advance` is told the bytes read."""
    audit = ShardAudit()
    try:
        content = (folder / shard.index_file).read_bytes()
    except FileNotFoundError:
        content = b""
    table, metadata = _read_index(content, shard, manifest)
    if hashlib.sha256(content).hexdigest() != shard.index_sha256 or table is None:
        problem = "fails its checksum" if content else "is missing or empty"
        audit.faults.append(f"{shard.index_file}, the index of {shard.file}, {problem}")
    try:
        file = files.path(manifest.shard_folder or folder) / shard.file
        size = file.stat().st_size
        with files.open_source(file) as stream:
            if size != shard.bytes:
                audit.faults.append(f"{shard.file} has {size:,} bytes, not {shard.bytes:,}")
            _Scan(manifest, shard, table, metadata, audit).run(stream, size, advance)
    except FileNotFoundError:
        audit.faults.append(f"{shard.file} is missing")
    except SetupError:
        raise
    except Error as error:
        audit.faults.append(str(error))
    return audit


def _read_index(content: bytes, shard: Shard, manifest: Manifest) -> tuple[np.ndarray | None, list[dict]]:
    split = index.table_bytes(shard)
    try:
        table = index.parse_table(content[:split], shard, manifest.fields)
        return table, index.parse_metadata(content[split : split + shard.metadata_bytes], shard)
    except wire.Malformed:
        return None, []


@dataclasses.dataclass
class _Scan:
    manifest: Manifest
    shard: Shard
    table: np.ndarray | None  # Without it only the framing can be checked, and no episode can be named.
    metadata: list[dict]
    audit: ShardAudit

    def run(self, stream: BinaryIO, size: int, advance: Callable[[int], object]) -> None:
        hashing, rebuilt = records.HashingReader(stream), index.IndexBuilder()
        number = 0
        while stream.tell() < size:
            start = stream.tell()
            try:
                record = records.read_record(cast(BinaryIO, hashing), size)
                if self.table is not None:
                    self._check_record(record, number, rebuilt)
            except wire.Malformed as error:
                self.audit.faults.append(f"{self.shard.file}, {self._name(number)}: {error}")
                if self.table is None or number + 1 >= len(self.table):
                    return
                stream.seek(int(self.table["offset"][number + 1]) - records.HEADER_BYTES)  # Look for further faults.
            advance(stream.tell() - start)
            number += 1
        if number < self.shard.records:
            self.audit.faults.append(f"{self.shard.file} ends before {self._name(number)}")
        if self.audit.faults:
            return
        _, entry = rebuilt.finish(file=self.shard.file, size=size, sha256=hashing.digest.hexdigest())
        for key in entry.__struct_fields__:
            if getattr(entry, key) != getattr(self.shard, key):
                self.audit.faults.append(f"{self.shard.file}: its {key} differs from the manifest's")

    def _check_record(self, record: records.Record, number: int, rebuilt: index.IndexBuilder) -> None:
        assert self.table is not None
        if number >= len(self.table) or record.crc != self.table["crc"][number]:
            raise wire.Malformed("it is not the record that was indexed")
        spans, metadata = wire.parse_example(record.data), self.metadata[number]
        episode, first_step = int(self.table["episode"][number]), int(self.table["first_step"][number])
        if self.manifest.source.format != tfds_folder.INDEXED:  # Other tools' records do not hold our metadata.
            metadata = index.read_scalars(record.data, spans, self.manifest.metadata_fields, prefix=METADATA)
            episode, first_step = metadata["episode_index"], metadata["first_step"]
        fields = self.manifest.fields
        rebuilt.add_parsed(record, spans, fields, episode=episode, first_step=first_step, metadata=metadata)
        for field in fields:
            span = spans.get(STEPS + field.name, wire.Span(None, 0, 0))
            try:
                field.codec.check(memoryview(record.data)[span.start : span.stop])
            except wire.Malformed as error:
                raise wire.Malformed(f"{field.name!r} does not decode: {error}") from error
        if not first_step:
            steps = hashlib.sha256()
            for span in filter(None, (spans.get(STEPS + field.name) for field in fields)):
                steps.update(memoryview(record.data)[span.start : span.stop])
            self.audit.episodes.append((episode, str(metadata.get("episode_id")), steps.digest()[:16]))

    def _name(self, number: int) -> str:
        if self.table is None or number >= len(self.table):
            return f"record {number}"
        return f"episode {self.table['episode'][number]} ({self.metadata[number].get('episode_id')!r})"
