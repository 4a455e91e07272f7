"""Expresses fields as stock TFDS features."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from robo_datasets.errors import Error
from robo_datasets.store.fields import Field


def connector(field: Field) -> tfds.features.FeatureConnector:
    doc = field.doc or None
    if field.is_camera:
        dtype = np.dtype(field.dtype).type
        return tfds.features.Image(shape=field.shape, dtype=dtype, encoding_format=field.encoding, doc=doc)
    if field.is_text and not field.shape:
        return tfds.features.Text(doc=doc)
    return tfds.features.Tensor(
        shape=field.shape, dtype=np.str_ if field.is_text else np.dtype(field.dtype).type, doc=doc
    )


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns {"a/b": x} into {"a": {"b": x}}."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *groups, leaf = name.split("/")
        node = tree
        for depth, group in enumerate(groups, start=1):
            if (clash := "/".join(groups[:depth])) in flat:
                raise Error(f"{clash!r} is both a field and the group of {name!r}. Leave one out with --fields.")
            node = node.setdefault(group, {})
        node[leaf] = value
    return tree


def episode_features(steps: Mapping[str, Any], metadata: Mapping[str, Any]) -> tfds.features.FeaturesDict:
    """Returns the RLDS feature spec of an episode, from the feature of each field by name."""
    return tfds.features.FeaturesDict({"steps": tfds.features.Dataset(nest(steps)), "episode_metadata": nest(metadata)})


def connectors(fields: Iterable[Field]) -> dict[str, tfds.features.FeatureConnector]:
    return {field.name: connector(field) for field in fields}
