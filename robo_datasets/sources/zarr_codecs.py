"""Decodes zarr chunks without trusting them: only known codecs, and no more output than the metadata claims."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import imagecodecs
import numpy as np

from robo_datasets.store import images

SLACK_BYTES = 16 << 20  # What a chunk may hold beyond its claimed size: text has no fixed width.

_PICTURES = re.compile(r"imagecodecs_(jpegxl|jpeg2k|jpeg|png|webp|avif|qoi)")
_COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")
# Any other codec might run code from the file, as `pickle` does.
_SAFE = re.compile(
    rf"{_PICTURES.pattern}|(numcodecs\.)?({'|'.join(_COMPRESSORS)}|delta|shuffle|fixedscaleoffset|quantize|bitround|"
    r"astype|packbits|crc32c?|adler32|fletcher32|vlen-utf8|vlen-bytes|bytes|transpose|sharding_indexed)"
)


def unsafe(metadata: Mapping[str, Any]) -> Iterator[str]:
    """Yields each codec that must not be run, however it is nested."""
    pending = [metadata.get(key) for key in ("compressor", "filters", "codecs")]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            names = (node.get(key) for key in ("id", "name"))
            yield from (name for name in names if isinstance(name, str) and not _SAFE.fullmatch(name))
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def read_rows(metadata: Mapping[str, Any], chunks: Mapping[str, bytes], rows: slice, chunk_bytes: int) -> np.ndarray:
    """Has zarr assemble rows from these chunks. We undo the compression ourselves, since zarr sets it no bound."""
    import zarr
    from zarr.core.buffer.cpu import Buffer

    if metadata["zarr_format"] == 2:
        file, codec, bare = ".zarray", (metadata.get("compressor") or {}).get("id", ""), {"compressor": None}
    else:
        file, codec, bare = "zarr.json", metadata["codecs"][-1]["name"], {"codecs": metadata["codecs"][:-1]}
    codec = codec.removeprefix("numcodecs.")
    if picture := _PICTURES.fullmatch(codec):
        for content in chunks.values():
            images.check_whole(content)
        decode, out = getattr(imagecodecs, f"{picture[1]}_decode"), np.empty(metadata["chunks"], metadata["dtype"])
        chunks = {key: decode(content, out=out.squeeze()).tobytes() for key, content in chunks.items()}
    elif codec in _COMPRESSORS:
        chunks = {key: _expand(codec, content, chunk_bytes + SLACK_BYTES) for key, content in chunks.items()}
    else:
        bare = {}
    contents = {file: json.dumps({**metadata, **bare}).encode(), **chunks}
    store = zarr.storage.MemoryStore({key: Buffer.from_bytes(content) for key, content in contents.items()})
    return np.asarray(zarr.open_array(store, mode="r", zarr_format=metadata["zarr_format"])[rows])


def blosc_size(chunk: bytes) -> int:
    """Returns what a Blosc chunk expands to. Blosc trusts its header, and would read past a truncated chunk's end."""
    expands_to, _, stored = np.frombuffer(chunk[4:16].ljust(12, b"\0"), "<u4")
    if stored != len(chunk):
        raise ValueError(f"it has {len(chunk):,} bytes, not the {stored:,} that its header gives")
    return int(expands_to)


def _expand(codec: str, chunk: bytes, most: int) -> bytes:
    if codec == "blosc":
        blosc_size(chunk)
    decode = getattr(imagecodecs, f"{codec}_decode")
    return bytes(decode(chunk, out=np.empty(most, np.uint8), **({"header": True} if codec == "lz4" else {})))
