"""Blocks that stay in their source, or wait in a file, until their record is written. That spares copies and memory."""

import dataclasses
import functools
import itertools
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import google_crc32c
import numpy as np

from robo_datasets.errors import SetupError

# Bytes go to a shard in pieces of about this size. Larger ones leave the processor's cache between checksum, hash and
# write, and smaller ones make threads trade the interpreter's lock more often.
PIECE_BYTES = 768 << 10
_SPOOL_BYTES = 32 << 20

Spans = Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Shelf:
    """How to read each start and stop in turn, and for a file, the error for bytes that have changed."""

    read: Callable[[Spans], Iterable[Any]]
    damaged: Callable[[], Exception] | None = None


@dataclasses.dataclass(slots=True)
class Shelved:
    """Stands for a block, whose size is its `len`."""

    shelf: Shelf
    place: int
    size: int
    crc: int

    def __len__(self) -> int:
        return self.size


Block = bytes | Shelved


def laid_out(shelf: Shelf, start: int, sizes: Sequence[int], crcs: Iterable[int]) -> list[Shelved]:
    """Returns blocks that lie end to end from `start`."""
    return [*map(Shelved, itertools.repeat(shelf), itertools.accumulate(sizes, initial=start), sizes, crcs)]


def in_memory(data: bytes, start: int, sizes: Sequence[int]) -> list[Shelved]:
    view = np.frombuffer(data, np.uint8)
    shelf = Shelf(lambda spans: (view[first:stop] for first, stop in spans))
    return laid_out(shelf, start, sizes, _checksums(view[start:], sizes))


class Spool:
    """Keeps one field's blocks in temporary files. All are added, and then read once and in order.

    Each file goes as soon as it has been read, so that its room serves the shard.
    """

    def __init__(self) -> None:
        self._size = _SPOOL_BYTES

    def add(self, block: bytes) -> Shelved:
        try:
            if self._size >= _SPOOL_BYTES:
                self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
                self._shelf = Shelf(functools.partial(_take, self._file), lambda: _spool_fault("a file has changed"))
                weakref.finalize(self._shelf, self._file.close)
            self._size += self._file.write(block)
        except OSError as error:  # No fault of the episode.
            raise _spool_fault(error) from error
        return Shelved(self._shelf, self._size - len(block), len(block), google_crc32c.value(block))


def _take(file: IO[bytes], spans: Spans) -> Iterator[bytes]:
    with file:
        for start, stop in spans:
            file.seek(start)
            yield file.read(stop - start)


def _spool_fault(cause: object) -> SetupError:
    return SetupError(f"Cannot write to {tempfile.gettempdir()} ({cause}). Free it, or set TMPDIR.")


def checksums(blocks: Iterable[Block]) -> list[int]:
    return [block.crc if isinstance(block, Shelved) else google_crc32c.value(block) for block in blocks]


def joined(blocks: Iterable[Block]) -> Iterator[Any]:
    """Yields the blocks' bytes in a few buffers. Those from a file have passed their checksums."""
    for shelf, group in itertools.groupby(blocks, key=lambda block: getattr(block, "shelf", None)):
        runs = [*_runs(group)]
        yield from _fetched(shelf, runs) if shelf else map(b"".join, runs)


def _runs(blocks: Iterable[Any]) -> Iterator[list[Any]]:
    """Cuts after about a piece, and wherever blocks do not lie end to end."""
    run: list[Any] = []
    size = 0
    for block in blocks:
        if run and (size >= PIECE_BYTES or (isinstance(block, Shelved) and block.place != run[0].place + size)):
            yield run
            run, size = [], 0
        run.append(block)
        size += len(block)
    yield run


def _fetched(shelf: Shelf, runs: list[list[Shelved]]) -> Iterator[Any]:
    spans = [(run[0].place, run[-1].place + run[-1].size) for run in runs]
    for run, (start, stop), data in zip(runs, spans, shelf.read(spans), strict=True):
        if shelf.damaged:
            found = _checksums(np.frombuffer(data, np.uint8), [block.size for block in run])
            if len(data) != stop - start or found != [block.crc for block in run]:
                raise shelf.damaged()
        yield data


def _checksums(data: np.ndarray, sizes: Sequence[int]) -> list[int]:
    """Takes an array, since google_crc32c before 1.8 takes no memoryview."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [google_crc32c.value(data[start:stop]) for start, stop in bounds]
