"""Seeded orders made of integer arithmetic alone, so that no library version or machine can change them.

Runs resume from a seed and a step: changing any result of this file breaks their checkpoints.
"""

import hashlib
import math

import numpy as np

_ROUNDS = 8


def key(*parts: int | str) -> int:
    """Returns 64 bits that stand for the parts."""
    return int.from_bytes(hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def _scramble(values: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's output function: a bijection on uint64."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def shuffled(count: int, seed: int) -> np.ndarray:
    """Returns a whole permutation of range(count)."""
    return np.argsort(_scramble(np.arange(count, dtype=np.uint64), seed))


def permute(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns what a permutation of range(count) holds at these positions, without building it.

    A Feistel network permutes the smallest square that holds the range. A result past the range goes through again.
    """
    side = np.uint64(math.isqrt(count) + 1)
    salts = [key(seed, number) for number in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        high, low = np.divmod(values[pending], side)
        for salt in salts:
            high, low = low, (high + (_scramble(low, salt) >> np.uint64(1))) % side
        values[pending] = high * side + low
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)
