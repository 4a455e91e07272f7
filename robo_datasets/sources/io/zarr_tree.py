"""The files of a zarr group, in a folder or in a zip that is never extracted."""

import functools
import zipfile
from typing import Any

from upath import UPath

from robo_datasets import files, limits
from robo_datasets.sources.io.zips import open_zip, zip_faults


class Tree:
    def __init__(self, path: UPath, prefix: str | None = None) -> None:
        """`prefix` is the group's place inside the zip at `path`, ending in "/" unless empty; None for a folder."""
        self.path, self._prefix = path, prefix
        self._folder = str(path) if prefix is None and files.is_local(path) else None

    def __str__(self) -> str:
        return f"{self.path}/{self._prefix}".rstrip("/") if self._prefix else str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_zip"}

    @functools.cached_property
    def _zip(self) -> zipfile.ZipFile:
        return open_zip(self.path)

    def entries(self) -> dict[str, str]:
        """Returns each file's fingerprint by its key."""
        if self._prefix is None:
            return dict(files.walk(self.path, hidden=True))
        return {
            member.filename.removeprefix(self._prefix): f"{member.file_size}:{member.CRC}"
            for member in self._zip.infolist()
            if member.filename.startswith(self._prefix) and not member.is_dir()
        }

    def read(self, key: str, *, most: int) -> bytes | None:
        """Returns a file's content, or None if it is absent. One of over `most` bytes is refused."""
        try:
            if self._prefix is not None:
                member = self._zip.getinfo(self._prefix + key)
                limits.check(f"bytes in {self}/{key}", member.file_size, most)
                with zip_faults(self.path), self._zip.open(member) as entry:
                    return entry.read(member.file_size + 1)
            with open(f"{self._folder}/{key}", "rb") if self._folder else (self.path / key).open("rb") as stream:
                limits.check(f"bytes in {self}/{key}", size := stream.seek(0, 2), most)
                stream.seek(0)
                content: bytes = stream.read(size)
        except (KeyError, FileNotFoundError):
            return None
        files.refuse_lfs_pointer(content, f"{self}/{key}")
        return content
