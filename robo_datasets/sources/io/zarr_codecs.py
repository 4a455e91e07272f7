"""Decodes zarr chunks without trusting them: only known codecs, and no more output than the metadata claims."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import imagecodecs
import numpy as np

from robo_datasets.sources.io.zarr_compression import COMPRESSORS, Chain, bare, expand
from robo_datasets.store.codecs import images

SLACK_BYTES = 16 << 20  # What a chunk may hold beyond its claimed size: text has no fixed width.

_PICTURES = re.compile(r"imagecodecs_(jpegxl|jpeg2k|jpeg|png|webp|avif|qoi)")
# Any other codec might run code from the file, as `pickle` does.
_SAFE = re.compile(
    rf"{_PICTURES.pattern}|(numcodecs\.)?({'|'.join(COMPRESSORS)}|delta|shuffle|fixedscaleoffset|quantize|bitround|"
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
    """Has zarr assemble rows from these chunks, once we have taken their compression off."""
    import zarr
    from zarr.core.buffer.cpu import Buffer

    if metadata["zarr_format"] == 2:
        listed = [*(metadata.get("filters") or ()), *filter(None, [metadata.get("compressor")])]
        chain, shape = [{"name": codec["id"], "configuration": codec} for codec in listed], metadata["chunks"]
    else:
        chain, shape = metadata["codecs"], metadata["chunk_grid"]["configuration"]["chunk_shape"]
    if chain and (picture := _PICTURES.fullmatch(chain[-1]["name"])):
        for content in chunks.values():
            images.check_whole(content)
        decode, out = getattr(imagecodecs, f"{picture[1]}_decode"), np.empty(shape, metadata["dtype"])
        chunks = {key: decode(content, out=out.squeeze()).tobytes() for key, content in chunks.items()}
        chain = chain[:-1]
    chunks = {key: expand(chain, content, shape, chunk_bytes + SLACK_BYTES) for key, content in chunks.items()}
    contents = {**_metadata_file(metadata, bare(chain)), **chunks}
    store = zarr.storage.MemoryStore({key: Buffer.from_bytes(content) for key, content in contents.items()})
    return np.asarray(zarr.open_array(store, mode="r", zarr_format=metadata["zarr_format"])[rows])


def _metadata_file(metadata: Mapping[str, Any], chain: Chain) -> dict[str, bytes]:
    """Returns, under its name, the file that describes the same array with these codecs."""
    if metadata["zarr_format"] == 2:
        filters = [codec["configuration"] for codec in chain] or None
        return {".zarray": json.dumps({**metadata, "compressor": None, "filters": filters}).encode()}
    return {"zarr.json": json.dumps({**metadata, "codecs": chain}).encode()}
