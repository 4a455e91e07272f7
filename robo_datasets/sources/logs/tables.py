"""Reads a table of a log, CSV or JSON lines, as people save it. Cells stay text until a column is chosen."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from robo_datasets import files, limits
from robo_datasets.errors import Error, unknown

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_TRUTH = {"true": True, "false": False}
_CUT_OFF = "the last row is cut off, as by a crash, and was left out"
_SAMPLE = 100  # Rows that decide the separator and the header.

Row = tuple[int, list[str]]


class Table:
    """One table. `name` is its path in the episode's folder, and `lines` holds each row's line in the file."""

    def __init__(self, name: str, location: str) -> None:
        self.name, self._location = name, location
        self.warnings: list[str] = []
        self._separator = ","
        limits.check(f"bytes in {location}", files.path(location).stat().st_size, limits.METADATA_BYTES)
        with io.TextIOWrapper(files.open_source(location), "utf-8-sig", newline="") as file:
            try:
                self.columns, rows = self._json(file) if name.lower().endswith(SUFFIXES[2:]) else self._csv(file)
                self._keep(rows)
            except UnicodeError as error:
                raise Error(f"{location} is not UTF-8 text ({error}). Save it as CSV in UTF-8.") from error
            except csv.Error as error:
                raise Error(f"{location} is not a readable table ({error}). Save it as CSV in UTF-8.") from error
        if not self.lines:
            raise Error(f"{location} has no rows. Remove it, or record the episode again.")

    def __len__(self) -> int:
        return len(self.lines)

    def _csv(self, file: io.TextIOWrapper) -> tuple[list[str], Iterator[Row]]:
        head = list(itertools.islice((line for line in file if line.strip() and line.lstrip()[0] != "#"), _SAMPLE))

        def evenness(separator: str) -> float:
            widths = Counter(map(len, csv.reader(head, delimiter=separator, skipinitialspace=True)))
            return max((count for width, count in widths.items() if width > 1), default=0)

        # A semicolon wins a tie with a comma, which is then a decimal mark.
        self._separator = max("\t;,|", key=evenness)
        file.seek(0)
        rows = self._rows(file)
        first = list(itertools.islice(rows, _SAMPLE))
        data = [row for row in first if not row[1][0].startswith("#")]
        widths = Counter(_filled(cells) for _, cells in data)
        width = max(widths, key=lambda width: (widths[width], width), default=0)
        # Above the header may stand a title or comments, and the header may be a comment itself.
        start = next((at for at, row in enumerate(first) if row in data and _filled(row[1]) >= width), len(first))
        own, below = (first[at][1] if at < len(first) else [] for at in (start, start + 1))
        if _is_header(own, below):
            names, start = own, start + 1
        elif start and _filled(first[start - 1][1]) >= width:
            names = first[start - 1][1]
        else:
            names = [""] * len(own)
        if any(_NUMBER.fullmatch(cells[0]) for _, cells in first[: max(start - 1, 0)]):
            raise Error(f"{self._location}: line {first[0][0]} has fewer cells than the rows below. Repair the table.")
        names = [name.lstrip("#% ").strip() or str(place) for place, name in enumerate(names)]
        return names, (row for row in itertools.chain(first[start:], rows) if not row[1][0].startswith("#"))

    def _rows(self, file: Iterable[str]) -> Iterator[Row]:
        reader = csv.reader(file, delimiter=self._separator, skipinitialspace=True)
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells

    def _json(self, file: io.TextIOWrapper) -> tuple[list[str], Iterator[Row]]:
        def records() -> Iterator[tuple[int, dict[str, str]]]:
            file.seek(0)
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield number, dict(_flat(json.loads(line, parse_float=str), ""))
                except (ValueError, RecursionError) as error:
                    if line.endswith("\n"):
                        raise Error(f"{self._location}: line {number} is not JSON ({error}). Repair it.") from error
                    self.warnings[:] = [f"{self.name}: {_CUT_OFF}"]

        names = list({name: None for _, record in records() for name in record})
        return names, ((number, [record.get(name, "") for name in names]) for number, record in records())

    def _keep(self, rows: Iterator[Row]) -> None:
        """Joins each column's cells into a few long texts, which take a tenth of the memory."""
        width, short = len(self.columns), None
        limits.check(f"columns in {self._location}", width, 10 * limits.FIELDS)
        self.lines: list[int] = []
        self._cells: list[list[str]] = [[] for _ in self.columns]
        while batch := list(itertools.islice(rows, 4096)):
            whole = []
            for line, cells in batch:
                if short or any(cells[width:]):
                    line, cells = short or (line, cells)
                    raise Error(
                        f"{self._location}: line {line} has {len(cells)} cells, but the table has {width} columns. "
                        "Repair that line; a decimal comma needs semicolons between the cells."
                    )
                if len(cells) < width:
                    short = line, cells
                else:
                    self.lines.append(line)
                    whole.append(cells)
            for kept, column in zip(self._cells, zip(*whole, strict=False), strict=False):
                kept.append("\0".join(column))
        if short:
            self.warnings.append(f"{self.name}: {_CUT_OFF}")

    def find(self, column: str) -> str:
        """Returns a column's name as the table spells it. Letter case and a unit in brackets may be left out."""
        for spell in (str, str.casefold, lambda name: re.sub(r"\s*[\[(].*", "", name).casefold()):
            if len(found := [name for name in self.columns if spell(name) in (column, column.casefold())]) > 1:
                raise Error(f"{self._location} has {len(found)} columns named {column!r}. Give each its own name.")
            if found:
                return found[0]
        raise Error(str(unknown("column", column, self.columns, where=self._location)))

    def cells(self, column: str) -> list[str]:
        cells = "\0".join(self._cells[self.columns.index(column)]).split("\0")
        if len(cells) != len(self):
            raise Error(f"{self._location} holds zero bytes. Save it as CSV in UTF-8.")
        return cells

    def first(self, column: str) -> str:
        """Returns a column's first cell that is not blank."""
        texts = (text.strip("\0") for text in self._cells[self.columns.index(column)])
        return next(filter(None, texts), "").partition("\0")[0]

    def is_numeric(self, column: str) -> bool:
        first = self.first(column)
        number = re.split(r"[,\s]+", first.strip("[] "))[0] if first[:1] == "[" else first
        return first.lower() in _TRUTH or bool(_NUMBER.fullmatch(number))

    def decimals(self, column: str) -> list[str]:
        """Returns a column's cells with a point for the decimal mark."""
        cells = self.cells(column)
        commas = [cell for cell in cells if "," in cell and cell[0] != "["]
        are_thousands = all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", cell) for cell in commas)
        if commas and (are_thousands or any("." in cell for cell in cells)):
            doubt = "whose comma may be a decimal mark or stand between thousands"
            raise self.fault(column, cells.index(commas[0]), doubt)
        return [cell.replace(",", ".") for cell in cells] if commas else cells

    def numbers(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows that are not blank, and their values: [N], or [N, K] where each cell holds a list."""
        cells = self.decimals(column)
        rows = [row for row, cell in enumerate(cells) if cell]
        is_truth = self.first(column).lower() in _TRUTH
        values: list[Any] = []
        for row in rows:
            cell = cells[row]
            try:
                if cell[0] == "[":
                    values.append([float(item) for item in re.findall(r"[^\[\],\s]+", cell)])
                else:
                    values.append(_TRUTH[cell.lower()] if is_truth else float(cell))
            except (ValueError, KeyError):
                raise self.fault(column, row, "which is no number") from None
            if type(values[-1]) is not type(values[0]) or (cell[0] == "[" and len(values[-1]) != len(values[0])):
                raise self.fault(column, row, "which has another length than the first")
        return np.array(rows, int), np.array(values)

    def fault(self, column: str, row: int, why: str) -> Error:
        cell = self.cells(column)[row][:80]
        return Error(f"{self._location}, line {self.lines[row]}: {column!r} is {cell!r}, {why}. Correct the table.")


def _filled(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _is_header(cells: list[str], below: list[str]) -> bool:
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    named_numbers = any(
        cell and not is_number and _NUMBER.fullmatch(under)
        for cell, is_number, under in zip(cells, numeric, below, strict=False)
    )
    is_counting = len(cells) > 2 and cells in ([*map(str, range(len(cells)))], ["", *map(str, range(len(cells) - 1))])
    is_data = any(numeric) or re.search(r"\.(jpe?g|png)$", "".join(cells[:1]), re.IGNORECASE)
    return named_numbers or is_counting or not is_data


def _flat(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _flat(part, f"{name}.{key}" if name else key)
    else:
        yield name, "" if value is None else str(value).replace("'", "") if isinstance(value, list) else str(value)
