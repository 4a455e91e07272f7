"""The record and index parsers against protobuf itself, and against noise. FUZZ_ROUNDS lengthens the fuzzing."""

import contextlib
import io
import os

import msgspec
import numpy as np
import pytest
import toy
from tensorflow_datasets.proto import tf_example_pb2

import robo_datasets as rd
from robo_datasets.store import index, manifest, records, wire
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import METADATA

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    extras = {"count": np.array([0, -1, 300]), "text": "pick", "episode_metadata/ok": True}
    return toy.build(tmp_path_factory.mktemp("fuzz"), [toy.episode(3, size=(2, 2)) | extras] * 2, num_shards=1)


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, size = int(rng.integers(len(content) + 1)), int(rng.integers(1, 9))
        replacement = [rng.bytes(size), b"\xff" * size, b"\0" * size, b""][rng.integers(4)]
        content[at : at + size * int(rng.integers(2))] = replacement
    return bytes(content)


def test_our_records_are_what_protobuf_would_write(folder):
    content = next(folder.glob("*.tfrecord*")).read_bytes()
    for record in records.read_records(io.BytesIO(content), len(content)):
        example = tf_example_pb2.Example.FromString(record.data)
        assert example.SerializeToString(deterministic=True) == record.data
        assert example.features.feature["steps/count"].int64_list.value == [0, -1, 300]


def test_integers_of_every_width_match_protobuf():
    values = np.array(
        [sign * (1 << bits) + near for bits in range(63) for sign in (1, -1) for near in (-1, 0)] + [-(2**63)]
    )
    example = tf_example_pb2.Example()
    example.features.feature["x"].int64_list.value.extend(values.tolist())
    data = example.SerializeToString()
    span = wire.parse_example(data)["x"]
    assert data[span.start : span.stop] == wire.pack_integers(values)
    np.testing.assert_array_equal(wire.unpack_integers(data[span.start : span.stop]), values)


def test_damaged_framing_never_gives_a_changed_record(folder):
    content, rng = next(folder.glob("*.tfrecord*")).read_bytes(), np.random.default_rng(0)
    originals = {record.data for record in records.read_records(io.BytesIO(content), len(content))}
    for _ in range(ROUNDS):
        damaged = mutated(content, rng)
        with contextlib.suppress(wire.Malformed):
            for record in records.read_records(io.BytesIO(damaged), len(damaged)):
                assert record.data in originals


def test_a_damaged_example_is_refused_or_read_as_protobuf_reads_it(folder):
    stored, rng = manifest.read(folder), np.random.default_rng(1)
    content = next(folder.glob("*.tfrecord*")).read_bytes()
    original, accepted = records.read_record(io.BytesIO(content), len(content)).data, 0
    for _ in range(ROUNDS):
        at = int(rng.integers(len(original)))
        data = mutated(original, rng) if rng.random() < 0.5 else original[:at] + rng.bytes(1) + original[at + 1 :]
        with contextlib.suppress(rd.Error):
            spans = wire.parse_example(data)
            index.read_scalars(data, spans, stored.metadata_fields, prefix=METADATA)
            _, bounds = index.locate_steps(data, spans, stored.fields)
            ours = {f.name: f.codec.decode(data[b[0] : b[-1]]) for f, b in zip(stored.fields, bounds, strict=True)}
            theirs = tf_example_pb2.Example.FromString(data).features.feature
            np.testing.assert_array_equal(ours["action"].ravel(), theirs["steps/action"].float_list.value)
            assert ours["count"].tolist() == theirs["steps/count"].int64_list.value
            accepted += 1
    assert 0 < accepted < ROUNDS


def test_a_forged_index_table_is_refused_or_still_tiles_its_shard(folder):
    stored, rng = manifest.read(folder), np.random.default_rng(2)
    [shard] = stored.shards
    table = (folder / shard.index_file).read_bytes()[: index.table_bytes(shard)]
    for _ in range(ROUNDS):
        data = mutated(table, rng)
        forged = msgspec.structs.replace(shard, table_crc32c=records.crc(data))  # Get past the checksum.
        with contextlib.suppress(wire.Malformed):
            rows = index.parse_table(data, forged, stored.fields)
            assert rows["offset"][-1] + rows["size"][-1] + records.FOOTER_BYTES == shard.bytes
            assert rows["steps"].tolist() == [3, 3]


def test_the_loader_gives_the_right_values_or_an_error(folder):
    def read_all():
        dataset = Dataset(folder)
        return [(dataset.metadata(e), dataset.read(e, name).tolist()) for e in range(2) for name in dataset.fields]

    expected, rng, refused = read_all(), np.random.default_rng(3), 0
    for _ in range(ROUNDS // 5):
        file = sorted(folder.glob("*-of-*"))[rng.integers(2)]
        original = file.read_bytes()
        at = int(rng.integers(len(original)))
        file.write_bytes(original[:at] + rng.bytes(1) + original[at + 1 :])
        try:
            assert read_all() == expected
        except rd.Error:
            refused += 1
        finally:
            file.write_bytes(original)
    assert refused
