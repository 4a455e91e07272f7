"""Reads a dataset repository on the Hugging Face hub at one commit, keeping only the files in use on disk."""

import io
import os
import re
import tempfile
import threading
import time
import urllib.parse
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import silent_tqdm

from robo_datasets import files, progress
from robo_datasets.errors import Error, SetupError, counted, describe

_URL = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>.+))?")
_SIZED_FILES = 500  # One request's worth. A larger download is estimated from that many.
_RETRY_WAITS_S = (2, 10, 30)

T = TypeVar("T")


class Hub:
    """A `Repository` on the hub. Making one pins the commit that every worker then reads."""

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if not match:
            raise SetupError(f"Cannot read {url!r} as a hub dataset. Write hf://datasets/OWNER/REPO[@REVISION].")
        self._repo, self._url, self._build = match["repo"], url, uuid.uuid4().hex
        revision = match["revision"] and urllib.parse.unquote(match["revision"])

        def commit() -> str | None:
            info = hf.hf_hub_url(self._repo, "meta/info.json", repo_type="dataset", revision=revision)
            found: str | None = hf.get_hf_file_metadata(info, retry_on_errors=True).commit_hash
            return found

        self._commit = self._request("meta/info.json", commit, if_missing="so this is not a LeRobot dataset")
        if not self._commit:
            raise SetupError(f"The server named no commit for {url}. Check HF_ENDPOINT and any proxy.")
        self._url = f"hf://datasets/{self._repo}@{self._commit}"
        self._at: dict[str, Any] = {"repo_type": "dataset", "revision": self._commit}

    def __str__(self) -> str:
        return self._url

    def where(self, path: str) -> str:
        return f"{self._url}/{path}"

    def survey(self) -> dict[str, str]:
        listing = self._request("meta", lambda: list(hf.list_repo_tree(self._repo, "meta", recursive=True, **self._at)))
        return {entry.path: entry.blob_id for entry in listing if isinstance(entry, hf.RepoFile)}

    def unlisted_fingerprint(self) -> str | None:
        return self._commit

    def open(self, path: str) -> BinaryIO:
        with _downloads_lock:
            download = _downloads.setdefault((self._build, path), _Download())
        with download.lock:
            if download.descriptor is None:
                download.keep(self._fetch(path))
        return io.BufferedReader(_Cursor(download))

    def announce(self, paths: Sequence[str]) -> str:
        sample = list(paths)
        if len(paths) > _SIZED_FILES:
            # Sorted, so that an even spread takes its share of the rows and of each camera.
            sample.sort()
            sample = [sample[i * len(paths) // _SIZED_FILES] for i in range(_SIZED_FILES)]
        found = self._request("", lambda: hf.get_paths_info(self._repo, sample, **self._at)) if sample else []
        size = sum(entry.size for entry in found if isinstance(entry, hf.RepoFile)) * len(paths) / max(len(sample), 1)
        amount = ("about " if len(sample) < len(paths) else "") + progress.size_text(round(size))
        return f"To fetch: {amount} in {counted(len(paths), 'file')} from {self._url}. Each is deleted once read."

    def _fetch(self, path: str) -> int:
        """Returns a descriptor of the file, which has no name left: even a killed worker frees its space."""
        with tempfile.TemporaryDirectory(prefix="robo_datasets-hub-") as folder:
            file = files.inside(files.path(folder), path)
            self._request(
                path, lambda: hf.hf_hub_download(self._repo, path, local_dir=folder, tqdm_class=silent_tqdm, **self._at)
            )
            with files.open_source(file) as stream:
                return os.dup(stream.fileno())

    def _request(self, path: str, call: Callable[[], T], *, if_missing: str = "though the metadata names it") -> T:
        """Tells a missing file, which spoils one episode, from every other fault, which must stop the build."""
        waits = iter(_RETRY_WAITS_S)
        while True:
            try:
                return call()
            except hf_errors.RemoteEntryNotFoundError as error:
                raise Error(f"{self.where(path)} is not on the hub, {if_missing}.") from error
            except hf_errors.RevisionNotFoundError as error:
                raise SetupError(f"{self._url}: no such revision. Give a branch, tag or commit after @.") from error
            except hf_errors.RepositoryNotFoundError as error:
                raise SetupError(
                    f"{self._url} does not exist, or is private or gated. Check the name, or set HF_TOKEN."
                ) from error
            except hf_errors.HFValidationError as error:
                raise SetupError(f"{self._url}: {error}") from error
            except Exception as error:  # The client passes on those of its HTTP and Xet libraries, and of the disk.
                if not _is_worth_retrying(error) or (wait := next(waits, None)) is None:
                    cause = error.__cause__ if isinstance(error, hf_errors.LocalEntryNotFoundError) else None
                    raise SetupError(
                        f"Cannot fetch {self.where(path)} ({' '.join(describe(cause or error).split())}). "
                        "Check the connection, then run the same command to go on."
                    ) from error
                time.sleep(wait)


def _is_worth_retrying(error: Exception) -> bool:
    """The client retries lost connections itself, but not a busy server's answer to every kind of request."""
    if isinstance(error, hf_errors.HfHubHTTPError):
        return bool(error.response.status_code == 429 or error.response.status_code >= 500)
    return isinstance(error, hf_errors.XetDownloadError)


class _Download:
    """One fetched file, which the threads of a process share for as long as any of them has it open."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.descriptor: int | None = None

    def keep(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


_downloads: weakref.WeakValueDictionary[tuple[str, str], _Download] = weakref.WeakValueDictionary()
_downloads_lock = threading.Lock()


class _Cursor(io.RawIOBase):
    """One reader's position in a download."""

    def __init__(self, download: _Download) -> None:
        self._download: Any = download
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, os.fstat(self._download.descriptor).st_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._download.descriptor, [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        self._download = None
        super().close()
