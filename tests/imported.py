"""Builds a recording whose format is detected, and writes RLDS as other people do: with stock TFDS alone."""

import json
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from toy import flatten, read_with_tfds

import robo_datasets as rd
from robo_datasets.store import manifest
from robo_datasets.store.dataset import Dataset


class Built:
    def __init__(self, source, data_dir, *, dataset=None, **options):
        what = {"name": "imported"} if dataset is None else {"source": source}
        builder = rd.build(dataset or str(source), data_dir=data_dir, **what, **{"workers": 1, **options})
        self.folder = Path(builder.data_dir)
        self.dataset = Dataset(self.folder)
        self.manifest = manifest.read(self.dataset.folder)
        self.splits = {
            self.dataset.metadata(i)["episode_id"]: self.dataset.split_of(i) for i in range(len(self.dataset))
        }
        self.report = "\n".join(f"{note.kind}: {note.field}: {note.text}" for note in self.manifest.notes)

    def episodes(self):
        """Returns what stock TFDS reads, in source order."""
        return read_with_tfds(self.folder)


def write_rlds(folder, features, splits):
    """Writes {split: [shard, ...]}, where a shard is a list of episodes, and returns the folder."""
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    features = tfds.features.FeaturesDict(features)
    features.save_config(str(folder))
    for split, shards in splits.items():
        for number, episodes in enumerate(shards):
            with tf.io.TFRecordWriter(
                str(folder / f"theirs-{split}.tfrecord-{number:05}-of-{len(shards):05}")
            ) as writer:
                for episode in episodes:
                    writer.write(features.serialize_example(episode))
    listed = [
        {"name": split, "shardLengths": [str(len(shard)) for shard in shards]} for split, shards in splits.items()
    ]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "theirs", "version": "0.1.0", "splits": listed}))
    return folder


def write_simple_rlds(folder, lengths, *, seed=0):
    """Writes episodes of the lengths in {split: [[steps, ...] for each shard]}. Returns their columns, in order."""
    rng = np.random.default_rng(seed)
    columns = []

    def episode(steps):
        frames = rng.integers(0, 256, (steps, 6, 8, 3), dtype=np.uint8)
        actions = rng.normal(size=(steps, 2)).astype(np.float32)
        columns.append({"observation/image": frames, "action": actions})
        rows = [
            {"observation": {"image": frame}, "action": action} for frame, action in zip(frames, actions, strict=True)
        ]
        return {"steps": rows, "episode_metadata": {"episode_id": 100 + len(columns)}}

    step = {
        "observation": {"image": tfds.features.Image(shape=(6, 8, 3))},
        "action": tfds.features.Tensor(shape=(2,), dtype=np.float32),
    }
    features = {"steps": tfds.features.Dataset(step), "episode_metadata": {"episode_id": np.int32}}
    write_rlds(
        folder, features, {name: [[*map(episode, shard)] for shard in shards] for name, shards in lengths.items()}
    )
    return columns


def read_theirs(folder, split, *, decoders=None):
    """Returns each record of a split as flat columns, in the order of its shards, through stock TFDS."""
    records = []
    config = tfds.ReadConfig(interleave_cycle_length=1)
    for record in tfds.builder_from_directory(str(folder)).as_dataset(split, read_config=config, decoders=decoders):
        steps = record.pop("steps")
        steps = steps if isinstance(steps, dict) else steps.ragged_batch(10_000).get_single_element()
        records.append({name: value.numpy() for name, value in (flatten(steps) | flatten(record)).items()})
    return records


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
