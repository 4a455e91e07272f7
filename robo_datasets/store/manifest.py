"""The manifest: what a dataset was built from, what was done to it, and what its files must hold."""

import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from upath import UPath

from robo_datasets import files
from robo_datasets.errors import Error
from robo_datasets.store.fields import Field

FORMAT_VERSION = 1
MANIFEST = "robo_manifest.json"
DATASET_INFO = "dataset_info.json"
FEATURES = "features.json"

Count = Annotated[int, msgspec.Meta(ge=0)]
NoteKind = Literal["conversion", "lossy", "left out", "warning"]
T = TypeVar("T")


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """One TFRecord file and its index."""

    file: str
    index_file: str
    records: Count
    episodes: Count
    steps: Count
    bytes: Count
    sha256: str
    index_bytes: Count
    index_sha256: str
    table_crc32c: int  # These three let a loader trust the parts of the index that it reads.
    metadata_bytes: Count
    metadata_crc32c: int


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of the build's report. With no `count` it concerns the whole dataset."""

    kind: NoteKind
    text: str
    field: str = ""
    count: int = 0  # Episodes that it concerns.
    episodes: tuple[str, ...] = ()  # The ids of the first of them.


class Skipped(msgspec.Struct, frozen=True):
    episode_id: str
    episode_index: int
    reason: str


class Source(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    fingerprint: str
    format: str | None = None  # The reader's name, for a format that was detected.
    builder: str | None = None  # The registered builder, as "name" or "name/config".


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    config: str | None = None
    version: str
    source: Source
    options: dict[str, Any] = {}
    rate_hz: float | None = None
    robot: str | None = None
    license: str | None = None
    citation: str | None = None
    fields: tuple[Field, ...]
    metadata_fields: tuple[Field, ...]
    non_finite: dict[str, int] = {}  # NaN and infinite values in each field that has any.
    notes: tuple[Note, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    splits: dict[str, tuple[Shard, ...]]
    shard_folder: str | None = None  # Set where the index lies apart from the shards.

    @property
    def full_name(self) -> str:
        return f"{self.name}/{self.config}" if self.config else self.name

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.splits.values() for shard in shards]


def index_name(shard_file: str) -> str:
    """Names a shard's index so that no glob for shards, such as `*.tfrecord*` or `NAME-train*`, matches it."""
    return "robo_index." + shard_file.replace(".tfrecord", "")


def to_json(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value), indent=1).encode()


def from_json(content: Any, kind: type[T], *, where: UPath) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise Error(f"{where} is damaged: {error}. Restore it, or build the dataset again with --overwrite.") from error


def read(folder: UPath) -> Manifest:
    file = folder / MANIFEST
    content = files.read_json(file)
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Error(
            f"{folder} is in format version {version}, and this robo_datasets reads up to version {FORMAT_VERSION}. "
            "Upgrade robo_datasets."
        )
    if version != FORMAT_VERSION:
        raise Error(f"{file} has no valid format_version. Restore it, or build the dataset again with --overwrite.")
    manifest = from_json(content, Manifest, where=file)
    for field in manifest.fields + manifest.metadata_fields:
        field.check(where=str(file))
    for shard in manifest.shards:
        for name in (shard.file, shard.index_file):
            if name in ("", ".", "..") or set(name) & set("/\\\0"):
                raise Error(f"{file} names {name!r}, which is no file of its folder. Restore the manifest.")
    return manifest
