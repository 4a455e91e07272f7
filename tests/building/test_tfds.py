"""Our builders as TFDS's own command and functions use them."""

import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from source_files import is_published, shard_bytes, write_pusht, write_rollouts

import robo_datasets as rd

CHECKOUT = Path(__file__).parents[2]


def test_tfds_build_by_folder_with_its_own_flags(tmp_path, run):
    write_pusht(tmp_path / "source/x.zarr", [2, 3, 4, 5])
    command = ["build", "robo_datasets/pusht", "--manual_dir", tmp_path / "source", "--data_dir", tmp_path / "data"]
    processes = "--beam_pipeline_options=direct_running_mode=multi_processing,direct_num_workers=2"
    assert "2 episodes" in run("tfds", *command, "--max_examples_per_split=1", processes, cwd=CHECKOUT).stdout

    refused = run("tfds", *command, cwd=CHECKOUT, status=1).stderr
    assert "--max-examples-per-split was 1" in refused
    assert "Traceback" not in refused

    run("tfds", "build", "pusht", "--imports=robo_datasets", *command[2:], "--overwrite", cwd=tmp_path)
    rd.build("pusht", source=tmp_path / "source", data_dir=tmp_path / "ours")
    assert shard_bytes(tmp_path / "data/pusht/1.0.0") == shard_bytes(tmp_path / "ours/pusht/1.0.0")


@pytest.mark.parametrize("first", ["", "import robo_datasets; tfds.builder_cls('pusht')"])
def test_a_builder_imports_by_folder_before_or_after_the_package(run, first):
    script = f"""
import sys, tensorflow_datasets as tfds
{first}
with tfds.core.utils.add_sys_path("robo_datasets"):
    by_folder = tfds.core.community.builder_cls_from_module("pusht.pusht_dataset_builder")
assert by_folder.name == tfds.builder_cls("pusht").name == "pusht"
assert not {{"tensorflow", "apache_beam"}} & set(sys.modules)
"""
    run("python", "-c", script, cwd=CHECKOUT)


def test_no_module_of_ours_shadows_another_when_tfds_puts_the_package_on_the_path():
    import importlib.util

    names = {path.stem for path in (CHECKOUT / "robo_datasets").iterdir() if not path.name.startswith(("_", "py."))}
    assert not {name for name in names if getattr(importlib.util.find_spec(name), "origin", None)}
    assert not names & set(rd.__all__)


@pytest.mark.parametrize("name", ["pusht", "image_memory", "car_racing", "openx/droid"])
def test_a_registered_builder_shows_its_spec_before_any_build(tmp_path, name):
    info = tfds.builder(name, data_dir=tmp_path).info
    assert {"observation", "action", "is_first", "is_last"} <= set(info.features["steps"].keys())
    assert info.features["steps"]["action"].doc.desc
    assert info.citation.startswith("@")
    assert info.redistribution_info.license
    assert not any(tmp_path.iterdir())


def test_download_and_prepare_then_load(tmp_path):
    episodes = write_rollouts(tmp_path / "source")
    (tmp_path / "data/car_racing/1.0.0").mkdir(parents=True)  # Stock TFDS would take this for a finished dataset.
    builder = tfds.builder("car_racing", data_dir=tmp_path / "data")
    assert builder.info.features["steps"]["observation"]["image"].shape == (64, 64, 3)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=tmp_path / "source"))
    for ready in (builder, pickle.loads(pickle.dumps(builder))):
        assert ready.info.features["steps"]["observation"]["image"].shape == (8, 8, 3)
        assert len(list(ready.as_dataset(split="train+eval"))) == 6
    builder.download_and_prepare()  # With nothing to compare with, what is built stands.
    for episode in tfds.load("car_racing", split="all", data_dir=tmp_path / "data"):
        expected = episodes[int(episode["episode_metadata"]["episode_index"])]["reward"]
        np.testing.assert_array_equal([step["reward"] for step in episode["steps"]], expected)


def test_loading_what_is_not_built_says_how_to_give_a_source(tmp_path):
    with pytest.raises(rd.Error, match="--manual_dir"):
        tfds.load("car_racing", data_dir=tmp_path)
    assert not is_published(tmp_path)


@pytest.mark.parametrize("name", ["bridge", "robomimic_ph", "openx"])
def test_a_name_that_is_taken_is_refused(tmp_path, name):
    write_rollouts(tmp_path / "source", [2])
    with pytest.raises(rd.Error, match="another name"):
        rd.build(tmp_path / "source", name=name, data_dir=tmp_path)
    with pytest.raises(rd.Error, match="is taken"):
        type(rd.Builder)("Mine", (rd.Builder,), {"name": name, "__module__": __name__})


def test_the_private_names_that_we_rely_on():
    from etils.epath import gpath
    from tensorflow_datasets.core import registered
    from tensorflow_datasets.core.utils import gcs_utils

    builder = tfds.core.dataset_builder.FileReaderBuilder
    assert list(inspect.signature(builder._make_download_manager).parameters)[1:] == ["download_dir", "download_config"]
    assert builder.__abstractmethods__ == {"_info", "_download_and_prepare"}
    assert builder._example_specs.attrname == "_example_specs"
    registered._import_legacy_builders()
    assert "bridge" in registered._DATASET_REGISTRY
    assert any(isinstance(p, registered.SourceDirDatasetBuilderProvider) for p in registered._DATASET_PROVIDER_REGISTRY)
    assert callable(gpath._is_tf_installed.cache_clear)
    assert gcs_utils._is_gcs_disabled  # Otherwise making a builder would ask a bucket for its info.
