import dataclasses
import json

import pytest
import tensorflow_datasets as tfds
import toy

import robo_datasets as rd
from robo_datasets import registry


@dataclasses.dataclass(eq=False)
class Rig(tfds.core.BuilderConfig):
    def summary(self):
        return {"robot": f"arm {self.name[-1]}", "rate": "10 Hz"}


@pytest.fixture
def rigs(monkeypatch):
    class Rigs(rd.Builder, skip_registration=True):
        VERSION = "1.0.0"
        CONVENTIONS = {"action_kind": "delta", "action_unit": "m, rad"}
        BUILDER_CONFIGS = [
            *(Rig(name=f"rig_{number}") for number in range(9)),
            tfds.core.BuilderConfig(name="old", description="From last year.\nLonger words."),
        ]

        def list_episodes(self, source):
            return [rd.EpisodeRef("only", (), split="train", fingerprint="")]

        def read_episode(self, episode):
            return toy.episode(3)

    monkeypatch.setitem(registry._registered()._DATASET_REGISTRY, "rigs", Rigs)
    return Rigs


def test_many_configs_take_one_line_of_list_and_a_table_in_info(cli, rigs, tmp_path):
    rd.build("rigs/rig_2", data_dir=tmp_path, workers=1)
    listing = [line.split() for line in cli("list", "--data-dir", tmp_path).stdout.splitlines() if "  rigs" in line]
    assert [words[:3] for words in listing] == [["rigs", "10", "configs:"], ["rigs/rig_2", "1.0.0:", "1"]]
    table = cli("info", "rigs", "--data-dir", tmp_path).stdout.splitlines()
    assert [table[row] for row in (1, 2, 4, 11)] == [
        "  config  built  robot  rate   description",
        "  rig_0          arm 0  10 Hz",
        "  rig_2   yes    arm 2  10 Hz",
        "  old                          From last year.",
    ]
    described = json.loads(cli("info", "rigs", "--json", "--data-dir", tmp_path).stdout)
    assert described["configs"]["rig_2"] == {"built": True, "robot": "arm 2", "rate": "10 Hz"}


def test_conventions_show_before_and_after_a_build(cli, rigs, tmp_path):
    rd.build("rigs/rig_2", data_dir=tmp_path, workers=1)
    for name in ("rigs/rig_1", "rigs/rig_2"):
        assert rd.info(name, data_dir=tmp_path)["conventions"] == rigs.CONVENTIONS
        text = cli("info", name, "--data-dir", tmp_path).stdout
        assert text.count("Conventions\n  action_kind  delta\n  action_unit  m, rad") == 1


def test_a_default_config_is_described_above_the_table(cli, rigs, tmp_path):
    rigs.DEFAULT_BUILDER_CONFIG_NAME = "rig_1"
    described = rd.info("rigs", data_dir=tmp_path)
    assert (described["name"], len(described["configs"])) == ("rigs/rig_1", 10)
    assert "rigs has 10 configs" in cli("info", "rigs", "--data-dir", tmp_path).stdout


def test_built_datasets_are_described_where_nothing_can_be_built(run, tmp_path):
    toy.build(tmp_path, [toy.episode(3)])
    script = """
import sys
sys.modules["robo_datasets.building"] = None
from robo_datasets.cli.main import main
for arguments in (["list"], ["info", "toy", "--check"]):
    main(arguments, standalone_mode=False)
main(["info", "pusht"])
"""
    result = run("python", "-c", script, env={"TFDS_DATA_DIR": str(tmp_path)}, status=1)
    assert result.stdout.splitlines()[1].startswith("  toy  1.0.0: 1 episode, 3 steps")
    assert "Findings\n  none" in result.stdout
    assert "No built dataset 'pusht'" in result.stderr
