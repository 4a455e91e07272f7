"""Opens zip archives, such as npz files and zipped zarr, for reading in place."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator

from upath import UPath

from robo_datasets import files
from robo_datasets.errors import Error


def open_zip(path: UPath) -> zipfile.ZipFile:
    files.open_source(path).close()
    with zip_faults(path):
        return zipfile.ZipFile(str(path) if files.is_local(path) else files.open_source(path))


@contextlib.contextmanager
def zip_faults(path: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise Error(f"{path} is truncated or damaged ({error}). Copy or record it again.") from error
