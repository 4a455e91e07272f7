"""Expresses fields as TFDS features."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow_datasets as tfds

from robo_datasets.errors import Error
from robo_datasets.store.fields import Field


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
    special = (feature.STEPS_CLASS for feature in steps.values() if hasattr(type(feature), "STEPS_CLASS"))
    sequence = next(special, tfds.features.Dataset)  # A feature that needs earlier steps names one that gives them.
    return tfds.features.FeaturesDict({"steps": sequence(nest(steps)), "episode_metadata": nest(metadata)})


def connectors(fields: Iterable[Field]) -> dict[str, tfds.features.FeatureConnector]:
    return {field.name: field.codec.feature(field.doc or None) for field in fields}
