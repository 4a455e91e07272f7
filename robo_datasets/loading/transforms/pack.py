"""Places a vector's dimensions at chosen positions of a wider one."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from robo_datasets.errors import SetupError, listed
from robo_datasets.loading.member import Member
from robo_datasets.loading.transforms.chain import replace_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pack:
    """Moves dimension i of each field's last axis to `positions[i]` of `width`. The rest is exactly zero.

    It takes a step, a window or a batch. Normalise first, or the zeros will not stay zero.
    """

    fields: Sequence[str]
    positions: Sequence[int]
    width: int

    def __post_init__(self) -> None:
        fields = (self.fields,) if isinstance(self.fields, str) else tuple(self.fields)
        positions = tuple(map(operator.index, self.positions))
        if not fields or not positions:
            raise SetupError("Pack needs at least one field and one position.")
        if outside := [position for position in positions if not 0 <= position < self.width]:
            raise SetupError(f"Pack has positions outside a width of {self.width}: {listed(outside)}. Count from 0.")
        if repeated := sorted({position for position in positions if positions.count(position) > 1}):
            raise SetupError(f"Pack has positions that repeat: {listed(repeated)}. Give each dimension its own.")
        object.__setattr__(self, "fields", fields)
        object.__setattr__(self, "positions", positions)

    @classmethod
    def twin(cls, fields: Sequence[str]) -> "Pack":
        """Spreads two arms of 8 values over 32: 0:8 stays, 8:16 goes to 16:24, and 8:16 and 24:32 are zero."""
        return cls(fields=fields, positions=[*range(8), *range(16, 24)], width=32)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return replace_fields(sample, self.fields, self._pack, where="Pack")

    def inverse(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the dimensions back out of those of the fields that the sample holds."""
        return replace_fields(sample, self.fields, self._unpack, where="Pack.inverse", partial=True)

    def _fold(self, member: Member) -> Member | None:
        return member.changed(self.fields, self._pack)

    def _pack(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.shape[-1:] != (len(self.positions),):
            raise SetupError(
                f"{name!r} has shape {list(values.shape)}, but this packing takes a last axis {len(self.positions)} "
                "wide. Use a packing with one position for each dimension."
            )
        packed = np.zeros((*values.shape[:-1], self.width), values.dtype)
        packed[..., list(self.positions)] = values
        return packed

    def _unpack(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.shape[-1:] != (self.width,):
            raise SetupError(
                f"{name!r} has shape {list(values.shape)}, but packed values have a last axis {self.width} wide. "
                "Undo the transforms in the opposite order to that in which they ran."
            )
        return values[..., list(self.positions)]
