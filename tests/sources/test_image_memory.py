import tracemalloc

import h5py
import numpy as np
import pytest
import tensorflow_datasets as tfds
from imported import Built

import robo_datasets as rd
from robo_datasets import files
from robo_datasets.sources.image_memory import ImageMemoryReader


def write(file, filled, slots, *, steps=3, size=(4, 6), seed=0):
    """Writes as DVD does: the arrays are allocated whole, then filled an episode at a time."""
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 256, (filled, steps + 1, *size, 3), dtype=np.uint8)
    actions = rng.uniform(-1, 1, (filled, steps, 5)).astype(np.float32)
    file.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(file, "w") as root:
        for name in ("states", "next_states"):
            root.create_dataset(f"sim/{name}", (slots, steps, 3, *size), "f")
        root.create_dataset("sim/actions", (slots, steps, 5), "f")
        for slot in range(filled):
            scaled = frames[slot].transpose(0, 3, 1, 2) / 255
            root["sim/states"][slot], root["sim/next_states"][slot] = scaled[:-1], scaled[1:]
            root["sim/actions"][slot] = actions[slot]
    return list(zip(frames[:, :-1], actions, strict=True))


def build(tmp_path, **options):
    return Built(tmp_path / "source", tmp_path / "data", dataset="image_memory", **options)


def test_files_build_in_numeric_order_split_within_each_and_without_unfilled_episodes(tmp_path):
    folder = tmp_path / "source"
    expected = write(folder / "2mem.hdf5", 5, 5) + write(folder / "10mem.hdf5", 3, 5, seed=1)
    write(folder / "11mem.hdf5", 0, 5)
    (folder / "._2mem.hdf5").write_bytes(b"resource fork")

    built = build(tmp_path)

    assert [name for name, split in built.splits.items() if split == "eval"] == ["2mem/4", "10mem/2"]
    for episode, (frames, actions) in zip(built.episodes(), expected, strict=True):
        np.testing.assert_array_equal(episode["observation/image"], frames, strict=True)
        np.testing.assert_array_equal(episode["action"], actions, strict=True)
        assert episode["frame_number"].tolist() == [0, 1, 2]
    assert set(built.dataset.fields) == {"observation/image", "action", "frame_number", "is_first", "is_last"}
    assert "7 unfilled episodes: 2 in 10mem, 5 in 11mem" in built.report
    assert "sim/next_states" in built.report


def test_the_spec_shows_before_any_build(tmp_path):
    builder = tfds.builder("image_memory", data_dir=tmp_path)
    assert builder.info.features["steps"]["observation"]["image"].shape == (120, 180, 3)
    assert "Finn" in builder.info.citation


@pytest.mark.parametrize("precision", [np.float32, np.float16])
def test_every_level_of_a_byte_comes_back(tmp_path, precision):
    write(tmp_path / "source/0mem.hdf5", 2, 2, steps=1, size=(16, 16))
    levels = np.arange(256).reshape(16, 16)
    with h5py.File(tmp_path / "source/0mem.hdf5", "a") as root:
        root["sim/states"][0] = (levels / 255).astype(precision)
    built = build(tmp_path)
    np.testing.assert_array_equal(built.dataset.read(0, "observation/image")[0, ..., 1], levels)
    assert "lossy" not in built.report


def test_pixels_between_levels_are_reported_as_lossy(tmp_path):
    write(tmp_path / "source/0mem.hdf5", 2, 2)
    with h5py.File(tmp_path / "source/0mem.hdf5", "a") as root:
        root["sim/states"][0] = 10.4 / 255
    built = build(tmp_path)
    assert (built.dataset.read(0, "observation/image") == 10).all()
    assert "lossy: observation/image: pixels lay between" in built.report


@pytest.mark.parametrize("value", [1.01, 255, -0.1, np.nan])
def test_pixels_out_of_range_name_the_episode_and_can_be_skipped(tmp_path, value):
    write(tmp_path / "source/0mem.hdf5", 3, 3)
    with h5py.File(tmp_path / "source/0mem.hdf5", "a") as root:
        root["sim/states"][1, 2, 0, 0, 0] = value
    with pytest.raises(rd.Error, match=r"(?s)0mem/1.*0mem.hdf5.*out of the range 0 to 1"):
        build(tmp_path)
    assert list(build(tmp_path, skip_bad=True).splits) == ["0mem/0", "0mem/2"]


def test_an_episode_that_starts_black_and_never_moves_is_not_taken_for_unfilled(tmp_path):
    write(tmp_path / "source/0mem.hdf5", 2, 4)
    with h5py.File(tmp_path / "source/0mem.hdf5", "a") as root:
        root["sim/states"][3, 2, 0, 0, 0] = 1
    assert list(build(tmp_path).splits) == ["0mem/0", "0mem/1", "0mem/3"]


def test_the_low_dimensional_sibling_is_named_and_passed_over(tmp_path):
    (tmp_path / "source/memory").mkdir(parents=True)
    with h5py.File(tmp_path / "source/memory/0mem.hdf5", "w") as root:
        root["sim/states"], root["sim/actions"] = np.ones((2, 3, 24)), np.ones((2, 3, 5))
    with pytest.raises(rd.Error, match="low-dimensional"):
        build(tmp_path)
    write(tmp_path / "source/img_memory/0mem.hdf5", 2, 2)
    built = Built(tmp_path / "source", tmp_path / "data")
    assert list(built.splits) == ["img_memory/0mem/0", "img_memory/0mem/1"]
    assert "low-dimensional buffer: memory/0mem" in built.report


def test_a_folder_with_nothing_filled_says_so(tmp_path):
    write(tmp_path / "source/0mem.hdf5", 0, 4)
    with pytest.raises(rd.Error, match="no episodes.*4 unfilled"):
        build(tmp_path)


def test_actions_of_another_length_are_refused(tmp_path):
    write(tmp_path / "source/0mem.hdf5", 2, 2)
    with h5py.File(tmp_path / "source/0mem.hdf5", "a") as root:
        del root["sim/actions"]
        root["sim/actions"] = np.ones((2, 4, 5))
    with pytest.raises(rd.Error, match=r"0mem.hdf5: sim/actions is float64 \[2, 4, 5\].*2 episodes of 3 steps"):
        build(tmp_path)


def test_a_large_array_is_never_held_whole(tmp_path):
    write(tmp_path / "0mem.hdf5", 1, 12, steps=60, size=(120, 180))  # 187 MB, nearly all of it a hole in the file.
    reader = ImageMemoryReader()
    tracemalloc.start()
    [episode] = reader.list_episodes(files.path(tmp_path))
    count = sum(1 for _ in reader.read_episode(episode)["observation/image"].values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 60
    assert peak < 15 << 20
