"""Robot-learning datasets as ordinary RLDS. Importing this registers the builders with TFDS."""

import importlib
from typing import TYPE_CHECKING, Any

from robo_datasets import registry

if TYPE_CHECKING:
    from robo_datasets.building.api import build as build
    from robo_datasets.building.builder import Builder as Builder
    from robo_datasets.building.latents import encode as encode
    from robo_datasets.checking.summary import info as info
    from robo_datasets.checking.verification import verify as verify
    from robo_datasets.errors import Error as Error
    from robo_datasets.loading.batching.batches import batches as batches
    from robo_datasets.loading.batching.mix import mix as mix
    from robo_datasets.loading.episodes import episodes as episodes
    from robo_datasets.loading.statistics import Statistics as Statistics
    from robo_datasets.loading.statistics import statistics as statistics
    from robo_datasets.loading.transforms.normalize import Normalize as Normalize
    from robo_datasets.loading.transforms.pack import Pack as Pack
    from robo_datasets.loading.transforms.resize import Resize as Resize
    from robo_datasets.loading.window_dataset import window_dataset as window_dataset
    from robo_datasets.loading.windows import windows as windows
    from robo_datasets.sources.episode import Column as Column
    from robo_datasets.sources.episode import EpisodeRef as EpisodeRef
    from robo_datasets.sources.episode import LeftOut as LeftOut

# Each name loads on first use, so that a program pays only for the libraries that it needs.
_EXPORTS = {
    "Batches": "loading.batching.batches",
    "Episodes": "loading.episodes",
    "Mix": "loading.batching.mix",
    "Windows": "loading.windows",
    "Builder": "building.builder",
    "Column": "sources.episode",
    "EpisodeRef": "sources.episode",
    "Error": "errors",
    "LeftOut": "sources.episode",
    "Normalize": "loading.transforms.normalize",
    "Pack": "loading.transforms.pack",
    "Resize": "loading.transforms.resize",
    "Statistics": "loading.statistics",
    "batches": "loading.batching.batches",
    "build": "building.api",
    "encode": "building.latents",
    "episodes": "loading.episodes",
    "info": "checking.summary",
    "mix": "loading.batching.mix",
    "statistics": "loading.statistics",
    "verify": "checking.verification",
    "window_dataset": "loading.window_dataset",
    "windows": "loading.windows",
}
__all__ = list(_EXPORTS)

registry.register()


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
