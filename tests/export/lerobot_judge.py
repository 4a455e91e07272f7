"""Runs in LeRobot's own environment: saves all that it reads of each FOLDER as FOLDER.npz, converting v2.1 first."""

import torch  # isort: skip  # It must load before pyarrow.

import json
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

for root in map(Path, sys.argv[1:]):
    if json.loads((root / "meta/info.json").read_text())["codebase_version"] == "v2.1":
        convert_dataset("local/judged", root=root, push_to_hub=False)
    dataset = LeRobotDataset("local/judged", root=root, return_uint8=True)
    shuffled = {index: dataset[index] for index in np.random.default_rng(0).permutation(len(dataset)).tolist()}
    items = [shuffled[index] for index in range(len(dataset))]  # So that every frame is reached by seeking.
    with_pyav = LeRobotDataset("local/judged", root=root, return_uint8=True, video_backend="pyav")
    for index in range(len(dataset)):
        for key in dataset.meta.video_keys:
            assert torch.mean(abs(with_pyav[index][key].float() - items[index][key])) < 2, (root, index, key)
    columns = {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}
    columns |= {key: columns[key].transpose(0, 2, 3, 1) for key in dataset.meta.camera_keys}
    np.savez(f"{root}.npz", **columns)
