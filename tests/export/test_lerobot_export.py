import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import toy

import robo_datasets as rd
from robo_datasets.export.lerobot import export
from robo_datasets.export.lerobot import folder as layout

LENGTHS = (5, 1, 4, 7)
VERSIONS = pytest.mark.parametrize("version", ["3.0", "2.1"])


def episode(number):
    steps, rng = LENGTHS[number], np.random.default_rng(number)
    return toy.episode(steps, seed=number, size=(17, 23)) | {
        "observation/state": rd.Column(rng.normal(size=(steps, 3)).astype(np.float32), names=["x", "y", "z"]),
        "observation/mono": rng.integers(0, 256, (steps, 16, 16, 1), dtype=np.uint8),
        "observation/image_points": rng.normal(size=(steps, 4, 2)).astype(np.float32),
        "observation/depth": rd.Column(rng.integers(0, 60_000, (steps, 8, 9, 1), dtype=np.uint16), doc="Depth in mm."),
        "observation/mode": ["fast"] * steps,
        "language_instruction": ["lift the cup"] * (steps - 1) + [f"pose {number % 2} à côté"],
        "timestamp": np.arange(steps, dtype=np.float32) ** 2,
        "reward": rng.normal(size=steps).astype(np.float32),
        "is_terminal": np.arange(steps) == steps - 1,
        "episode_metadata/success": number > 1,
    }


def column(name, numbers=range(4)):
    found = [episode(number)[name] for number in numbers]
    return np.concatenate([each.values if isinstance(each, rd.Column) else each for each in found])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    splits = ["train", "eval", "train", "train"]
    return toy.build(tmp_path_factory.mktemp("lerobot"), list(map(episode, range(4))), splits=splits, rate_hz=30)


def info(root):
    return json.loads((root / "meta/info.json").read_text())


@VERSIONS
def test_every_step_is_equal_across_files_and_pieces(built, cli, tmp_path, read_lerobot, monkeypatch, version):
    monkeypatch.setattr(export, "_PIECE_BYTES", 4000)
    for name, value in {"DATA_FILE_MB": 0.04, "VIDEO_FILE_MB": 0.007, "CHUNK_FILES": 2, "_HELD_EPISODES": 3}.items():
        monkeypatch.setattr(layout, name, value)
    cli("export", "lerobot", built, "-o", tmp_path / "my données", "--version", version)
    videos = list(tmp_path.glob("*/videos/**/observation.images.image/**/*.mp4"))
    assert len(videos) in ((2, 3) if version == "3.0" else (4,))
    found = read_lerobot(tmp_path / "my données")
    keys = {
        **{key: key.replace(".", "/") for key in ("action", "observation.state", "observation.image_points")},
        "observation.images.image": "observation/image",
        "text.observation.mode": "observation/mode",
        "task": "language_instruction",
        "source_timestamp": "timestamp",
        "next.reward": "reward",
        "is_terminal": "is_terminal",
    }
    for key, name in keys.items():
        np.testing.assert_array_equal(found[key], column(name), err_msg=key)
    np.testing.assert_array_equal(found["observation.images.mono"], column("observation/mono").repeat(3, axis=3))
    assert found["episode_index"].tolist() == np.repeat(range(4), LENGTHS).tolist()
    assert found["index"].tolist() == list(range(17))
    assert found["frame_index"].tolist() == [step for length in LENGTHS for step in range(length)]


@VERSIONS
def test_building_it_back_gives_the_same_dataset(built, cli, tmp_path, version):
    cli("export", "lerobot", built, "-o", tmp_path / "out", "--version", version)
    folder = rd.build(tmp_path / "out", name="again", data_dir=tmp_path, workers=1).data_dir
    again, [held_out] = rd.episodes(folder), rd.episodes(folder, "eval").metadata
    assert (held_out["source_episode_id"], held_out["success"]) == ("episode_1", False)
    assert info(tmp_path / "out")["features"]["observation.images.depth"]["info"]["depth_unit"] == "mm"
    for before, after in zip(rd.episodes(built), again, strict=True):
        for name in before.keys() - {"timestamp", "observation/mode", "observation/mono"}:
            np.testing.assert_array_equal(after[name], before[name], strict=True, err_msg=name)


def test_names_rate_and_statistics(built, cli, tmp_path):
    cli("export", "lerobot", built, "-o", tmp_path)
    assert (info(tmp_path)["fps"], info(tmp_path)["features"]["observation.state"]["names"]) == (30, ["x", "y", "z"])
    stats = json.loads((tmp_path / "meta/stats.json").read_text())
    entry = pq.read_table(tmp_path / "meta/episodes/chunk-000/file-000.parquet").to_pylist()[2]
    measures = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}
    for percent in (1, 10, 50, 90, 99):
        measures[f"q{percent:02}"] = lambda values, axis, percent=percent: np.percentile(values, percent, axis=axis)
    for name, measure in measures.items():
        np.testing.assert_allclose(stats["action"][name], measure(column("action").astype(float), axis=0))
        np.testing.assert_allclose(entry[f"stats/action/{name}"], measure(column("action", [2]).astype(float), axis=0))
        pixels = measure(column("observation/image", [2]) / 255, axis=(0, 1, 2)).reshape(3, 1, 1)
        np.testing.assert_allclose(entry[f"stats/observation.images.image/{name}"], pixels)
    assert stats["action"]["count"] == stats["observation.images.image"]["count"] == [17]


def test_a_selection_is_numbered_again_and_keeps_its_splits(built, cli, tmp_path):
    assert "not runs of episodes" in cli("export", "lerobot", built, "-o", tmp_path / "all").output
    cli("export", "lerobot", built, "-o", tmp_path / "some", "--episodes", "1,3", "--version", "2.1")
    assert info(tmp_path / "some")["splits"] == {"eval": "0:1", "train": "1:2"}
    entries = map(json.loads, (tmp_path / "some/meta/episodes.jsonl").read_text().splitlines())
    keys = ("episode_index", "source_episode_index", "source_episode_id", "split", "success")
    assert [[entry[key] for key in keys] for entry in entries] == [
        [0, 1, "episode_1", "eval", False],
        [1, 3, "episode_3", "train", True],
    ]


@pytest.mark.parametrize(("size", "rate_hz"), [((130, 140), 29.97), ((131, 137), 18.5137)])
def test_each_lossy_frame_is_its_own_at_a_fractional_rate(cli, tmp_path, read_lerobot, size, rate_hz):
    levels = np.arange(30, dtype=np.uint8)[:, None] * np.uint8([8, 7, 6])
    frames = np.broadcast_to(levels[:, None, None], (30, *size, 3))
    episodes = [{"observation/top": part} for part in (frames[:11], frames[11:])]
    built = toy.build(tmp_path, episodes, rate_hz=rate_hz, image_format="jpeg")
    output = cli("export", "lerobot", built, "-o", tmp_path / "out").output
    assert "top: 2 episodes encoded as H.264, which loses a little" in output and "no instruction" in output
    found = read_lerobot(tmp_path / "out")
    np.testing.assert_allclose(found["observation.images.top"], frames.astype(int), atol=3)
    assert set(found["task"]) == {""} and info(tmp_path / "out")["fps"] == rate_hz


def test_files_that_are_there_stay_and_a_failure_leaves_nothing(built, cli, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already holds notes.txt" in cli("export", "lerobot", built, "-o", tmp_path, status=1).stderr
    assert "it is a file" in cli("export", "lerobot", built, "-o", tmp_path / "notes.txt", status=1).stderr

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(layout.Folder, "finish", fill_the_disk)
    assert "No space left" in cli("export", "lerobot", built, "-o", tmp_path / "out", status=1).stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]
