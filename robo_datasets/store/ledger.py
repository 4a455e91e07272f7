"""Which recording each episode came from. Appending and verifying read it; loaders do not."""

import hashlib
from typing import Any

import msgspec

from robo_datasets import files
from robo_datasets.errors import Error
from robo_datasets.store import manifest
from robo_datasets.store.dataset import Dataset

PREFIX = "robo_sources."
LEFT_OUT = -1  # In place of the index of an episode that was excluded or dropped.


class Part(msgspec.Struct, frozen=True, kw_only=True):
    """What one build or append took from one source."""

    source: manifest.Source
    options: dict[str, Any]
    prefix: str = ""  # What its episodes' ids were given in front.
    episodes: dict[str, tuple[int, str]]  # By the source's id: the `episode_index`, and the fingerprint if known.

    def covers(self, other: "Part") -> bool:
        is_same = (self.source.path, self.prefix) == (other.source.path, other.prefix)
        return is_same and other.episodes.keys() <= self.episodes.keys()


def document(parts: list[Part]) -> tuple[str, bytes]:
    """Returns the file's name and content. The name follows the content, so an older manifest keeps its own."""
    content = manifest.to_json(parts, indent=None)
    return f"{PREFIX}{hashlib.sha256(content).hexdigest()[:16]}.json", content


def read(dataset: Dataset) -> list[Part]:
    """A dataset with no ledger had one source, whose ids it kept."""
    built = dataset.manifest
    if built.ledger is None:
        episodes = {dataset.metadata(i)["episode_id"]: (n, "") for i, n in enumerate(dataset.episode_indices.tolist())}
        return [Part(source=built.source, options=built.options, episodes=episodes)]
    file = files.inside(dataset.folder, built.ledger)
    if not file.is_file():
        raise Error(f"{file} is missing. Copy the dataset again, or rebuild it with --overwrite.")
    return manifest.from_json(files.read_json(file), list[Part], where=file)
