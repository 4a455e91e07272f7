"""Writes an export's file whole or not at all, with a short error where it cannot be written."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from upath import UPath

from robo_datasets import files
from robo_datasets.errors import SetupError


@contextlib.contextmanager
def writing(file: UPath) -> Iterator[Path]:
    """As `files.staged`, but makes the folder and fails before any work is done if it takes no file."""
    if file.is_dir():
        raise SetupError(f"Cannot write {file}: it is a folder. Give a file's name.")
    with reporting(file):
        files.make_folder(file.parent)
        with files.staged(file) as temporary:
            temporary.touch()
            yield temporary


@contextlib.contextmanager
def reporting(output: UPath) -> Iterator[None]:
    """Puts an `OSError` in terms of the output that was asked for, not of a temporary file."""
    try:
        yield
    except OSError as error:
        reason = "a file stands where a folder is needed" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"Cannot write {output}: {reason or error}. Mend that, or choose another output.") from error
