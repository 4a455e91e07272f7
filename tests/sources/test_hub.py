"""hf:// sources, through the real client against a server of our own."""

import contextlib
import gc
import os
import pickle
import re
import time
import types
from pathlib import Path

import fake_hub
import lerobot_files as lr
import pytest
import toy
from huggingface_hub import file_download
from huggingface_hub.utils import _http

import robo_datasets as rd
from robo_datasets import files
from robo_datasets.errors import SetupError
from robo_datasets.sources.io import hub as hub_module
from robo_datasets.sources.lerobot.reader import LeRobotReader
from robo_datasets.sources.reader import ReadOptions

URL = "hf://datasets/lab/arm"
LENGTHS = (5, 3, 4, 2)
ROWS = "data/chunk-000/episode_000001.parquet"
VIDEO = f"videos/chunk-000/{lr.CAMERA}/episode_000001.mp4"


@pytest.fixture
def hub(tmp_path):
    with fake_hub.serving(tmp_path / "hf") as hub:
        hub.source = lr.write(tmp_path / "source", LENGTHS)
        hub.commit = hub.publish("lab/arm", hub.source)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, which are recorded instead of taken."""
    waits = []
    for module in (_http, file_download, hub_module):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(**vars(time) | {"sleep": waits.append}))
    return waits


def built(tmp_path, url=URL, **options):
    return toy.read_with_tfds(lr.build(url, tmp_path / "built", **options))


def downloads_on_disk():
    """Counts fetched files that are still open, and so still take room."""
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(descriptor))
    return sum("robo_datasets-hub-" in target and target.endswith("(deleted)") for target in targets)


def test_only_the_chosen_episodes_are_fetched_and_their_size_is_said(hub, tmp_path, capsys):
    lr.check(built(tmp_path, episodes="1"), {1: 3})
    assert hub.episode_downloads() == {ROWS: 1, VIDEO: 1}
    size = sum((hub.source / path).stat().st_size for path in (ROWS, VIDEO))
    said = re.search(rf"To fetch: ([\d.]+) kB in 2 files from {URL}@{hub.commit}", capsys.readouterr().err, re.I)
    assert float(said[1]) == pytest.approx(size / 1000, abs=0.5)
    assert not list((tmp_path / "hf").rglob("*.mp4"))


def test_a_camera_that_is_left_out_is_not_fetched(hub, tmp_path):
    built(tmp_path, fields="action")
    assert [path[-7:] for path in hub.episode_downloads()] == ["parquet"] * 4


def test_the_size_of_a_large_download_is_estimated_from_a_sample(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_SIZED_FILES", 4)
    reader = LeRobotReader(files.path(URL), ReadOptions())
    said = re.match(r"To fetch: about ([\d.]+) kB in 8 files", reader.announce(reader.list_episodes()), re.I)
    size = sum(file.stat().st_size for file in hub.source.rglob("episode_*"))
    assert float(said[1]) == pytest.approx(size / 1000, rel=0.2)
    assert not hub.episode_downloads()


def test_threads_share_one_download_of_a_shared_file(hub, tmp_path):
    hub.publish("lab/arm", lr.write(tmp_path / "v3", LENGTHS, version="v3.0"))
    lr.check(built(tmp_path, workers=2, num_shards=2), LENGTHS)
    assert list(hub.episode_downloads().values()) == [1, 1]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_files_are_deleted_once_passed(hub, tmp_path):
    hub.publish("lab/arm", lr.write(tmp_path / "long", [2] * 12))
    gc.collect()
    before, held = downloads_on_disk(), []
    hub.on_download = lambda path: held.append(downloads_on_disk() - before)
    lr.check(built(tmp_path), [2] * 12)
    assert 1 <= max(held) <= 4  # One episode's files for the driver and one for the worker.


def test_a_push_during_the_build_does_not_reach_a_worker(hub, tmp_path):
    reader = LeRobotReader(files.path(URL), ReadOptions())
    episodes = reader.list_episodes()
    reader.read_episode(episodes[0])
    lr.write_video(lr.video_file(hub.source, 1), [7, 7, 7])
    hub.publish("lab/arm", hub.source)
    frames = pickle.loads(pickle.dumps(reader)).read_episode(episodes[1])["observation/top"].values
    assert lr.numbers(list(frames)) == lr.expected(1, 3)
    assert LeRobotReader(files.path(URL), ReadOptions()).list_episodes()[1].fingerprint != episodes[1].fingerprint


@pytest.mark.parametrize("revision", ["v3.0", "refs/pr/1"])
def test_a_revision_can_be_named(hub, tmp_path, revision):
    commit = hub.publish("lab/arm", lr.write(tmp_path / "other", [2], version="v3.0"), branch=revision)
    lr.check(built(tmp_path, f"{URL}@{revision}"), [2])
    assert commit in str(rd.info("mine", data_dir=tmp_path / "built"))


def test_a_missing_file_is_one_bad_episode(hub, tmp_path):
    (hub.source / VIDEO).unlink()
    hub.publish("lab/arm", hub.source)
    with pytest.raises(rd.Error, match="episode_000001.mp4 is not on the hub.*--skip-bad"):
        built(tmp_path)
    lr.check(built(tmp_path, skip_bad=True), {0: 5, 2: 4, 3: 2})


@pytest.mark.parametrize(
    ("request_", "faults", "longest_wait"),
    [
        (("HEAD", "meta/info.json"), [429], 18),
        (("GET", "meta"), [429], 18),
        (("POST", ""), [429], 2),
        (("HEAD", VIDEO), [429, 429], 18),
        (("GET", VIDEO), [429], 18),
        (("GET", VIDEO), [503, 500], 10),
        (("GET", ROWS), ["cut", "cut"], 1),
    ],
)
def test_a_rate_limit_or_broken_transfer_is_waited_out(hub, tmp_path, waits, request_, faults, longest_wait):
    hub.faults[request_] = list(faults)
    lr.check(built(tmp_path), LENGTHS)
    assert not hub.faults[request_]
    assert max(waits) == longest_wait


@pytest.mark.parametrize(
    ("method", "fault"), [("HEAD", 429), ("HEAD", 503), ("GET", 503), ("GET", "cut"), ("GET", 403)]
)
def test_a_lasting_network_fault_is_never_skipped(hub, tmp_path, waits, method, fault):
    hub.faults[method, VIDEO] = [fault] * 200
    with pytest.raises(SetupError, match="Cannot fetch .*episode_000001.mp4"):
        built(tmp_path, skip_bad=True)
    hub.faults.clear()
    lr.check(built(tmp_path, skip_bad=True), LENGTHS)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/lab/leg", "does not exist, or is private or gated"),
        (f"{URL}@nope", "no such revision"),
        ("hf://lab/arm", "Write hf://datasets/OWNER/REPO"),
        ("hf://datasets/lab/empty", "not a LeRobot dataset"),
    ],
)
def test_a_wrong_address_is_explained(hub, tmp_path, cli, url, message):
    hub.publish("lab/empty", hub.source / "data")
    assert message in cli("build", url, "--name", "mine", "--data-dir", tmp_path / "built", status=1).output


def test_a_hub_that_is_down_is_explained(hub, tmp_path, waits):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match="Cannot fetch .*Check the connection"):
        built(tmp_path)
