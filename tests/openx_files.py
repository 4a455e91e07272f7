"""Tiny OpenX originals, written with stock TFDS in the layouts that the table lists."""

import io
import json

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from robo_datasets.openx import table

SIZE = (16, 24)
LONG = "_converted_externally_to_rlds"


def row_of(name):
    return table.rows().get(name) or table.rows()[name + LONG]


def columns(name, steps, seed=0, size=SIZE):
    """Returns an original episode as {field: array}. Cameras are a flat colour, redder than they are blue."""
    row, rng = row_of(name), np.random.default_rng(seed)
    episode = {row.text: np.array([f"task {seed}"] * steps, object)}
    for field, spec in row.specs.items():
        shape = (*size, *spec.shape[2:]) if field in row.pictures else tuple(side or 9 for side in spec.shape)
        if spec.dtype == "text":
            episode[field] = np.array([f"{field} {step}" for step in range(steps)], object)
        elif spec.image and spec.shape[-1] == 3:
            episode[field] = np.zeros((steps, *shape), np.uint8) + np.uint8([200, 10 * seed % 250, 30])
        elif np.dtype(spec.dtype).kind == "f":
            episode[field] = rng.uniform(-1, 1, (steps, *shape)).astype(spec.dtype)
        else:
            episode[field] = rng.integers(0, 2, (steps, *shape)).astype(spec.dtype)
    last = np.arange(steps) == steps - 1
    episode |= {"is_first": last[::-1], "is_last": last, "is_terminal": last, "reward": np.arange(steps, dtype="f")}
    episode["language_embedding"] = np.ones((steps, 4), np.float32)
    return episode | ({f"episode_metadata/{row.keep_if}": np.True_} if row.keep_if else {})


def encoded(frame, format):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, format)
    return file.getvalue()


def nested(flat):
    """Only the first "/" of a name nests, as in the originals whose keys hold one."""
    tree = {}
    for name, value in flat.items():
        group, _, rest = name.partition("/")
        (tree.setdefault(group, {}) if rest else tree)[rest or group] = value
    return tree


def write(root, name, splits, *, shards=1, image_format=None):
    """Writes {split: episodes} where the bucket has them under `root`, and returns the folder."""
    row, first = row_of(name), next(iter(splits.values()))[0]
    formats = {
        field: image_format or spec.image.replace("image", "png")
        for field, spec in row.specs.items()
        if spec.image and spec.shape[-1] == 3 and field in first
    }

    def feature(field, values):
        if field in formats:
            return tfds.features.Image(shape=values.shape[1:], encoding_format=formats[field])
        if values.dtype == object:
            return tfds.features.Text()
        if field in row.specs and row.specs[field].image:
            return tfds.features.Image(shape=values.shape[1:], dtype=values.dtype.type)
        is_zlib = row.name == "kuka" and field.startswith("observation/")
        return tfds.features.Tensor(
            shape=values.shape[1:], dtype=values.dtype.type, encoding="zlib" if is_zlib else "none"
        )

    flags = {field: field.removeprefix("episode_metadata/") for field in first if field.startswith("episode_metadata/")}
    steps = nested({field: feature(field, values) for field, values in first.items() if field not in flags})
    features = tfds.features.FeaturesDict(
        {"steps": tfds.features.Dataset(steps), **dict.fromkeys(flags.values(), np.bool_)}
    )

    def example(episode):
        values = {field: episode[field] for field in first if field not in flags}
        values |= {field: [encoded(frame, formats[field]) for frame in episode[field]] for field in formats}
        rows = [nested(dict(zip(values, step, strict=True))) for step in zip(*values.values(), strict=True)]
        return {"steps": rows, **{key: episode[field] for field, key in flags.items()}}

    folder, listed = root / row.names[0] / row.version, []
    folder.mkdir(parents=True)
    for split, episodes in splits.items():
        parts = np.array_split(range(len(episodes)), min(shards, len(episodes)))
        listed.append({"name": split, "shardLengths": [str(len(part)) for part in parts]})
        for number, part in enumerate(parts):
            with tf.io.TFRecordWriter(
                f"{folder}/{row.names[0]}-{split}.tfrecord-{number:05}-of-{len(parts):05}"
            ) as file:
                for index in part:
                    file.write(features.serialize_example(example(episodes[index])))
    features.save_config(folder)
    info = {"name": row.names[0], "version": row.version, "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder
