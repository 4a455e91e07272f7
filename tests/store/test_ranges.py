"""Range reads, and the loaders on a file system that is not local."""

import random
import uuid

import fsspec
import loader_data
import pytest
import toy
from fsspec.implementations.memory import MemoryFileSystem
from loader_data import assert_same_batches

import robo_datasets as rd
from robo_datasets import files, retries
from robo_datasets.store import dataset, ranges


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def requests(monkeypatch):
    made, cat_file = [], MemoryFileSystem.cat_file

    def counted(self, path, *given, **named):
        made.append(path)
        return cat_file(self, path, *given, **named)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    return made


def test_ranges_equal_slices_and_near_ones_share_a_request(tmp_path, bucket, requests):
    rng = random.Random(0)
    contents = {name: rng.randbytes(5000) for name in "ab"}
    wanted = [(rng.choice("ab"), start, start + rng.randrange(300)) for start in rng.choices(range(4990), k=200)]
    for folder in map(files.path, (tmp_path, bucket)):
        for name, content in contents.items():
            files.write(folder / name, content)
        assert ranges.read(folder, wanted) == [contents[name][start:stop] for name, start, stop in wanted]
    assert len(requests) == 2


def test_a_read_outlasts_a_reset_connection(bucket, monkeypatch):
    files.write(files.path(bucket) / "a", b"robot")
    faults, cat_file = [ConnectionResetError()], MemoryFileSystem.cat_file

    def resetting(*given, **named):
        if faults:
            raise faults.pop()
        return cat_file(*given, **named)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", resetting)
    monkeypatch.setattr(retries, "WAITS_S", (0,))
    assert ranges.read(files.path(bucket), [("a", 1, 4)]) == [b"obo"]
    assert not faults


@pytest.mark.parametrize("held_index_bytes", [0, 1 << 20])
@pytest.mark.parametrize("options", [{}, {"memory_budget": 0}, {"shuffle": "block", "memory_budget": 400_000}])
def test_a_bucket_gives_the_batches_of_a_disk(tmp_path, bucket, monkeypatch, held_index_bytes, options):
    monkeypatch.setattr(dataset, "_HELD_BUCKET_BYTES", held_index_bytes)
    monkeypatch.setattr(dataset, "_HELD_LOCAL_BYTES", (1 << 20) - held_index_bytes)  # Each side reads the other way.
    folder = toy.build(tmp_path, loader_data.source(), num_shards=2)
    fsspec.filesystem("memory").put(f"{folder}/", bucket, recursive=True)
    remote, local = (rd.batches(rd.windows(place, length=3), 8, epochs=2, **options) for place in (bucket, folder))
    assert_same_batches(remote, local)
