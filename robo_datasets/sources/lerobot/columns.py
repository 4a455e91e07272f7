"""An episode's rows as columns of numbers and text."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from robo_datasets.editing.episode import Column, LeftOut
from robo_datasets.errors import Error, listed
from robo_datasets.sources.io.parquet import Parquet, is_text, leaf_type
from robo_datasets.sources.lerobot import cameras
from robo_datasets.sources.lerobot.info import INSTRUCTION, Feature

_VERDICTS = ("valid", "invalid")  # GR00T's datasets keep a reviewer's verdict in the table of tasks.


def row_column(table: Parquet, rows: np.ndarray, key: str, feature: Feature) -> Column | LeftOut:
    kind = leaf_type(table.types[key])
    if feature.dtype == "image" and not pa.types.is_integer(kind) and not pa.types.is_floating(kind):
        return cameras.image_column(table, rows, key)
    if cameras.is_image(kind):
        if feature.dtype:
            return LeftOut(f"it holds {feature.dtype} files")
        return cameras.image_column(table, rows, key)
    if pa.types.is_nested(kind):
        conversion = "nested records became JSON text"
        return Column(table.as_json(key, rows), kind="tensor", source_name=key, conversions=[conversion])
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind) or is_text(kind)):
        return LeftOut(f"its type, {kind}, is neither number nor text")
    values = table.array(key, rows)
    if not values.size:
        return LeftOut("its lists are empty")
    if values.shape[1:] == (1,) and feature.shape in (1, [1]):
        values = values[:, 0]  # LeRobot's own writer stores these as scalars.
    names = feature.dimension_names
    return Column(
        values,
        kind="auto" if values.ndim > 2 else "tensor",
        source_name=key,
        names=names if values.shape[1:] == (len(names),) else None,
    )


def in_step_order(table: Parquet, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Returns the rows in the order of their frames, and what was odd about them."""
    if "frame_index" not in table.types:
        return rows, []
    numbers = table.numbers("frame_index", rows)
    if (np.diff(numbers) == 1).all():
        return rows, []
    if (np.diff(np.sort(numbers)) == 1).all():
        return rows[np.argsort(numbers)], ["the rows were out of order, and were sorted by frame_index"]
    return rows, ["frame_index skips or repeats numbers; rows and frames were paired in the order stored"]


def instruction(table: Parquet, rows: np.ndarray, tasks: Mapping[int, str | None], own: Sequence[str]) -> Column | None:
    """Returns each step's task. `own` are those that the episode's entry lists."""
    real = [task for task in dict.fromkeys(own) if task not in _VERDICTS]
    advice = f"Correct the metadata, or leave {INSTRUCTION} out with --fields."
    if "task_index" in table.types and tasks:
        numbers = table.numbers("task_index", rows).tolist()
        if unknown := sorted(set(numbers) - tasks.keys()):
            raise Error(f"{table.where} uses task_index {listed(unknown)}, which the table of tasks lacks. {advice}")
        given, spare = [tasks[number] for number in numbers], real[0] if len(real) == 1 else ""
        texts = [spare if text is None else text for text in given]
        if not set(texts).intersection(_VERDICTS):
            null = f"the task's text is null, so it is {'taken from the list of the episode' if spare else 'empty'}"
            return Column(np.array(texts, object), kind="tensor", source_name="task", warnings=[null] * (None in given))
        if len(real) != 1 or not set(texts).issubset(_VERDICTS):
            warning = "the task is an annotation such as 'valid', not an instruction"
            return Column(np.array(texts, object), kind="tensor", source_name="task", warnings=[warning])
    if len(real) > 1:
        raise Error(f"{table.where}: no task_index tells which step has which task ({listed(real, most=3)}). {advice}")
    if not real:
        return None
    conversion = "taken from the episode's list of tasks, since task_index gives no instruction"
    return Column(np.array(real * len(rows), object), kind="tensor", source_name="task", conversions=[conversion])
