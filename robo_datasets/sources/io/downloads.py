"""Keeps a build's downloads in the temporary folder, where all the workers of a machine share them."""

import contextlib
import hashlib
import io
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import filelock

from robo_datasets import retries, scratch

KEPT_BYTES = 32 << 30  # Or half of the room that there is, if that is less.


class Downloads:
    """Its pickled copies share its files. They go when the build's run ends, or else with the original."""

    def __init__(self) -> None:
        self._name = scratch.new_name()
        weakref.finalize(self, scratch.drop_caches, self._name)

    def open(self, name: str, fetch: Callable[[Path], None], *, keep: bool) -> BinaryIO:
        """Opens the file that `fetch` writes, unless it is here already. Without `keep`, it goes with the stream."""
        try:
            return self._open(name, fetch, keep=keep)
        except Exception as error:  # A cluster's worker that ends takes the folder with it, even from under a download.
            if not any(isinstance(each, FileNotFoundError) for each in retries.causes(error)):
                raise
        return self._open(name, fetch, keep=keep)

    def _open(self, name: str, fetch: Callable[[Path], None], *, keep: bool) -> BinaryIO:
        folder, key = scratch.cache(self._name), hashlib.sha256(name.encode()).hexdigest()
        file = folder / key
        with filelock.FileLock(folder / f"{key[:3]}.lock"):  # A lock for each file would leave a million behind.
            with contextlib.suppress(FileNotFoundError):
                os.utime(file)
                return file.open("rb")
            if keep:
                _make_room(folder)
            with scratch.partial(str(folder)) as arriving:
                fetch(arriving)
                os.replace(arriving, file)
            return file.open("rb") if keep else _ReadOnce(io.FileIO(file))


class _ReadOnce(io.BufferedReader):
    def close(self) -> None:
        if not self.closed:
            super().close()
            _remove(Path(self.name))


def _make_room(folder: Path) -> None:
    """Removes the files that were opened longest ago. A worker that still has one open reads on."""
    kept = []
    for file in folder.glob("?" * 64):
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            kept.append((status.st_mtime_ns, status.st_size, file))
    total = sum(size for _, size, _ in kept)
    allowed = min(KEPT_BYTES, (total + shutil.disk_usage(folder).free) // 2)
    for position, (_, size, file) in enumerate(sorted(kept)):
        if total > allowed or len(kept) - position > 1024:
            _remove(file)
            total -= size


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a file that is open.
        file.unlink()
