"""A fast path for the usual replay buffer: Blosc chunks of whole rows, decoded straight into a reused buffer.

Going through zarr allocates and copies each chunk several times, which takes longer than decoding it.
"""

import math
from collections.abc import Mapping
from typing import Any

import imagecodecs
import numpy as np

from robo_datasets.sources.io.zarr_compression import blosc_size


def applies(metadata: Mapping[str, Any]) -> bool:
    return bool(
        metadata.get("zarr_format") == 2
        and (metadata.get("compressor") or {}).get("id") == "blosc"
        and not metadata.get("filters")
        and metadata.get("order") == "C"
        and metadata["chunks"][1:] == metadata["shape"][1:]
        and isinstance(metadata["dtype"], str)
        and np.dtype(metadata["dtype"]).kind in "biuf"
    )


def decode(metadata: Mapping[str, Any], chunk: bytes, kept: dict[str, Any]) -> np.ndarray:
    """Decodes into the buffer that `kept` holds for this thread and array, overwriting the last chunk."""
    dtype = np.dtype(metadata["dtype"])
    if (size := blosc_size(chunk)) != math.prod(metadata["chunks"]) * dtype.itemsize:
        raise ValueError(f"it expands to {size:,} bytes, which is not {metadata['chunks']} of {dtype}")
    if "buffer" not in kept:
        kept["buffer"] = np.empty(size, np.uint8)
    buffer: np.ndarray = kept["buffer"]
    imagecodecs.blosc_decode(chunk, numthreads=1, out=buffer.data)
    return buffer.view(dtype).reshape(metadata["chunks"])
