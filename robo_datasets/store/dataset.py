"""Random access to a built dataset's steps, through its index."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from upath import UPath

from robo_datasets import files
from robo_datasets.errors import Error, SetupError, unknown
from robo_datasets.selection import EpisodeChoice, EpisodeRanges
from robo_datasets.store import index, locate, manifest, ranges
from robo_datasets.store.codecs import blocks, frames
from robo_datasets.store.codecs.packed import Packed
from robo_datasets.store.fields import Field
from robo_datasets.store.wire import Malformed

Request = tuple[int, str, int, int]  # An episode's position, a field, and a start and stop step inside the episode.
Run = tuple[bytes, Sequence[int], int, int]  # Consecutive blocks of a record, their sizes, and the steps asked for.

# An index this small is kept whole, which halves the requests of every read.
_HELD_LOCAL_BYTES, _HELD_BUCKET_BYTES = 1 << 20, 8 << 20


def read_manifest(folder: UPath) -> manifest.Manifest:
    """Reads the manifest of a dataset whose publishing is complete."""
    if not (folder / manifest.MANIFEST).is_file():
        raise SetupError(f"{folder} has no index. Add one with `robo-datasets index`, giving it this folder.")
    found = manifest.read(folder)
    shard_folder = files.path(found.shard_folder or folder)
    if not (shard_folder / manifest.DATASET_INFO).is_file():
        raise SetupError(
            f"{shard_folder} has no {manifest.DATASET_INFO}, so it holds no finished dataset. "
            "Run the build or index command again to complete it."
        )
    return found


def encoded_frames(runs: Sequence[Run]) -> Packed:
    return Packed.of_blocks(b"".join([run[0] for run in runs]), [size for run in runs for size in run[1]])


def decode_runs(field: Field, runs: Sequence[Run]) -> np.ndarray:
    """Returns the steps of the runs, one after another."""
    if field.is_camera:
        encoded = encoded_frames(runs)
        decoded = np.empty((len(encoded), *field.shape), field.dtype)
        frames.decode_into(field, encoded, decoded, np.arange(len(encoded)))
        return decoded
    parts = [blocks.decode(field, data)[start:stop] for data, _, start, stop in runs] or [blocks.decode(field, b"")]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Dataset:
    """A built dataset. Episodes are addressed by position: 0 to len - 1 over all splits, in source order.

    Every byte returned has passed a checksum. Instances pickle, and may be shared by threads.
    """

    def __init__(self, name: files.Location, data_dir: files.Location | None = None) -> None:
        self.folder = locate.find(name, data_dir)
        self.manifest = read_manifest(self.folder)
        self.shard_folder = files.path(self.manifest.shard_folder or self.folder)
        self.fields = {field.name: field for field in self.manifest.fields}
        self._shards = self.manifest.shards
        self._check_sizes()
        self._held_index: dict[str, bytes] = {}
        most = _HELD_LOCAL_BYTES if files.is_local(self.folder) else _HELD_BUCKET_BYTES
        if sum(shard.index_bytes for shard in self._shards) <= most:
            whole = [(shard.index_file, 0, shard.index_bytes) for shard in self._shards]
            self._held_index = {name: data for (name, _, _), data in zip(whole, self._read_index(whole), strict=True)}
        tables = self._read_tables()
        self._records = np.concatenate([np.empty(0, index.RECORD_ROW), *tables])
        counts = [len(table) for table in tables]
        self._shard_of = np.repeat(np.arange(len(tables), dtype=np.int32), counts)
        self._first_record_of_shard = np.cumsum([0, *counts])
        self._rows_at = np.concatenate([np.empty(0, np.int64), *map(self._row_positions, tables, self._shards)])

        firsts = np.flatnonzero(self._records["first_step"] == 0)
        stops = np.append(firsts[1:], len(self._records))
        order = np.argsort(self._records["episode"][firsts], kind="stable")
        self._first_record, self._stop_record = firsts[order], stops[order]
        last = self._records[self._stop_record - 1]
        split_of_shard = np.repeat(np.arange(len(self.splits)), [*map(len, self.manifest.splits.values())])
        self._split_of = split_of_shard[self._shard_of[self._first_record]]
        self.lengths: np.ndarray = last["first_step"].astype(np.int64) + last["steps"]
        self.episode_indices: np.ndarray = last["episode"].copy()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_shard_metadata"}

    @property
    def name(self) -> str:
        return self.manifest.full_name

    @property
    def splits(self) -> list[str]:
        return list(self.manifest.splits)

    def split_of(self, episode: int) -> str:
        return self.splits[int(self._split_of[episode])]

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise unknown("field", name, self.fields, where=self.name)
        return self.fields[name]

    def select(self, split: str = "all", episodes: EpisodeChoice | None = None) -> np.ndarray:
        """Returns the positions of a split's episodes ("all", or names joined by "+"), narrowed by `episode_index`."""
        names = self.splits if split == "all" else str(split).split("+")
        for name in names:
            if name not in self.splits:
                raise unknown("split", name, [*self.splits, "all"], where=self.name)
        positions = np.flatnonzero(np.isin(self._split_of, [self.splits.index(name) for name in names]))
        if episodes is None:
            return positions
        where = self.name if split == "all" else f"split {split!r} of {self.name}"
        chosen: np.ndarray = positions[EpisodeRanges.parse(episodes).mask(self.episode_indices[positions], where=where)]
        return chosen

    def metadata(self, episode: int) -> dict[str, Any]:
        """Returns the episode's `episode_metadata` as plain Python."""
        record = int(self._first_record[episode])
        shard = int(self._shard_of[record])
        return dict(self._shard_metadata(shard)[record - self._first_record_of_shard[shard]])

    def read(self, episode: int, field: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns decoded steps, [stop - start, *shape]; by default the whole episode."""
        return self.read_many([(episode, field, start, int(self.lengths[episode]) if stop is None else stop)])[0]

    def read_encoded(self, episode: int, field: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        """Returns a camera's frames as the PNG or JPEG files that are stored."""
        request = (episode, field, start, int(self.lengths[episode]) if stop is None else stop)
        return [frame for run in self.fetch([request])[0] for frame in blocks.byte_strings(run[0])]

    def read_many(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """As `read`, with the file access of all the requests done together."""
        results = []
        for (episode, name, _, _), runs in zip(requests, self.fetch(requests), strict=True):
            try:
                results.append(decode_runs(self.fields[name], runs))
            except Malformed as error:
                raise Error(
                    f"{self.folder}, episode {self.episode_indices[episode]}, {name!r}: {error}. "
                    "Leave that episode or field out."
                ) from error
        return results

    def fetch(self, requests: Sequence[Request]) -> list[list[Run]]:
        """Returns, for each request, a run of checked blocks from each record that it touches."""
        runs, row_ranges, row_bytes = [], [], index.BLOCK_ROW.itemsize
        for number, (episode, name, start, stop) in enumerate(requests):
            if not 0 <= start <= stop <= self.lengths.item(episode):
                raise IndexError(f"Steps {start}:{stop} are outside an episode of {self.lengths[episode]} steps.")
            size, before = self._layouts[self.field(name).name]
            for record in range(self._first_record.item(episode), self._stop_record.item(episode)):
                offset, record_size, crc, steps, first_step, _ = self._records.item(record)
                low, high = max(start - first_step, 0), min(stop - first_step, steps)
                if low < high:
                    first, last = low // size, -(-high // size)
                    at = self._rows_at.item(record)
                    for other_size, count in before:
                        at += count * -(-steps // other_size) * row_bytes
                    shard = self._shards[self._shard_of.item(record)]
                    row_ranges.append((shard.index_file, at + first * row_bytes, at + last * row_bytes))
                    runs.append((number, shard, offset, record_size, crc, low - first * size, high - first * size))

        tables, data_ranges = [], []
        for run, (_, start, stop), data in zip(runs, row_ranges, self._read_index(row_ranges), strict=True):
            number, shard, offset, record_size = run[:4]
            if len(data) != stop - start:
                raise self._mismatch(shard, requests[number])
            starts, sizes, crcs = index.parse_blocks(data)
            if not starts[0] + sum(sizes) == starts[-1] + sizes[-1] <= record_size:
                raise self._mismatch(shard, requests[number])
            tables.append((sizes, crcs))
            data_ranges.append((shard.file, offset + starts[0], offset + starts[-1] + sizes[-1]))

        results: list[list[Run]] = [[] for _ in requests]
        read = self._read(self.shard_folder, data_ranges)
        for (number, shard, _, _, crc, low, high), (sizes, crcs), data in zip(runs, tables, read, strict=True):
            if len(data) != sum(sizes) or index.block_checksums(map(io.BytesIO(data).read, sizes), crc) != list(crcs):
                raise self._mismatch(shard, requests[number])
            results[number].append((data, sizes, low, high))
        return results

    @functools.cached_property
    def _layouts(self) -> dict[str, tuple[int, list[tuple[int, int]]]]:
        """Each field's steps in a block, and how many earlier fields there are of each block size."""
        layouts, counts = {}, dict[int, int]()
        for field in self.manifest.fields:
            layouts[field.name] = field.block_steps, list(counts.items())
            counts[field.block_steps] = counts.get(field.block_steps, 0) + 1
        return layouts

    @functools.cached_property
    def _shard_metadata(self) -> "functools._lru_cache_wrapper[list[dict[str, Any]]]":
        @functools.lru_cache(maxsize=16)  # Source order alternates between one shard of each split.
        def load(number: int) -> list[dict[str, Any]]:
            shard = self._shards[number]
            start = index.table_bytes(shard)
            [data] = self._read_index([(shard.index_file, start, start + shard.metadata_bytes)])
            try:
                return index.parse_metadata(data, shard)
            except Malformed as error:
                raise self._damaged(self.folder / shard.index_file, str(error)) from error

        return load

    def _row_positions(self, table: np.ndarray, shard: manifest.Shard) -> np.ndarray:
        counts = index.block_counts(table["steps"], self.manifest.fields)
        first = index.table_bytes(shard) + shard.metadata_bytes
        positions: np.ndarray = first + (np.cumsum(counts) - counts) * index.BLOCK_ROW.itemsize
        return positions

    def _check_sizes(self) -> None:
        index_sizes = files.sizes(self.folder)
        shard_sizes = files.sizes(self.shard_folder) if self.manifest.shard_folder else index_sizes
        for shard in self._shards:
            for folder, name, found, expected in (
                (self.shard_folder, shard.file, shard_sizes.get(shard.file), shard.bytes),
                (self.folder, shard.index_file, index_sizes.get(shard.index_file), shard.index_bytes),
            ):
                if found is None:
                    raise self._damaged(folder / name, "it is missing")
                if found != expected:
                    raise self._damaged(
                        folder / name, f"it is truncated or replaced: {found:,} bytes, not {expected:,}"
                    )
            if index.table_bytes(shard) + shard.metadata_bytes > shard.index_bytes:
                raise self._damaged(self.folder / shard.index_file, "the manifest claims more than it holds")

    def _read_tables(self) -> list[np.ndarray]:
        wanted = [(shard.index_file, 0, index.table_bytes(shard)) for shard in self._shards]
        tables = []
        for shard, data in zip(self._shards, self._read_index(wanted), strict=True):
            try:
                tables.append(index.parse_table(data, shard, self.manifest.fields))
            except Malformed as error:
                raise self._damaged(self.folder / shard.index_file, str(error)) from error
        return tables

    def _read_index(self, wanted: Sequence[ranges.Range]) -> list[bytes]:
        if self._held_index:
            return [self._held_index[name][start:stop] for name, start, stop in wanted]
        return self._read(self.folder, wanted)

    def _read(self, folder: UPath, wanted: Sequence[ranges.Range]) -> list[bytes]:
        try:
            return ranges.read(folder, wanted)
        except FileNotFoundError as error:
            raise self._damaged(folder, f"a file has gone since the dataset was opened ({error})") from error

    def _mismatch(self, shard: manifest.Shard, request: Request) -> Error:
        episode, name, _, _ = request
        problem = f"{name!r} of episode {self.episode_indices[episode]} no longer matches the index"
        return self._damaged(self.shard_folder / shard.file, problem)

    def _damaged(self, file: UPath, problem: str) -> Error:
        return Error(
            f"{file}: {problem}. `robo-datasets verify` lists every fault. Copy the dataset again or rebuild it with "
            "--overwrite; for RLDS that another tool wrote, run `robo-datasets index` again."
        )
