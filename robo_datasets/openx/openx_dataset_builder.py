"""Six Open X-Embodiment datasets, from their LeRobot conversions. Their facts are in configs.toml."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
import tomllib
from upath import UPath

import robo_datasets as rd


def _text(name: str) -> str:
    return resources.files("robo_datasets.openx").joinpath(name).read_text(encoding="utf-8")


@dataclasses.dataclass(eq=False, kw_only=True)
class Config(tfds.core.BuilderConfig):
    homepage: str
    citation: str  # Its key in CITATIONS.bib.
    robot: str
    robot_word: str  # Part of the conversion's `robot_type`, however that is spelled.
    rate_hz: float
    episodes: int
    frame_size: Sequence[int]
    cameras: Mapping[str, str]
    state: str
    state_names: Sequence[str]
    action: str
    action_names: Sequence[str]
    caveats: Sequence[str] = ()

    @property
    def url(self) -> str:
        return f"hf://datasets/IPEC-COMMUNITY/{self.name}_lerobot"

    @property
    def bibtex(self) -> str:
        entries = _text("CITATIONS.bib").strip().split("\n\n")
        return "\n\n".join(next(e for e in entries if f"{{{key}," in e) for key in (self.citation, "openx2023"))

    def features(self) -> dict[str, Any]:
        def vector(doc: str, names: Sequence[str]) -> Any:
            return tfds.features.Tensor(shape=(len(names),), dtype=np.float32, doc=f"{doc} [{', '.join(names)}]")

        cameras = {
            f"observation/{camera}": tfds.features.Image(shape=(*self.frame_size, 3), encoding_format="jpeg", doc=doc)
            for camera, doc in self.cameras.items()
        }
        return cameras | {
            "observation/state": vector(self.state, self.state_names),
            "action": vector(self.action, self.action_names),
            "language_instruction": tfds.features.Text(doc="The instruction at the episode's first step."),
            "timestamp": tfds.features.Scalar(np.float32, doc="Seconds from the episode's start."),
        }


def _fact(of: Callable[[Config], Any]) -> Any:
    """Returns a class attribute whose value depends on the builder's config."""
    return functools.cached_property(lambda builder: of(builder.builder_config))


class Builder(rd.Builder):
    name = "openx"
    VERSION = "1.0.0"
    RELEASE_NOTES = {"1.0.0": "First release."}
    BUILDER_CONFIGS = [Config(name=name, **facts) for name, facts in tomllib.loads(_text("configs.toml")).items()]
    FORMAT = "lerobot"
    DESCRIPTION = _text("README.md")
    LICENSE = "CC-BY-4.0"
    RATE_HZ = _fact(lambda config: config.rate_hz)
    ROBOT = _fact(lambda config: config.robot)
    HOMEPAGE = _fact(lambda config: config.homepage)
    CITATION = _fact(lambda config: config.bibtex)
    FEATURES = _fact(Config.features)
    VARYING = _fact(lambda config: [f"observation/{camera}" for camera in config.cameras])

    reader: Any

    def default_source(self, downloads: Callable[[], Any]) -> str:
        config: Config = self.builder_config
        if self.options.episodes is None and self.options.max_examples_per_split is None:
            build = f"robo-datasets build openx/{config.name}"
            raise rd.Error(
                f"openx/{config.name} has about {config.episodes:,} episodes, which are not downloaded unasked. For a "
                f"few, run `{build} --episodes 0:3`, or give `tfds build` --config and --max_examples_per_split. For "
                f"all, run `{build} --episodes 0:`. For a copy of your own, give --source or --manual_dir."
            )
        return config.url

    def list_episodes(self, source: UPath | None) -> list[rd.EpisodeRef]:
        episodes = list(super().list_episodes(source and self._copy_in(source)))
        self._check_identity()
        self.notes += self.builder_config.caveats
        return episodes

    def read_episode(self, episode: rd.EpisodeRef) -> dict[str, Any]:
        columns, config = dict(super().read_episode(episode) or {}), self.builder_config
        for field, names in (("observation/state", config.state_names), ("action", config.action_names)):
            if isinstance(column := columns.get(field), rd.Column):
                columns[field] = dataclasses.replace(column, names=names)
        return columns

    def _copy_in(self, source: UPath) -> UPath:
        """Takes the repository's own folder, or one that holds it. The converter puts a version in its name."""
        name = self.builder_config.name
        if source.protocol == "hf" or (source / "meta").is_dir():
            return source
        for pattern in (f"{name}_lerobot", f"{name}_[0-9]*_lerobot"):
            if len(copies := sorted(source.glob(pattern))) > 1:
                raise rd.Error(
                    f"{source} holds several copies of {name}: {', '.join(map(str, copies))}. Give one as the source."
                )
            if copies:
                return copies[0]
        raise rd.Error(f"{source} is not a LeRobot dataset, and holds no {name}_lerobot. Give a copy of that.")

    def _check_identity(self) -> None:
        """All six have vectors of the same widths, so another's columns would take this one's names unnoticed."""
        config, info = self.builder_config, self.reader.info
        cameras = sorted(field.removeprefix("observation/") for field in info.cameras)
        # Later versions of the converter cut the rate to a whole number.
        if cameras != sorted(config.cameras) or info.fps not in (config.rate_hz, int(config.rate_hz)):
            raise rd.Error(
                f"{self.reader.source} is not {config.name}: it has the cameras [{', '.join(cameras)}] at {info.fps:g} "
                f"Hz, not [{', '.join(list(config.cameras))}] at {config.rate_hz:g} Hz. Choose its own config, or "
                "build it with `robo-datasets build PATH --name NAME`."
            )
        if info.fps != config.rate_hz:
            self.notes.append(f"This copy's timestamps assume {info.fps:g} Hz, but the rate is {config.rate_hz:g} Hz.")
        if self.reader.facts.robot and config.robot_word not in self.reader.facts.robot.lower():
            self.notes.append(
                f"This copy's robot is {self.reader.facts.robot!r}, not {config.robot}. Is it {config.name}?"
            )
