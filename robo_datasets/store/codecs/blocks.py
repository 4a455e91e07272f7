"""Converts between a field's values and its blocks: runs of `Field.block_steps` steps, as they lie in a record."""

import zlib
from collections.abc import Sequence

import numpy as np

from robo_datasets.store import wire
from robo_datasets.store.codecs import images
from robo_datasets.store.fields import Field
from robo_datasets.store.wire import Buffer, Malformed, Span


def tagged(item: bytes) -> bytes:
    """Returns one entry of a bytes list. For an encoded frame, this is its block."""
    return wire.header(1, len(item)) + item


def encode(field: Field, values: np.ndarray) -> list[bytes]:
    """Encodes numbers or text of shape [steps, *field.shape]."""
    runs = (values[start : start + field.block_steps] for start in range(0, len(values), field.block_steps))
    if field.is_text:
        return [b"".join(tagged(text.encode(errors="surrogateescape")) for text in run.flat) for run in runs]
    if field.wire == "float":
        return [run.astype("<f4", copy=False).tobytes() for run in runs]
    return [wire.pack_integers(run) for run in runs]


def byte_strings(data: Buffer) -> list[bytes]:
    """Returns the entries of a bytes list: for an image field, its encoded frames."""
    return [bytes(data[start:stop]) for _, start, stop in wire.items(data, 0, len(data))]


def decode(field: Field, data: Buffer) -> np.ndarray:
    """Decodes one block, or consecutive ones, to [steps, *field.shape]. Text comes as `str` objects."""
    values: np.ndarray
    if field.is_camera:
        return decode_frames(field, byte_strings(data))
    if field.is_text:
        values = np.array([item.decode(errors="surrogateescape") for item in byte_strings(data)], object)
    elif field.wire == "bytes":
        values = np.frombuffer(b"".join(_tensor(field, item) for item in byte_strings(data)), field.dtype).copy()
    elif field.wire == "int":
        values = wire.unpack_integers(data).astype(field.dtype, copy=False)
    elif len(data) % 4:
        raise Malformed(f"{field.name!r} ends inside a number")
    else:
        values = np.frombuffer(data, "<f4").astype(field.dtype)
    if len(values) % field.size:
        raise Malformed(f"{field.name!r} holds {len(values)} values, which is not whole steps of {list(field.shape)}")
    return values.reshape(-1, *field.shape)


def decode_frames(field: Field, frames: Sequence[bytes]) -> np.ndarray:
    decoded = np.empty((len(frames), *field.shape), field.dtype)
    for frame, out in zip(frames, decoded, strict=True):
        images.decode_into(frame, out)
    return decoded


def _tensor(field: Field, item: bytes) -> bytes:
    expected = field.size * np.dtype(field.dtype).itemsize
    try:
        data = zlib.decompressobj().decompress(item, expected + 1) if field.encoding == "zlib" else item
    except zlib.error as error:
        raise Malformed(f"a step of {field.name!r} does not decompress ({error})") from error
    if len(data) != expected:
        raise Malformed(f"a step of {field.name!r} is not the {expected} bytes of a {field.describe()}")
    return data


def locate(field: Field, record: Buffer, span: Span) -> tuple[int, np.ndarray]:
    """Returns how many steps a parsed feature holds, and the bounds of its blocks in the record, [blocks + 1]."""
    if span.start == span.stop:
        return 0, np.array([span.start])
    if span.kind != field.wire:
        raise Malformed(f"{field.name!r} is stored as {span.kind}, but the feature spec says {field.describe()}")
    stride = field.block_steps * field.items_per_step
    if field.wire == "float":
        count, rest = divmod(span.stop - span.start, 4)
        if rest:
            raise Malformed(f"{field.name!r} ends inside a number")
        inner = np.arange(span.start + 4 * stride, span.stop, 4 * stride)
    else:
        if field.wire == "int":
            ends = span.start + wire.integer_ends(memoryview(record)[span.start : span.stop])
        else:
            ends = np.fromiter((stop for _, _, stop in wire.items(record, span.start, span.stop)), np.int64)
        count, inner = len(ends), ends[stride - 1 : -1 : stride]
    if count % field.items_per_step:
        raise Malformed(f"{field.name!r} holds {count} values, which is not whole steps of {list(field.shape)}")
    return count // field.items_per_step, np.concatenate([[span.start], inner, [span.stop]])
