"""What a terminal shows: progress bars, lines of status, sizes and tables."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def bar(
    description: str, over: Iterable[Any] | None = None, *, unit: str, total: int | None = None, initial: int = 0
) -> "tqdm[Any]":
    """Returns a bar on stderr with the time left. In a log file it stays quiet for short jobs and updates rarely.

    The total is by default the length of what it runs `over`.
    """
    live = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        over,
        desc=description,
        total=total,
        initial=initial,
        unit=unit if unit == "B" else f" {unit}",
        unit_scale=unit == "B",
        delay=0.3 if live else 2,
        mininterval=0.1 if live else 5,
        smoothing=0.05,
        dynamic_ncols=True,
        **({"disable": True} if sys.stderr is None else {}),  # As under pythonw, or in some services.
    )


def say(message: str) -> None:
    """Prints a line of status on stderr, clear of any bar."""
    if sys.stderr is not None:
        tqdm.write(message, file=sys.stderr)


def size_text(size: float) -> str:
    """Returns a count of bytes as in "28.4 MB"."""
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:,.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def table(rows: Sequence[Sequence[str]], *, widest: int = sys.maxsize) -> list[str]:
    """Returns indented lines whose cells stand in columns. A cell past `widest` does not widen its column."""
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
