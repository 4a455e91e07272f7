"""Holds decoded steps, so that windows which overlap share one decoding."""

import dataclasses
import sys
from collections.abc import Iterator

import numpy as np

from robo_datasets.loading import steps
from robo_datasets.loading.table import Arrays, Table

ALIGNMENT = 64  # TensorFlow takes memory that is aligned so without a copy.
_TEXT_BYTES = 128  # Allowed for each text. Most repeat, and take far less.
_NEIGHBOURS = 64  # Rows of numbers that are loaded together, since their block is read whole anyway.
_CHUNK_ROWS = 8192


def row_bytes(table: Table, name: str) -> int:
    """Returns the memory that one cached step of a field takes, its flag included."""
    field = table.dataset.fields[name]
    return 1 + table.step_bytes(name) + (_TEXT_BYTES * field.size if field.is_text else 0)


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Runs of consecutive windows, each inside one episode, in rising order, and the steps that each run spans."""

    first: np.ndarray
    count: np.ndarray
    episode: np.ndarray
    start: np.ndarray
    rows: np.ndarray

    @classmethod
    def cut(cls, table: Table, most_windows: int) -> "Pieces":
        """Cuts each episode's windows into equal runs of at most `most_windows`."""
        counts = np.diff(table.bounds)
        parts = -(-counts // most_windows)
        slots = np.repeat(np.arange(len(counts)), parts)
        part = np.arange(len(slots)) - (np.cumsum(parts) - parts)[slots]
        first = table.bounds[slots] + part * counts[slots] // parts[slots]
        count = np.diff(first, append=len(table))
        episode, anchor = table.locate(first)
        low, high = table.layout.reach
        last = table.dataset.lengths[episode] - 1
        start, end = np.clip(anchor + low, 0, last), np.clip(anchor + (count - 1) * table.layout.stride + high, 0, last)
        return cls(first, count, episode, start, end + 1 - start)

    def __getitem__(self, chosen: np.ndarray) -> "Pieces":
        return Pieces(*(values[chosen] for values in vars(self).values()))


class _Column:
    """One field's first rows."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.filled = np.zeros(len(values) + 1, bool)  # The last flag stands for every row that has no room.
        self.text_room = values.size * _TEXT_BYTES

    @property
    def capacity(self) -> int:
        return len(self.values) if self.text_room >= 0 else 0

    def holds(self, rows: np.ndarray) -> bool:
        return 0 not in self.filled.take(rows, mode="clip").tobytes()  # `all` would hand over the GIL.

    def mark(self, rows: np.ndarray) -> None:
        self.filled[rows] = True
        if self.values.dtype.hasobject:
            self.text_room -= sum(map(sys.getsizeof, set(self.values[rows].flat)))


class Cache:
    """A row for each step of some pieces, decoded when first needed and never evicted.

    It needs no lock: threads that race for a row write the same values, and flag it afterwards. Callers get copies.
    """

    def __init__(self, table: Table, pieces: Pieces, capacities: dict[str, int], memory: np.ndarray) -> None:
        """Keeps the first `capacities[name]` rows of each field in `memory`, whose size `memory_bytes` gives."""
        self._table, self._pieces = table, pieces
        self._first_row = np.cumsum(pieces.rows) - pieces.rows
        self._shift = self._first_row - pieces.start  # From a step to its row.
        self._columns = {}
        for name, most in capacities.items():
            capacity = min(most, int(pieces.rows.sum()))
            shape, dtype = (capacity, *table.step_shape(name)), table.dtype(name)
            size = capacity * table.step_bytes(name)
            values = np.empty(shape, dtype) if dtype.hasobject else memory[:size].view(dtype).reshape(shape)
            self._columns[name] = _Column(values)
            memory = memory[size + -size % ALIGNMENT :]

    @staticmethod
    def memory_bytes(table: Table, capacities: dict[str, int]) -> int:
        return sum(capacity * table.step_bytes(name) + ALIGNMENT for name, capacity in capacities.items())

    def read_into(self, numbers: np.ndarray, episodes: np.ndarray, taken: Arrays, out: Arrays) -> None:
        """Serves the steps that these windows take, reading from the files what is not here yet or has no room."""
        shifts = self._shift[self._pieces.first.searchsorted(numbers, "right") - 1, None]
        direct, missing, copies = [], {}, []
        for name, at in taken.items():
            column, rows = self._columns.get(name), shifts + at
            if column and column.holds(rows):
                column.values.take(rows, axis=0, out=out[name], mode="clip")  # The default mode copies twice.
                continue
            each, rows = self._table.wanted(name, episodes, at, out[name]), rows.ravel()
            if column is None:
                direct.append(each)
                continue
            held = rows < column.capacity
            if not held.all():
                direct.append(each.narrowed(~held))
                each, rows = each.narrowed(held), rows[held]
            if len(absent := rows[~column.filled[rows]]):
                missing[name] = self._with_neighbours(absent, min(each.field.block_steps, _NEIGHBOURS))
            copies.append((column.values, rows, each))
        self._load(missing, direct)
        for values, rows, each in copies:
            if len(rows) == len(each.out):
                values.take(rows, axis=0, out=each.out, mode="clip")
            else:
                each.out[each.rows] = values[rows]

    def chunks(self, most_bytes: int) -> Iterator[range]:
        """Divides the rows into ranges that take about `most_bytes` at their stored size."""
        fields = [self._table.dataset.fields[name] for name in self._columns]
        start = 0
        while fields := [field for field in fields if self._columns[field.name].capacity > start]:
            stored = sum(field.size * self._table.dtype(field.name).itemsize for field in fields)
            stop = start + min(max(most_bytes // stored, 1), _CHUNK_ROWS)
            yield range(start, stop)
            start = stop

    def fill(self, chunk: range) -> None:
        """Loads ahead of need those rows of the range that a window takes."""
        layout = self._table.layout
        rows = np.arange(chunk.start, chunk.stop)
        phases = (rows - self._shift[self._piece_of(rows)] - layout.first) % layout.stride
        self._load({name: rows[np.isin(phases, layout.offsets[name] % layout.stride)] for name in self._columns}, [])

    def _piece_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_row, rows, "right") - 1

    def _with_neighbours(self, rows: np.ndarray, group: int) -> np.ndarray:
        near = (np.unique(rows // group)[:, None] * group + np.arange(group)).ravel()
        return near if group == 1 else near[np.isin(self._piece_of(near), self._piece_of(rows))]

    def _load(self, missing: dict[str, np.ndarray], direct: list[steps.Wanted]) -> None:
        loads = []
        for name, rows in missing.items():
            column, field = self._columns[name], self._table.dataset.fields[name]
            rows = rows[rows < len(column.values)]
            rows = rows[~column.filled[rows]]
            piece = self._piece_of(rows)
            loads.append(
                steps.Wanted(field, self._pieces.episode[piece], rows - self._shift[piece], column.values, rows)
            )
        steps.read_into(self._table.dataset, loads + direct)
        for load in loads:
            self._columns[load.field.name].mark(load.rows)
