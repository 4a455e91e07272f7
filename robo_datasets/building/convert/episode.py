"""One episode between reading and storing: its columns chosen, typed and checked against the dataset's spec."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import tensorflow_datasets as tfds

from robo_datasets import limits
from robo_datasets.building.convert import columns
from robo_datasets.building.convert.cameras import Camera
from robo_datasets.building.convert.notes import Remarks
from robo_datasets.building.convert.spec import Spec, described
from robo_datasets.building.convert.tensors import Tensor
from robo_datasets.building.recipe import Recipe
from robo_datasets.errors import Error, SetupError, listed
from robo_datasets.selection import choose_fields
from robo_datasets.sources.episode import Column, EpisodeRef, LeftOut
from robo_datasets.store.fields import FLAGS, IDENTITY, METADATA, TEXT, Field


class PreparedEpisode:
    """Reads an episode's columns, and the first frame of each camera."""

    def __init__(self, recipe: Recipe, episode: EpisodeRef) -> None:
        if episode.error:
            raise Error(episode.error)
        raw = recipe.read_episode(episode)
        if not isinstance(raw, Mapping):
            raise SetupError(f"read_episode returned a {type(raw).__name__}. Return a dict of {{field: column}}.")
        self.ref = episode
        self.remarks = Remarks()
        self.cameras: dict[str, Camera] = {}
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[str, Tensor] = {}
        self.available: list[str] = []  # Every step field of the source, chosen or not.
        self._recipe = recipe
        self._columns: dict[str, Column] = {}
        self._constant_text: dict[str, str] = {}
        entries = dict(columns.flattened(raw))
        limits.check("fields", len(entries), limits.FIELDS)
        for name, value in entries.items():
            self._add(name, value)
        self.length = self._common_length()
        for name, declared in recipe.FEATURES.items():
            if isinstance(declared, tfds.features.Image) and name not in self.available:
                self.remarks.add("warning", name, "the source does not have this camera")

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, LeftOut):
            self.remarks.add("left out", name, value.reason)
            return
        column = value if isinstance(value, Column) else Column(value)
        if not name.startswith(METADATA):
            self.available.append(name)
            if not (self._recipe.options.wants(name) or name in ("is_first", "is_last")):
                self.remarks.add("left out", name, "not among --fields")
                return
        values = columns.plain(column.values() if callable(column.values) else column.values)
        self._columns[name] = column
        self.remarks.add("conversion", name, *column.conversions)
        self.remarks.add("lossy", name, *column.lossy)
        self.remarks.add("warning", name, *column.warnings)
        if name.startswith(METADATA):
            if np.ndim(values) or name.removeprefix(METADATA) in (field.name for field in IDENTITY):
                raise Error(f"{name!r} is not one scalar, or has a name that the build gives. Change or rename it.")
            self.scalars[name] = Tensor(name, [values], self.remarks)
        elif isinstance(values, str):
            self._constant_text[name] = values
        else:
            column = columns.with_kind(dataclasses.replace(column, values=values), self._recipe.FEATURES.get(name))
            if column.kind == "tensor":
                self.tensors[name] = Tensor(name, column.values, self.remarks)
            else:
                self.cameras[name] = Camera(name, column, self._recipe.options, self.remarks)

    def _common_length(self) -> int | None:
        """Returns the steps, or None where only unsized cameras could tell."""
        lengths = {name: column.length for name, column in self._step_columns().items() if column.length is not None}
        if not lengths:
            return self.ref.steps
        reference = "action" if "action" in lengths else next(iter(lengths))
        steps = lengths[reference]
        for name, length in lengths.items():
            if length != steps:
                raise Error(
                    f"{name!r} has {length} steps but {reference!r} has {steps}. "
                    f"Export the episode again, or leave {name!r} out with --fields."
                )
        if not steps:
            raise Error("it has no steps. Remove it from the source.")
        if self.ref.steps not in (None, steps):
            raise Error(f"it has {steps} steps but was listed with {self.ref.steps}. Repair the source's metadata.")
        limits.check("steps", steps, limits.EPISODE_STEPS)
        return steps

    def _step_columns(self) -> dict[str, Tensor | Camera]:
        return {**self.tensors, **self.cameras}

    def infer_spec(self) -> Spec:
        """Returns this episode's fields as the dataset's, having checked them against the options and declarations."""
        recipe, where = self._recipe, f"episode {self.ref.id!r}"
        choose_fields(recipe.options.fields or (), [*self.available, "is_first", "is_last"], where=where)
        short_names = [name.rpartition("/")[2] for name in self.cameras]
        choose_fields([c for c in recipe.options.bgr or () if c not in short_names], self.cameras, where="the cameras")
        if not self._step_columns():
            raise Error("it has no column of numbers or frames. Check --fields, and what the source holds.")
        found = {name: column.field for name, column in {**self._step_columns(), **self.scalars}.items()}
        found |= {name: Field(name, TEXT) for name in self._constant_text}
        for name in recipe.FEATURES:
            if name not in found and name not in recipe.VARYING and recipe.options.wants(name):
                raise Error(f"it has no {name!r}, only {listed(list(found))}. Is this the source of {recipe.name}?")
        fields = {name: described(found[name], column, recipe) for name, column in self._columns.items()}
        for name, tensor in self.tensors.items():
            if tensor.may_be_clock:
                origin = _origin_name(name)
                fields.setdefault(origin, Field(origin, "int64", doc=f"The clock, in ns, where {name} is 0."))
        for field in fields.values():
            field.check(where=where)
        return Spec.of(fields, taken_from=self.ref.id)

    def conform(self, spec: Spec) -> None:
        """Checks the episode against the dataset's fields, and makes its columns give the dataset's types."""
        expected = {field.name: field for field in spec.fields}
        expected |= {METADATA + field.name: field for field in spec.metadata[len(IDENTITY) :]}
        for name, tensor in self.tensors.items():
            if (origin := _origin_name(name)) in expected and origin not in self.scalars:
                self.scalars[origin] = Tensor(origin, [tensor.count_from_start()], self.remarks)
        for name, text in self._constant_text.items():
            steps = self.length or limits.EPISODE_STEPS
            self.tensors[name] = Tensor(name, np.broadcast_to(np.array(text, object), (steps,)), self.remarks)
        present = {**self._step_columns(), **self.scalars}
        for name in sorted((expected.keys() ^ present.keys()) - {flag.name for flag in FLAGS}):
            raise Error(
                f"it {'lacks' if name in expected else 'has'} {name!r}, unlike episode {spec.taken_from!r}. "
                "Choose the fields that all episodes have with --fields."
            )
        for name, column in present.items():
            found, wanted = column.field, expected[name]
            same_type = found.dtype == wanted.dtype or (found.is_numeric and wanted.is_numeric)
            if not same_type or (found.shape, found.is_camera) != (wanted.shape, wanted.is_camera):
                remedy = "Give all one size with --resize" if found.is_camera else "Leave it out with --fields"
                raise Error(
                    f"{name!r} is {found.describe()} here but {wanted.describe()} in episode {spec.taken_from!r}. "
                    f"{remedy}, or build the two kinds apart."
                )
            column.field = msgspec.structs.replace(wanted, name=name)

    def values(self, name: str, start: int, stop: int, *, is_end: bool) -> np.ndarray:
        """Returns steps of a field that is no camera. `is_end` says that `stop` is the episode's length."""
        if name in self.tensors:
            return self.tensors[name].take(start, stop)
        steps = np.arange(start, stop)
        flag: np.ndarray = steps == 0 if name == "is_first" else (steps == stop - 1) & is_end
        return flag

    def metadata(self, index: int, first_step: int) -> dict[str, Any]:
        scalars = {name.removeprefix(METADATA): column.take(0, 1).tolist()[0] for name, column in self.scalars.items()}
        return {"episode_id": self.ref.id, "episode_index": index, "first_step": first_step, **scalars}

    def together(self, streams: Sequence[Iterator[Any]]) -> Iterator[tuple[Any, ...]]:
        """Zips a stream of each camera, and fails unless each has one frame for every step."""
        steps = 0
        for frames in itertools.zip_longest(*streams):
            if steps == self.length or None in frames:
                raise self._uneven()
            steps += 1
            limits.check("steps", steps, limits.EPISODE_STEPS)
            yield frames
        if self.length not in (None, steps):
            raise self._uneven()

    def _uneven(self) -> Error:
        counts = {name: camera.count() for name, camera in self.cameras.items()}
        steps = max(counts.values()) if self.length is None else self.length
        name = next(name for name, count in counts.items() if count != steps)
        return Error(
            f"{name!r} has {counts[name]} frames but the episode has {steps} steps. "
            "Export the episode again, or leave the camera out with --fields."
        )


def _origin_name(clock: str) -> str:
    return f"{METADATA}{clock.replace('/', '_')}_origin_ns"
