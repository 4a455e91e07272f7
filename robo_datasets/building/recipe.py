"""What a dataset tells the build. `Builder` joins this to TFDS."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from robo_datasets import files
from robo_datasets.building.options import BuildOptions
from robo_datasets.errors import SetupError
from robo_datasets.sources.episode import Episode, EpisodeRef


class Recipe(abc.ABC):
    """A dataset's facts and how to read it. `list_episodes` may set the facts on the instance, from the source."""

    name: str
    RATE_HZ: float | None = None
    ROBOT: str | None = None
    DESCRIPTION: str | None = None
    HOMEPAGE: str | None = None
    CITATION: str | None = None
    LICENSE: str | None = None

    # Stock TFDS features by field name. They are shown before any build, and the data must have them. A size of None
    # comes from the data, as do the shape and the presence of the fields in VARYING, and all undeclared fields.
    FEATURES: Mapping[str, Any] = {}
    VARYING: Sequence[str] = ()

    # The build sets both before `list_episodes`.
    options: BuildOptions
    notes: list[str]  # Append a warning about the whole source to have it in the report.

    @abc.abstractmethod
    def list_episodes(self, source: Any) -> Iterable[EpisodeRef]:
        """Lists the episodes in their natural order, cheaply. `source` is a `pathlib.Path`, or a `UPath` for a URL."""

    @abc.abstractmethod
    def read_episode(self, episode: EpisodeRef) -> Episode:
        """Returns {field: time-major column}. Runs on the workers, in several threads or processes at once."""

    def default_source(self, downloads: Callable[[], Any]) -> files.Location | None:
        """Returns the source to use when none is given. `downloads()` makes TFDS's download manager."""
        return None

    def announce(self, episodes: Sequence[EpisodeRef]) -> str | None:
        """Returns what the user should know before these episodes are read, such as the size of a download."""
        return None

    def _origin(self) -> dict[str, str]:
        """Says, in terms of the manifest's `Source`, how `verify` can make this recipe again."""
        return {"builder": self.name}


def needs_source(name: str) -> SetupError:
    return SetupError(
        f"{name} needs a source. Give it with `robo-datasets build {name} --source PATH`, with `--manual_dir PATH` "
        "to `tfds build`, or with `source=` to `rd.build`."
    )
