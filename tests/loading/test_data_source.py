"""TFDS's random-access path, against what `tfds.load` reads."""

import pickle
import shutil

import loader_data
import numpy as np
import pytest
import tensorflow_datasets as tfds
import toy

import robo_datasets as rd

SOURCE = [
    episode | {"precise": episode["action"].astype(np.float64), "half": episode["action"].astype(np.float16)}
    for episode in loader_data.source([3, 1, 4, 2, 5])
]
SIDES = ["train", "train", "eval", "train", "train"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.build(tmp_path_factory.mktemp("data_source"), SOURCE, name="unregistered", splits=SIDES, num_shards=2)


def index(episode):
    return int(episode["episode_metadata"]["episode_index"])


def as_default(folder, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder.parents[1]))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(folder.parents[1]))


def actions(episode):
    return {"index": index(episode), "action": episode["steps"][0]["action"]}


@pytest.mark.parametrize("split", ["train", "eval+train[1:]", "all", tfds.even_splits("train", 2)[1]])
def test_it_gives_the_records_of_tfds_load_in_their_order(folder, split):
    source = tfds.data_source("unregistered", split=split, data_dir=folder.parents[1])
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    loaded = tfds.load("unregistered", split=split, data_dir=folder.parents[1], read_config=in_order)
    assert [index(episode) for episode in source] == [index(episode) for episode in loaded]


def test_every_step_has_the_sources_values(folder):
    sources = pickle.loads(pickle.dumps(tfds.builder_from_directory(folder).as_data_source()))
    assert {name: len(source) for name, source in sources.items()} == {"train": 4, "eval": 1}
    for episode in sources["train"].__getitems__([-1, 0, 1]):
        steps = [toy.flatten(step) for step in episode["steps"]]
        for name, column in SOURCE[index(episode)].items():
            found = [step[name].decode() if column.dtype == object else step[name] for step in steps]
            np.testing.assert_array_equal(found, column, err_msg=name)
    with pytest.raises(IndexError):
        sources["eval"][1]


def test_the_default_data_folder_needs_no_second_copy(folder, monkeypatch):
    as_default(folder, monkeypatch)
    before = sorted(folder.parents[1].rglob("*"))
    assert len(tfds.data_source("unregistered", split="train")) == 4
    assert sorted(folder.parents[1].rglob("*")) == before


def test_a_registered_builder_has_one(real_pusht, monkeypatch):
    as_default(real_pusht, monkeypatch)
    episode = tfds.data_source("pusht", split="eval")[0]
    expected = rd.episodes(real_pusht, episodes=index(episode))[0]
    np.testing.assert_array_equal(episode["steps"][5]["observation"]["image"], expected["observation/image"][5])


def test_a_changed_byte_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    [shard] = copy.glob("*-eval.tfrecord*")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(rd.Error, match=shard.name):
        tfds.builder_from_directory(copy).as_data_source("eval")[0]


def test_a_dataset_without_our_index_is_left_to_tfds(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("robo_*"))
    with pytest.raises(NotImplementedError, match="Random access"):
        tfds.builder_from_directory(copy).as_data_source("eval")


def test_a_pytorch_dataloader_with_workers(folder):
    torch = pytest.importorskip("torch")
    source = tfds.builder_from_directory(folder).as_data_source("train")
    loader = torch.utils.data.DataLoader(
        source, None, num_workers=2, collate_fn=actions, multiprocessing_context="fork"
    )
    np.testing.assert_equal(list(loader), [actions(episode) for episode in source])


def test_grain_takes_episodes_and_windows(folder):
    grain = pytest.importorskip("grain")
    source = tfds.builder_from_directory(folder).as_data_source("train")
    [batch] = grain.MapDataset.source(source).shuffle(seed=0).map(actions).batch(4).to_iter_dataset()
    assert sorted(batch["index"]) == [0, 1, 3, 4]
    np.testing.assert_array_equal(batch["action"], [SOURCE[number]["action"][0] for number in batch["index"]])
    windows = rd.windows(folder, length=2, fields=["action"])
    found = grain.MapDataset.source(windows).batch(3).to_iter_dataset()
    loader_data.assert_same_batches(found, rd.batches(windows, 3, shuffle=None, epochs=1, drop_remainder=False))
