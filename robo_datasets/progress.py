"""Progress bars for long work."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(
    description: str, *, total: int | None, unit: str, over: Iterable[Any] | None = None, initial: int = 0
) -> "tqdm[Any]":
    """Returns a bar on stderr with the time left. In a log file it stays quiet for short jobs and updates rarely."""
    live = sys.stderr.isatty()
    return tqdm(
        over,
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=0.3 if live else 2,
        mininterval=0.1 if live else 5,
        smoothing=0.05,
        dynamic_ncols=True,
    )
