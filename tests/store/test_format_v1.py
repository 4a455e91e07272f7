"""format_v1 was built from `episodes()` in format version 1. It must never be built again, and always open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from toy import read_with_tfds

import robo_datasets as rd

DATA_DIR = Path(__file__).with_name("format_v1")


def episodes():
    """One of each kind of field. The first episode spans records, and its wide fields span blocks."""
    for number, steps in enumerate([7, 1, 2]):
        count = np.arange(steps) + 10 * number
        yield {
            "observation/image": (count[:, None] * 3 + np.arange(48)).astype(np.uint8).reshape(-1, 4, 4, 3),
            "observation/depth": (count[:, None] + [0, 255, 256, 65000]).astype(np.uint16).reshape(-1, 2, 2, 1),
            "observation/contacts": (count[:, None] + np.arange(1500)) % 7 == 0,
            "action": (count[:, None] * [0.5, -0.25]).astype(np.float32),
            "tick": (count - 3) * 10**10,
            "language_instruction": np.array([f"étape {step}" for step in count], object),
        }


def test_our_loader_reads_every_value():
    stored = rd.episodes("toy", split="all", data_dir=DATA_DIR)
    for found, expected in zip(stored, episodes(), strict=True):
        for name, values in expected.items():
            np.testing.assert_array_equal(found[name], values, strict=True)
    assert stored.metadata[2]["episode_id"] == "episode_2"
    assert rd.episodes("toy", split="eval", data_dir=DATA_DIR).lengths.tolist() == [1]
    assert rd.verify("toy", data_dir=DATA_DIR).steps == 10


def test_stock_tfds_reads_it():
    records = read_with_tfds(DATA_DIR / "toy/1.0.0")
    assert len(records) == 4
    for name in ("observation/image", "observation/depth", "tick"):
        expected = np.concatenate([episode[name] for episode in episodes()])
        np.testing.assert_array_equal(np.concatenate([record[name] for record in records]), expected)


def test_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(DATA_DIR / "toy/1.0.0", tmp_path / "newer")
    (folder / "robo_manifest.json").write_text(json.dumps({"format_version": 99, "layout": "unforeseen"}))
    for attempt in (rd.info, rd.verify, rd.episodes):
        with pytest.raises(rd.Error, match="format version 99.*Upgrade"):
            attempt(folder)
