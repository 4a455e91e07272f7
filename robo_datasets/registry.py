"""Which builders exist, and how TFDS finds them."""

import importlib
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core import registered

DATASETS = ("car_racing", "image_memory", "openx", "pusht")


class _Provider:
    """Imports a dataset's folder when TFDS asks for it.

    A provider, because `tfds build robo_datasets/pusht` imports the builder under another module name with
    registration switched off, and because importing the package should not import every reader.
    """

    def has_dataset(self, name: str) -> bool:
        return name in DATASETS

    def get_builder_cls(self, name: str) -> Any:
        return importlib.import_module(f"robo_datasets.{name}.{name}_dataset_builder").Builder


def register() -> None:
    tfds.core.add_dataset_builder_provider(_Provider(), index=0)
    importlib.import_module("robo_datasets.loading.data_source").install()


def own_or_imported(name: str) -> Any | None:
    """Returns the builder class of that name among ours and those that the program has defined or imported."""
    return _Provider().get_builder_cls(name) if name in DATASETS else registered._DATASET_REGISTRY.get(name)


def imported_classes() -> dict[str, Any]:
    return {name: own_or_imported(name) for name in [*DATASETS, *registered._DATASET_REGISTRY]}


def belongs_to_tfds(name: str) -> bool:
    """Tells whether one of TFDS's own datasets has this name."""
    for provider in registered._DATASET_PROVIDER_REGISTRY:
        if isinstance(provider, registered.SourceDirDatasetBuilderProvider) and provider.has_dataset(name):
            return True
    registered._import_legacy_builders()
    owner = registered._DATASET_REGISTRY.get(name)
    return owner is not None and owner.__module__.startswith("tensorflow_datasets.")
