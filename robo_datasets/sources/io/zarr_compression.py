"""Takes the compression off a zarr chunk, wherever in its codecs that lies, since zarr sets the output no bound.

A chain is a list of codecs in the order of writing, each as format 3 spells it. `bare` says which of them are left
for zarr, and `expand` undoes the others.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import imagecodecs
import numpy as np

COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")

Chain = Sequence[Mapping[str, Any]]

_SHARD = "sharding_indexed"
_ABSENT = 2**64 - 1  # The offset and size of an inner chunk that a shard does not hold.
_PLAIN_INDEX = {"index_codecs": [{"name": "bytes", "configuration": {"endian": "little"}}], "index_location": "end"}


def bare(chain: Chain) -> Chain:
    """Returns the chain up to its first compressor."""
    for number, codec in enumerate(chain):
        if _name(codec) in COMPRESSORS:
            return chain[:number]
        if _name(codec) == _SHARD:
            settings = codec["configuration"]
            inner = {**settings, **_PLAIN_INDEX, "codecs": bare(settings["codecs"])}
            return [*chain[:number], {**codec, "configuration": inner}]
    return chain


def expand(chain: Chain, chunk: bytes, shape: Sequence[int], most: int) -> bytes:
    """Returns the chunk as `bare(chain)` would have written it, or raises if that takes over `most` bytes."""
    kept = len(bare(chain))
    chunk = _undo(chain[kept:], chunk, most)
    if kept and _name(chain[kept - 1]) == _SHARD:
        return _expand_shard(chain[kept - 1]["configuration"], chunk, shape, most)
    return chunk


def blosc_size(chunk: bytes) -> int:
    """Returns what a Blosc chunk expands to. Blosc trusts its header, and would read past a truncated chunk's end."""
    expands_to, _, stored = np.frombuffer(chunk[4:16].ljust(12, b"\0"), "<u4")
    if stored != len(chunk):
        raise ValueError(f"it has {len(chunk):,} bytes, not the {stored:,} that its header gives")
    return int(expands_to)


def _name(codec: Mapping[str, Any]) -> str:
    return str(codec["name"]).removeprefix("numcodecs.")


def _undo(chain: Chain, data: bytes, most: int) -> bytes:
    import numcodecs

    for codec in reversed(chain):
        name = _name(codec)
        if name == "blosc":
            blosc_size(data)
        if name in COMPRESSORS:
            options = {"header": True} if name == "lz4" else {}
            data = bytes(getattr(imagecodecs, f"{name}_decode")(data, out=np.empty(most, np.uint8), **options))
        else:  # A checksum or a shuffle.
            data = bytes(numcodecs.get_codec({**codec.get("configuration", {}), "id": name}).decode(data))
        if len(data) > most:
            raise ValueError(f"it expands past {most:,} bytes")
    return data


def _expand_shard(settings: Mapping[str, Any], shard: bytes, shape: Sequence[int], most: int) -> bytes:
    inner, (layout, *checksums) = settings["chunk_shape"], settings["index_codecs"]
    size = 16 * (math.prod(shape) // math.prod(inner)) + 4 * len(checksums)
    if len(shard) < size:
        raise ValueError(f"it has {len(shard):,} bytes, too few for its index")
    index = _undo(checksums, shard[:size] if settings.get("index_location") == "start" else shard[-size:], size)
    places = np.frombuffer(index, ">u8" if layout.get("configuration", {}).get("endian") == "big" else "<u8")
    places, pieces, used = places.reshape(-1, 2).astype("<u8"), [], 0
    for number, (start, length) in enumerate(places.tolist()):
        if (start, length) != (_ABSENT, _ABSENT):
            if not 0 < length <= len(shard) - start:
                raise ValueError("its index points outside it")
            pieces.append(expand(settings["codecs"], shard[start : start + length], inner, most - used))
            places[number], used = (used, len(pieces[-1])), used + len(pieces[-1])
            if used > most:
                raise ValueError(f"it expands past {most:,} bytes")
    return b"".join([*pieces, places.tobytes()])
