"""The protobuf wire format of a `tf.train.Example`, written and parsed without building the message.

A message takes four times its size in memory, and its parser does not say where in the bytes a value lies.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np

from robo_datasets.errors import Error

Buffer = bytes | bytearray | memoryview
Wire = Literal["bytes", "float", "int"]

_LIST_NUMBERS: dict[Wire, int] = {"bytes": 1, "float": 2, "int": 3}
_LIST_KINDS = {number: kind for kind, number in _LIST_NUMBERS.items()}
_SHIFTS = np.arange(10, dtype=np.uint64) * np.uint64(7)
# An entry is a tag, its length in 7-bit groups, and its bytes. The smallest entries with 2, 3, 4 and 5 groups:
_LONGER_FROM = np.array([(1 << 7 * groups) + groups + 2 for groups in range(1, 5)])


class Malformed(Error):
    """Bytes that are not what the format says. Callers add the file and the remedy."""


@dataclasses.dataclass(frozen=True, slots=True)
class Span:
    """Where a feature's values lie in a record: packed numbers, or tagged byte strings. No kind means no values."""

    kind: Wire | None
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Packed:
    """Byte strings left in the buffer they were read into: an object each costs a tenth of small frames' decoding."""

    data: bytes
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of_blocks(cls, data: bytes, sizes: Sequence[int]) -> "Packed":
        """Finds the strings in entries of a bytes list, which lie end to end and have these sizes."""
        whole = np.array(sizes, np.int64)
        stops = whole.cumsum()
        return cls(data, stops - whole + _LONGER_FROM.searchsorted(whole, "right") + 2, stops)

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "Packed":
        bounds = np.cumsum([0, *map(len, strings)])
        return cls(b"".join(strings), bounds[:-1], bounds[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.starts.item(number) : self.stops.item(number)]

    def peek(self, positions: np.ndarray, layout: np.dtype) -> np.ndarray:
        """Reads a value at each position. Where one would not fit, the result means nothing."""
        data = self.data.ljust(layout.itemsize)
        everywhere: np.ndarray = np.ndarray(len(data) - layout.itemsize + 1, layout, data, strides=(1,))
        return everywhere[np.minimum(np.maximum(positions, 0), len(everywhere) - 1)]


@functools.lru_cache(4096)  # Small frames repeat their sizes.
def header(number: int, size: int) -> bytes:
    """Returns the tag and length that precede `size` bytes in field `number`."""
    encoded = bytearray([number << 3 | 2])
    while size > 127:
        encoded.append(size & 127 | 128)
        size >>= 7
    encoded.append(size)
    return bytes(encoded)


def tagged(item: bytes) -> bytes:
    """Returns one entry of a bytes list."""
    return header(1, len(item)) + item


def byte_strings(data: Buffer) -> list[bytes]:
    """Returns the strings in a bytes list."""
    return [bytes(data[start:stop]) for _, start, stop in items(data, 0, len(data))]


def pack_integers(values: np.ndarray) -> bytes:
    """Encodes integers or booleans as varints; negative ones take ten bytes, as in protobuf."""
    unsigned = values.astype(np.int64).ravel().view(np.uint64)
    width = (max(int(unsigned.max(initial=0)).bit_length(), 1) + 6) // 7
    if width == 1:
        return unsigned.astype(np.uint8).tobytes()
    groups = np.empty((len(unsigned), width), np.uint8)
    used = np.ones(groups.shape, bool)
    for place in range(width):
        rest = unsigned >> _SHIFTS[place]
        groups[:, place] = (rest & np.uint64(127)).astype(np.uint8) | (rest > 127).view(np.uint8) << 7
        if place:
            used[:, place] = rest != 0
    return groups[used].tobytes()


def integer_ends(data: Buffer) -> np.ndarray:
    """Returns the position after each varint."""
    raw = np.frombuffer(data, np.uint8)
    if len(raw) and raw[-1] > 127:
        raise Malformed("an integer is cut short")
    return np.flatnonzero(raw < 128) + 1


def unpack_integers(data: Buffer) -> np.ndarray:
    """Decodes packed varints to int64."""
    raw, ends = np.frombuffer(data, np.uint8), integer_ends(data)
    if len(ends) == len(raw):
        return raw.astype(np.int64)
    widths = np.diff(ends, prepend=0)
    if widths.max() > 10:
        raise Malformed("an integer is over ten bytes long")
    values = np.zeros(len(ends), np.uint64)
    for place in range(widths.max()):
        has = widths > place
        values[has] |= (raw[(ends - widths)[has] + place] & 127).astype(np.uint64) << _SHIFTS[place]
    return values.view(np.int64)


def example_pieces(features: Mapping[str, tuple[Wire, Sequence[Sized]]]) -> tuple[list[Any], dict[str, int]]:
    """Lays out an Example from each feature's encoded blocks, copying none of them.

    Returns the pieces to write in turn, and where each feature's first block will lie. Keys are sorted, so the
    bytes repeat.
    """
    pieces: list[Sized] = []
    starts = {}
    position = 0
    for key in sorted(features, key=str.encode):
        kind, blocks = features[key]
        size = sum(map(len, blocks))
        prefix = header(1, size) if kind != "bytes" and size else b""
        prefix = header(_LIST_NUMBERS[kind], len(prefix) + size) + prefix
        prefix = header(1, len(key.encode())) + key.encode() + header(2, len(prefix) + size) + prefix
        prefix = header(1, len(prefix) + size) + prefix
        starts[key] = position + len(prefix)
        position += len(prefix) + size
        pieces += [prefix, *blocks]
    outer = header(1, position)
    return [outer, *pieces], {key: start + len(outer) for key, start in starts.items()}


def items(data: Buffer, start: int, stop: int, *, highest: int = 1) -> Iterator[tuple[int, int, int]]:
    """Yields the number, up to `highest`, start and stop of each length-delimited field in `data[start:stop]`."""
    while start < stop:
        tag = data[start]
        if tag & 7 != 2 or not 1 <= tag >> 3 <= highest:
            raise Malformed(f"unexpected protobuf tag {tag} at byte {start}")
        size = shift = 0
        while True:
            start += 1
            if start >= stop or shift > 35:
                raise Malformed(f"a length is cut short or too long at byte {start}")
            size |= (data[start] & 127) << shift
            shift += 7
            if data[start] < 128:
                break
        start += 1
        if size > stop - start:
            raise Malformed(f"a value at byte {start} runs past its end")
        yield tag >> 3, start, start + size
        start += size


def parse_example(record: Buffer) -> dict[str, Span]:
    """Finds each feature's values in a serialised Example."""
    spans = {}
    for _, first, last in items(record, 0, len(record)):
        for _, entry_start, entry_stop in items(record, first, last):
            entry = items(record, entry_start, entry_stop, highest=2)
            parts = {number: (start, stop) for number, start, stop in entry}
            key = bytes(record[slice(*parts.get(1, (0, 0)))]).decode(errors="replace")
            spans[key] = _values_span(record, *parts.get(2, (0, 0)))
    return spans


def _values_span(record: Buffer, start: int, stop: int) -> Span:
    lists = list(itertools.islice(items(record, start, stop, highest=3), 2))
    if not lists:
        return Span(None, stop, stop)
    number, start, stop = lists[0]
    if len(lists) > 1:
        raise Malformed(f"a feature at byte {start} is not one list of bytes, floats or integers")
    kind = _LIST_KINDS[number]
    if kind == "bytes" or start == stop:
        return Span(kind, start, stop)
    _, first, last = next(items(record, start, stop))
    if last != stop:
        raise Malformed(f"the numbers at byte {start} are not packed in one run")
    return Span(kind, first, last)
