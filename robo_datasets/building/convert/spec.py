"""The fields of a dataset that is being built."""

import dataclasses
from collections.abc import Mapping

import msgspec
import numpy as np

from robo_datasets.building.recipe import Recipe
from robo_datasets.errors import Error
from robo_datasets.sources.episode import Column
from robo_datasets.store.fields import FLAGS, IDENTITY, METADATA, Field


@dataclasses.dataclass(frozen=True)
class Spec:
    """The fields that every episode must have, and the episode that they were taken from."""

    fields: tuple[Field, ...]
    metadata: tuple[Field, ...]
    taken_from: str

    @classmethod
    def of(cls, fields: Mapping[str, Field], *, taken_from: str) -> "Spec":
        """Orders an episode's step fields and scalars, and adds those that every dataset has."""
        steps = sorted((f for f in fields.values() if not f.name.startswith(METADATA)), key=lambda f: f.name)
        extras = sorted((f for f in fields.values() if f.name.startswith(METADATA)), key=lambda f: f.name)
        return cls(
            (*steps, *(flag for flag in FLAGS if flag.name not in fields)),
            (*IDENTITY, *(msgspec.structs.replace(f, name=f.name.removeprefix(METADATA)) for f in extras)),
            taken_from,
        )

    def layout(self) -> tuple[tuple[object, ...], ...]:
        return tuple((field.name, field.dtype, field.shape, field.encoding) for field in self.fields + self.metadata)


def described(field: Field, column: Column, recipe: Recipe) -> Field:
    """Adds what the column and the recipe declare, having checked the data against that."""
    declared = recipe.FEATURES.get(field.name)
    names = tuple(map(str, column.names)) if column.names is not None and len(column.names) == field.size else None
    field = msgspec.structs.replace(field, source_name=column.source_name, names=names)
    if declared is None:
        return field
    expected = tuple(declared.shape)
    fits = len(expected) == len(field.shape) and all(
        e in (None, f) for e, f in zip(expected, field.shape, strict=False)
    )
    if not (fits or field.name in recipe.VARYING or (field.is_camera and recipe.options.resize)):
        raise Error(
            f"{field.name!r} is {field.describe()} but {recipe.name} declares the shape {list(expected)}. "
            "Check the source, or build it under a name of its own: `robo-datasets build PATH --name NAME`."
        )
    dtype = np.dtype(declared.np_dtype)
    if field.is_numeric and dtype.kind in "biuf":
        field = msgspec.structs.replace(field, dtype="float32" if dtype.kind == "f" else dtype.name)
    return msgspec.structs.replace(field, doc=declared.doc.desc or "")
