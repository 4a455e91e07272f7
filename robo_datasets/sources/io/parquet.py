"""Reads chosen rows of a parquet file a column at a time, as NumPy."""

import contextlib
import functools
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robo_datasets import limits
from robo_datasets.errors import Error


class Parquet:
    """One open file, for one thread. It keeps each column's latest row group, which neighbouring episodes share."""

    def __init__(self, file: BinaryIO, *, where: str) -> None:
        weakref.finalize(self, file.close)
        self.where = where
        with self._reading():
            self._file = pq.ParquetFile(file, pre_buffer=False)
            self.types: dict[str, pa.DataType] = {field.name: field.type for field in self._file.schema_arrow}
            groups = [self._file.metadata.row_group(i) for i in range(self._file.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self._sizes = [group.total_byte_size for group in groups]
        self._latest: dict[str, tuple[int, pa.ChunkedArray]] = {}
        limits.check(f"columns in {where}", len(self.types), 16 * limits.FIELDS)  # Each field has its statistics.
        limits.check(f"rows in {where}", len(self), max(limits.EPISODE_STEPS, limits.EPISODES))
        limits.check(f"bytes in a row group of {where}", max(self._sizes, default=0), limits.CHUNK_BYTES)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def records(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields every row of a metadata table, with those of `columns` that it has."""
        with self._reading():
            wanted = [column for column in columns if column in self.types]
            for batch in self._file.iter_batches(8192, columns=wanted, use_threads=False):
                yield from batch.to_pylist()

    def rows_of(self, episode: int) -> np.ndarray:
        """Returns the rows whose own `episode_index` is this one."""
        order, ascending = self._by_episode
        rows: np.ndarray = order[np.searchsorted(ascending, episode) : np.searchsorted(ascending, episode, "right")]
        return rows

    def pieces(self, column: str, rows: np.ndarray) -> Iterator[pa.Array]:
        """Yields the values at `rows`, with one row group in memory at a time."""
        groups = np.searchsorted(self._starts, rows, "right") - 1
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(groups)) + 1) if len(rows) else ():
            group = int(groups[run[0]])
            with self._reading():
                if self._latest.get(column, (None,))[0] != group:
                    self._latest.pop(column, None)
                    self._latest[column] = group, self._file.read_row_group(group, [column], use_threads=False)[column]
                values, wanted = self._latest[column][1], rows[run] - self._starts[group]
                piece = values.slice(wanted[0], len(run)) if (np.diff(wanted) == 1).all() else values.take(wanted)
            yield from piece.chunks

    def array(self, column: str, rows: np.ndarray) -> np.ndarray:
        """Returns numbers or text as [rows, ...]. Gaps and rows of differing lengths are refused."""
        values = pa.concat_arrays(list(self.pieces(column, rows)))
        shape = [len(values)]
        while True:
            if values.null_count:
                raise self._unusable(column, "has empty (null) values")
            if isinstance(values.type, pa.BaseExtensionType):
                values = values.storage
            elif pa.types.is_dictionary(values.type):
                values = values.dictionary_decode()
            elif hasattr(values.type, "value_type"):
                widths = np.unique(values.value_lengths()) if len(values) else [0]
                if len(widths) > 1:
                    raise self._unusable(column, f"has lists of {widths[0]} to {widths[-1]} values, not of one length")
                shape.append(int(widths[0]))
                values = values.flatten()
            else:
                array: np.ndarray = values.to_numpy(zero_copy_only=False).reshape(shape)
                return array

    def numbers(self, column: str, rows: np.ndarray) -> np.ndarray:
        """Returns an index column as int64 [rows], though it may be stored as doubles or as lists of one."""
        values = self.array(column, rows)
        whole = values.dtype.kind in "iu" or (values.dtype.kind == "f" and (np.modf(values)[0] == 0).all())
        if not whole or values.size != len(rows):
            raise Error(f"{self.where}: {column!r} is not one whole number a row. Write the file again.")
        return values.reshape(-1).astype(np.int64)

    def as_json(self, column: str, rows: np.ndarray) -> np.ndarray:
        values = (value for piece in self.pieces(column, rows) for value in piece.to_pylist())
        return np.array([json.dumps(value, ensure_ascii=False, default=str) for value in values], object)

    @functools.cached_property
    def _by_episode(self) -> tuple[np.ndarray, np.ndarray]:
        if "episode_index" not in self.types:
            raise Error(f"{self.where} has no episode_index column to tell its episodes apart. Write the file again.")
        episodes = self.numbers("episode_index", np.arange(len(self))) if len(self) else np.zeros(0, int)
        order = np.argsort(episodes, kind="stable")
        return order, episodes[order]

    def _unusable(self, column: str, cause: str) -> Error:
        return Error(f"{self.where}: {column!r} {cause}. Write the file again, or leave that field out with --fields.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise Error(f"{self.where} is not a whole parquet file ({str(error).strip()}). Copy it again.") from error


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """Returns what a column's lists hold in the end."""
    while (inner := getattr(kind, "storage_type", getattr(kind, "value_type", None))) is not None:
        kind = inner
    return kind


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))
