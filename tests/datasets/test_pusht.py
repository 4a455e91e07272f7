import functools
import hashlib
import http.server
import json
import shutil
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
import zarr
from source_files import is_published, pusht_arrays, shard_bytes, write_pusht, write_zarr
from toy import read_with_tfds

import robo_datasets as rd
from robo_datasets.pusht import pusht_dataset_builder

STOCK_READER = """
import json, sys
import numpy as np, tensorflow_datasets as tfds, zarr
data_dir, source = sys.argv[1:]
root = zarr.open_group(source, mode="r")
bounds = [0, *root["meta/episode_ends"][:]]
seen = {}
for split in ("train", "eval"):
    for episode in tfds.load("pusht", split=split, data_dir=data_dir, shuffle_files=True):
        index = int(episode["episode_metadata"]["episode_index"])
        rows = slice(bounds[index], bounds[index + 1])
        steps = episode["steps"].batch(1000).get_single_element()
        for field, array in dict(image="img", state="state", keypoint="keypoint", n_contacts="n_contacts").items():
            assert np.array_equal(steps["observation"][field], root["data"][array][rows]), (index, field)
        assert np.array_equal(steps["action"], root["data/action"][rows])
        seen.setdefault(split, []).append([index, len(steps["action"])])
seen["tenth"] = sum(1 for _ in tfds.load("pusht", split="train[:10%]", data_dir=data_dir))
assert "robo_datasets" not in sys.modules
print(json.dumps(seen))
"""


def test_stock_tfds_reads_all_of_the_real_pusht(real_pusht, real_data_dir, recordings, run):
    source = recordings / "zarr/pusht/pusht_cchi_v7_replay.zarr"
    seen = json.loads(run("python", "-c", STOCK_READER, real_data_dir, source).stdout)
    assert sorted(index for index, _ in seen["eval"]) == [18, 90, 134, 157]
    assert sorted(index for index, _ in seen["train"] + seen["eval"]) == list(range(206))
    assert sum(steps for _, steps in seen["train"] + seen["eval"]) == 25_650
    assert seen["tenth"] == 20


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_every_field_equals_the_source(tmp_path, dtype):
    arrays = pusht_arrays(13, dtype=dtype)
    write_zarr(tmp_path / "démo 1" / "x.zarr", arrays, [5, 1, 7])
    (tmp_path / "démo 1" / "x.zarr" / "data" / ".DS_Store").write_bytes(b"\0")
    builder = rd.build("pusht", source=tmp_path / "démo 1", data_dir=tmp_path / "data")
    assert builder.info.features["steps"]["observation"]["image"].shape == (8, 8, 3)
    assert {name: split.num_examples for name, split in builder.info.splits.items()} == {"train": 2, "eval": 1}
    for record, (start, stop) in zip(read_with_tfds(builder.data_dir), [(0, 5), (5, 6), (6, 13)], strict=True):
        action = arrays["action"][start:stop]
        np.testing.assert_array_equal(record["observation/image"], arrays["img"][start:stop])
        np.testing.assert_array_equal(record["observation/agent_pos"], arrays["state"][start:stop, :2])
        np.testing.assert_array_equal(record["action"], action)
        np.testing.assert_array_equal(record["daction"], np.vstack([action[1:] - action[:-1], [[0, 0]]]))
        assert record["is_first"].nonzero()[0].tolist() == [0]
        assert record["is_last"].nonzero()[0].tolist() == [stop - start - 1]


def test_a_zip_gives_the_same_shards_as_its_folder(tmp_path):
    write_pusht(tmp_path / "tree" / "pusht" / "x.zarr")
    archive = shutil.make_archive(tmp_path / "pusht", "zip", tmp_path / "tree")
    rd.build("pusht", source=tmp_path / "tree", data_dir=tmp_path / "a")
    rd.build("pusht", source=archive, data_dir=tmp_path / "b")
    assert shard_bytes(tmp_path / "a/pusht/1.0.0") == shard_bytes(tmp_path / "b/pusht/1.0.0") != {}


def test_one_episode_is_all_train(tmp_path):
    write_pusht(tmp_path / "x.zarr", [3])
    assert list(rd.build("pusht", source=tmp_path / "x.zarr", data_dir=tmp_path / "data").info.splits) == ["train"]


def test_derived_fields_can_be_chosen_alone(tmp_path):
    arrays = write_pusht(tmp_path / "x.zarr", [3])
    (tmp_path / "x.zarr/data/img/0.0.0.0").unlink()
    builder = rd.build("pusht", source=tmp_path, data_dir=tmp_path / "data", fields="daction,observation/agent_pos")
    [record] = read_with_tfds(builder.data_dir)
    assert {name for name in record if "metadata" not in name} == {
        "daction",
        "observation/agent_pos",
        "is_first",
        "is_last",
    }
    np.testing.assert_array_equal(record["observation/agent_pos"], arrays["state"][:, :2])


@pytest.mark.parametrize("value", [256, -1, 0.5, np.nan])
def test_pixels_out_of_range_are_refused(tmp_path, value):
    write_pusht(tmp_path / "x.zarr")
    zarr.open_array(tmp_path / "x.zarr/data/img")[8, 1, 1, 1] = value
    with pytest.raises(rd.Error, match=r"episode_2.*x\.zarr.*frame 2 .*out of range"):
        rd.build("pusht", source=tmp_path / "x.zarr", data_dir=tmp_path / "data")
    assert not is_published(tmp_path)


def test_another_replay_buffer_is_not_taken_for_pusht(tmp_path):
    write_zarr(tmp_path / "x.zarr", pusht_arrays(4) | {"action": np.ones((4, 7), np.float32)}, [4])
    with pytest.raises(rd.Error, match=r"'action' is float32 \[7\] but pusht declares the shape \[2\]"):
        rd.build("pusht", source=tmp_path / "x.zarr", data_dir=tmp_path / "data")


@pytest.fixture
def served_zip(tmp_path, monkeypatch):
    """Serves a tiny PushT on loopback in place of the official one, and registers its checksum."""
    arrays = write_pusht(tmp_path / "tree" / "pusht" / "x.zarr")
    shutil.make_archive(tmp_path / "pusht", "zip", tmp_path / "tree")
    content = (tmp_path / "pusht.zip").read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/pusht.zip"
        known = tfds.download.checksums.UrlInfo(len(content), hashlib.sha256(content).hexdigest(), "pusht.zip")
        monkeypatch.setattr(pusht_dataset_builder, "URL", url)
        monkeypatch.setattr(pusht_dataset_builder.Builder, "url_infos", {url: known})
        yield arrays
        server.shutdown()


def test_with_no_source_the_zip_is_downloaded(tmp_path, served_zip):
    episodes = tfds.load("pusht", split="all", data_dir=tmp_path / "data")
    assert sum(len(episode["steps"]) for episode in episodes) == 13
    np.testing.assert_array_equal(read_with_tfds(tmp_path / "data/pusht/1.0.0")[0]["action"], served_zip["action"][:5])


def test_a_download_with_the_wrong_checksum_is_refused(tmp_path, served_zip):
    with (tmp_path / "pusht.zip").open("ab") as file:
        file.write(b"!")
    with pytest.raises(rd.Error, match="wrong checksum"):
        rd.build("pusht", data_dir=tmp_path / "data")
    assert not is_published(tmp_path)


def test_a_dry_run_downloads_nothing(tmp_path, served_zip):
    with pytest.raises(rd.Error, match="source="):
        rd.build("pusht", data_dir=tmp_path / "data", dry_run=True)
    assert not (tmp_path / "data").exists()


def test_the_official_url_has_a_registered_checksum():
    assert pusht_dataset_builder.Builder.url_infos[pusht_dataset_builder.URL].size == 30_988_725
