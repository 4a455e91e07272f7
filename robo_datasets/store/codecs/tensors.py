"""Numbers and text, in each of the encodings of TFDS's `Tensor`."""

import zlib
from typing import Any

import numpy as np

from robo_datasets.store import wire
from robo_datasets.store.codecs.codec import Codec
from robo_datasets.store.wire import Buffer, Malformed


class Plain(Codec):
    """One entry for each value: float32, a varint or a string. Unlike the others, it is whole under `SkipDecoding`."""

    def __init__(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(name, dtype, shape)
        self.wire = "bytes" if dtype.hasobject else "float" if dtype.kind == "f" else "int"
        self.items_per_step = self.size
        self.block_steps = max(1, (64 if dtype.hasobject else 4096) // max(self.size, 1))

    def feature(self, doc: str | None) -> Any:
        import tensorflow_datasets as tfds

        if self.dtype.hasobject and not self.shape:
            return tfds.features.Text(doc=doc)
        return tfds.features.Tensor(
            shape=self.shape, dtype=np.str_ if self.dtype.hasobject else self.dtype.type, doc=doc
        )

    def encode(self, values: np.ndarray) -> list[bytes]:
        runs = (values[start : start + self.block_steps] for start in range(0, len(values), self.block_steps))
        if self.wire == "bytes":
            entries = {text: wire.tagged(text.encode(errors="surrogateescape")) for text in set(values.flat)}
            return [b"".join(map(entries.__getitem__, run.flat)) for run in runs]
        if self.wire == "float":
            return [run.astype("<f4", copy=False).tobytes() for run in runs]
        return [wire.pack_integers(run) for run in runs]

    def decode(self, data: Buffer) -> np.ndarray:
        if self.wire == "bytes":
            items = wire.byte_strings(data)
            texts = {item: item.decode(errors="surrogateescape") for item in set(items)}  # An instruction repeats.
            values = np.array([texts[item] for item in items], object)
        elif self.wire == "int":
            values = wire.unpack_integers(data).astype(self.dtype, copy=False)
        elif len(data) % 4:
            raise Malformed(f"{self.name!r} ends inside a number")
        else:
            values = np.frombuffer(data, "<f4").astype(self.dtype)
        if len(values) % self.size:
            raise Malformed(f"{self.name!r} holds {len(values)} values, which is not whole steps of {list(self.shape)}")
        return values.reshape(-1, *self.shape)


class Raw(Codec):
    """A step's own little-endian bytes. Float16 takes two bytes a value here, and four as `Plain`."""

    TFDS_ENCODING = "bytes"

    def __init__(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(name, dtype, shape)
        self.step_bytes = self.size * dtype.itemsize
        self.raw_prefix = wire.header(1, self.step_bytes) if self.TFDS_ENCODING == "bytes" else None

    def feature(self, doc: str | None) -> Any:
        import tensorflow_datasets as tfds

        return tfds.features.Tensor(shape=self.shape, dtype=self.dtype.type, encoding=self.TFDS_ENCODING, doc=doc)

    def encode_step(self, value: np.ndarray) -> bytes:
        return np.asarray(value, self.dtype).tobytes()

    def decode_step(self, item: bytes) -> np.ndarray:
        if len(item) != self.step_bytes:
            raise Malformed(f"a step of {self.name!r} is not the {self.step_bytes} bytes of {list(self.shape)} values")
        return np.frombuffer(item, self.dtype)


class Zlib(Raw):
    """As `Raw`, deflated."""

    TFDS_ENCODING = "zlib"

    def encode_step(self, value: np.ndarray) -> bytes:
        return zlib.compress(super().encode_step(value))

    def decode_step(self, item: bytes) -> np.ndarray:
        try:
            return super().decode_step(zlib.decompressobj().decompress(item, self.step_bytes + 1))
        except zlib.error as error:
            raise Malformed(f"a step of {self.name!r} does not decompress ({error})") from error
