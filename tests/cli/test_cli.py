import json

import pytest
import tensorflow_datasets as tfds
from source_files import is_published, shard_bytes, write_rollouts

import robo_datasets as rd


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    write_rollouts(tmp_path / "source")
    return tmp_path / "source"


def test_build_list_info_and_verify(source, cli):
    assert "not built" in cli("info", "car_racing").stdout
    report = cli("build", source, "--name", "mine", "--fields", "action,observation").stdout
    assert "6 episodes, 27 steps" in report
    assert "is_terminal" in report.partition("Left out")[2]
    assert len(list(eval(report.splitlines()[-1].strip(), {"tfds": tfds}))) >= 4

    listing = {line.split()[0]: line for line in cli("list").stdout.splitlines()}
    assert "6 episodes" in listing["mine"]
    assert "72 configs" in listing["openx"]
    described = json.loads(cli("info", source.parent / "data/mine", "--json").stdout)
    assert described == rd.info("mine")
    assert (described["steps"], described["fields"]["action"]["shape"]) == (27, [3])
    assert isinstance(json.loads(cli("info", "mine", "--json", "--check").stdout)["findings"], list)
    assert "Every value and frame equals" in cli("verify", "mine", "--source", source).stdout


def test_building_again_does_nothing_or_names_the_difference(source, cli):
    folder = rd.build("car_racing", source=source, episodes=[0, 1, 2]).data_path
    before = shard_bytes(folder)
    again = ("build", "car_racing", "--source", source, "--episodes", "0:3")
    assert "nothing to do" in cli(*again).stdout
    assert "--resize was not set and is now 4x4" in cli(*again, "--resize", "4x4", status=1).stderr
    assert "--episodes was 0:3 and is now not set" in cli("build", "car_racing", status=1).stderr
    write_rollouts(source, [9])
    assert "has changed" in cli(*again, status=1).stderr
    assert shard_bytes(folder) == before
    rd.build("car_racing", source=source, name="variant")
    assert shard_bytes(folder) == before
    assert "it was built from car_racing" in cli("build", "image_memory", "--name", "variant", status=1).stderr
    rd.build("car_racing", source=source, num_shards=1, overwrite=True)
    assert len(list(folder.glob("*.tfrecord*"))) == len(list(folder.glob("robo_index*"))) == 2


def test_a_dry_run_writes_nothing(source, cli):
    shown = cli("build", source, "--name", "mine", "--dry-run").stdout
    assert all(part in shown for part in ("rollouts", "train", "eval", "about", "uint8 [8, 8, 3] png"))
    assert not (source.parent / "data").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build pushh", "Did you mean 'pusht'"),
        ("build car_racing", "needs a source"),
        ("build car_racing --source nowhere", "nowhere does not exist"),
        ("build pusht --source source", "holds no replay buffer"),
        ("build openx", "Choose one: "),
        ("build openx/druid", "Did you mean 'droid'"),
        ("build source", "Add --name"),
        ("build source --name ../up", "cannot name a dataset"),
        ("build source --name x --fields acton", "Did you mean 'action'"),
        ("build source --name x --bgr wrist", "No field 'wrist' in the cameras"),
        ("build source --name x --episodes 2,9", "No episode 9"),
        ("build source --name x --episodes a", "Cannot read 'a'"),
        ("build source --name x --resize 5", "Cannot read '5' as a size"),
        ("build source --name x --eval-fraction 1.5", "--eval-fraction is 1.5"),
        ("build source --name x --eval-split-name all", "cannot load a split"),
        ("build source --name x --num-shards 0", "--num-shards is 0"),
        ("build source --name x --imports absent", "Cannot import 'absent'"),
        ("build source --name x --data-dir source/0.npz", "Not a directory"),
        ("build source --name x --beam-pipeline-options runner=Nonesuch", "Nonesuch"),
        ("build source --name x --imports ./mine.py", "Cannot import"),
        ("build s4://a/b --name x", "Cannot open s4://"),
        ("build empty --name x", "Looked for:\n  lerobot"),
        ("info source", "--dry-run"),
        ("info car_racin", "Did you mean 'car_racing'"),
        ("verify pusht", "robo-datasets build"),
    ],
)
def test_a_mistake_gets_a_short_message(source, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(source.parent)
    (source.parent / "empty").mkdir()
    assert message in cli(*arguments.split(), status=1).stderr
    assert not is_published(source.parent)


def test_help_list_and_info_load_neither_tensorflow_nor_beam(source, run):
    rd.build("car_racing", source=source)
    script = """
import sys
from robo_datasets.cli.main import main
for arguments in (["--help"], ["build", "--help"], ["list"], ["info", "car_racing"], ["info", "pusht"]):
    main(arguments, standalone_mode=False)
assert not {"tensorflow", "apache_beam"} & set(sys.modules)
"""
    assert "27 steps" in run("python", "-c", script).stdout


@pytest.mark.parametrize("given", ["owner", "owner/repo/meta", "owner/repo/meta/info.json"])
def test_a_path_beside_a_lerobot_dataset_points_to_it(tmp_path, cli, given):
    (tmp_path / "owner/repo/meta").mkdir(parents=True)
    (tmp_path / "owner/repo/meta/info.json").write_text("{}")
    message = cli("build", tmp_path / given, "--name", "x", "--data-dir", tmp_path / "data", status=1).stderr
    assert f"own folder: {tmp_path / 'owner/repo'}." in message
