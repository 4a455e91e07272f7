"""A shard's index: a table of its records, their metadata as JSON, then a table of each record's blocks.

The manifest holds the sizes and checksums of the first two parts. Each block row carries its own checksum, so a
loader checks every byte that it uses without reading the rest.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from robo_datasets.store import records, wire
from robo_datasets.store.fields import STEPS, Field
from robo_datasets.store.manifest import Shard, index_name
from robo_datasets.store.wire import Malformed

RECORD_ROW = np.dtype(
    [("offset", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("steps", "<u4"), ("first_step", "<u4"), ("episode", "<i8")]
)
# `start` counts from the record's data. `crc` is the block's CRC-32C xor the record's, which ties the row to
# that record: rows from another build of the same layout do not pass.
BLOCK_ROW = np.dtype([("start", "<u4"), ("size", "<u4"), ("crc", "<u4")])


class IndexBuilder:
    """Collects a shard's index, record by record."""

    def __init__(self) -> None:
        self._records: list[tuple[int, ...]] = []
        self._metadata: list[Mapping[str, Any]] = []
        self._blocks: list[bytes] = []

    def __len__(self) -> int:
        return len(self._records)

    def add(
        self,
        *,
        offset: int,
        size: int,
        crc: int,
        steps: int,
        episode: int,
        first_step: int,
        metadata: Mapping[str, Any],
        located: Iterable[tuple[int, int, int]],
    ) -> None:
        """Adds a record. `located` gives each block's start, size and CRC-32C, field by field in manifest order."""
        rows = [(start, length, own ^ crc) for start, length, own in located]
        self._records.append((offset, size, crc, steps, first_step, episode))
        self._metadata.append(metadata)
        self._blocks.append(np.array(rows, BLOCK_ROW).tobytes())

    def add_parsed(
        self,
        record: records.Record,
        spans: Mapping[str, wire.Span],
        fields: Sequence[Field],
        *,
        episode: int,
        first_step: int,
        metadata: Mapping[str, Any],
    ) -> None:
        """Adds a record that already exists, from the result of `wire.parse_example`."""
        steps, bounds = locate_steps(record.data, spans, fields)
        self.add(
            offset=record.offset,
            size=len(record.data),
            crc=record.crc,
            steps=steps,
            episode=episode,
            first_step=first_step,
            metadata=metadata,
            located=(
                (start, stop - start, records.crc(record.data[start:stop]))
                for edges in bounds
                for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)
            ),
        )

    def truncate(self, count: int) -> None:
        del self._records[count:], self._metadata[count:], self._blocks[count:]

    def finish(self, *, file: str, size: int, sha256: str) -> tuple[bytes, Shard]:
        """Returns the index file's content, and the manifest's entry for the shard described."""
        rows = np.array(self._records, RECORD_ROW)
        metadata = json.dumps(self._metadata, sort_keys=True, separators=(",", ":")).encode()
        content = b"".join([rows.tobytes(), metadata, *self._blocks])
        return content, Shard(
            file=file,
            index_file=index_name(file),
            records=len(rows),
            episodes=int((rows["first_step"] == 0).sum()),
            steps=int(rows["steps"].sum()),
            bytes=size,
            sha256=sha256,
            index_bytes=len(content),
            index_sha256=hashlib.sha256(content).hexdigest(),
            table_crc32c=records.crc(rows.tobytes()),
            metadata_bytes=len(metadata),
            metadata_crc32c=records.crc(metadata),
        )


def locate_steps(
    record: bytes, spans: Mapping[str, wire.Span], fields: Sequence[Field]
) -> tuple[int, list[np.ndarray]]:
    """Returns a parsed record's steps, which every field must agree on, and the bounds of each field's blocks."""
    counts: list[int] = []
    bounds = []
    for field in fields:
        count, edges = field.codec.locate(record, spans.get(STEPS + field.name, wire.Span(None, 0, 0)))
        if counts and count != counts[0]:
            raise Malformed(f"{field.name!r} has {count} steps but {fields[0].name!r} has {counts[0]}")
        counts.append(count)
        bounds.append(edges)
    return counts[0], bounds


def read_scalars(
    record: bytes, spans: Mapping[str, wire.Span], fields: Iterable[Field], *, prefix: str
) -> dict[str, Any]:
    """Returns the value of each scalar field, stored under `prefix + name`, as plain Python."""
    scalars = {}
    for field in fields:
        span = spans.get(prefix + field.name, wire.Span(None, 0, 0))
        if field.codec.locate(record, span)[0] != 1:
            raise Malformed(f"{prefix + field.name!r} does not hold exactly one value")
        scalars[field.name] = field.codec.decode(record[span.start : span.stop]).tolist()[0]
    return scalars


def block_checksums(pieces: Iterable[bytes], record_crc: int) -> list[int]:
    """Returns what the rows of these blocks hold as `crc`."""
    return [crc ^ record_crc for crc in map(google_crc32c.value, pieces)]


def parse_blocks(data: bytes) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """Returns the columns of some block rows: `start`, `size` and `crc`."""
    values = struct.unpack(f"<{len(data) // 4}I", data)
    return values[0::3], values[1::3], values[2::3]


def table_bytes(shard: Shard) -> int:
    return shard.records * RECORD_ROW.itemsize


def block_counts(steps: np.ndarray, fields: Iterable[Field]) -> np.ndarray:
    """Returns the block rows of each record, given its steps."""
    return sum((-(-steps.astype(np.int64) // field.block_steps) for field in fields), np.zeros(len(steps), np.int64))


def parse_table(data: bytes, shard: Shard, fields: Sequence[Field]) -> np.ndarray:
    """Reads the first part of an index, and checks it against the manifest."""
    if len(data) != table_bytes(shard) or records.crc(data) != shard.table_crc32c:
        raise Malformed("its table of records fails its checksum")
    rows = np.frombuffer(data, RECORD_ROW)
    framed = rows["size"].astype(np.int64) + records.HEADER_BYTES + records.FOOTER_BYTES
    index_bytes = len(data) + shard.metadata_bytes + int(block_counts(rows["steps"], fields).sum()) * BLOCK_ROW.itemsize
    continues = np.diff(rows["episode"], prepend=-1) == 0
    reached = np.roll(rows["first_step"].astype(np.int64) + rows["steps"], 1)
    if (
        int(framed.sum()) != shard.bytes
        or index_bytes != shard.index_bytes
        or (rows["episode"] < 0).any()
        or not np.array_equal(rows["offset"], np.cumsum(framed) - framed + records.HEADER_BYTES)
        or not np.array_equal(rows["first_step"], np.where(continues, reached, 0))
    ):
        raise Malformed("its table of records does not add up to the manifest")
    return rows


def parse_metadata(data: bytes, shard: Shard) -> list[dict[str, Any]]:
    """Reads the second part: one dict a record."""
    try:
        rows = json.loads(data) if records.crc(data) == shard.metadata_crc32c else None
    except (ValueError, RecursionError):
        rows = None
    if not isinstance(rows, list) or len(rows) != shard.records or not all(isinstance(row, dict) for row in rows):
        raise Malformed("its episode metadata is damaged")
    return rows
