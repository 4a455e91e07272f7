"""One rule for putting samples on steps, in integer nanoseconds. Nothing is interpolated."""

from fractions import Fraction

import numpy as np

SECOND = 10**9


def step_times(start: int, stop: int, rate_hz: float) -> np.ndarray:
    """Returns the times of the steps from `start` up to and including `stop`, and then that of the next step."""
    period = SECOND / Fraction(rate_hz).limit_denominator(10**6)
    count = int((stop - start + 1) / period) + 2
    times = np.array([start + step * period.numerator // period.denominator for step in range(count + 1)], np.int64)
    return times[: np.searchsorted(times, stop, "right") + 1]


def observed(times: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns, for each of `step_times` but the last, the latest sample at or before it; -1 where there is none."""
    return np.searchsorted(times, steps[:-1], "right") - 1


def commanded(times: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns the first command from each step until the next, and failing that the latest before; or else -1."""
    firsts = np.searchsorted(times, steps)
    return np.where(firsts[:-1] < firsts[1:], firsts[:-1], firsts[:-1] - 1)
