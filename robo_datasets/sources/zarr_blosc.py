"""A fast path for the usual replay buffer: Blosc chunks of whole rows, decoded straight into a reused buffer.

Going through zarr allocates and copies each chunk several times, which takes longer than decoding it.
"""

from collections.abc import Mapping
from typing import Any

import imagecodecs
import numpy as np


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


def decode_into(chunk: bytes, out: np.ndarray) -> None:
    # Blosc trusts its header, so a truncated chunk would be read past its end.
    expands_to, _, stored = np.frombuffer(chunk[4:16].ljust(12, b"\0"), "<u4")
    if (expands_to, stored) != (out.nbytes, len(chunk)):
        raise ValueError(f"its {len(chunk):,} bytes are not a whole Blosc chunk of {out.nbytes:,}")
    imagecodecs.blosc_decode(chunk, numthreads=1, out=out.reshape(-1).view(np.uint8).data)
