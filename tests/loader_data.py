"""Datasets for the loader's tests, and the plain slicing that windows must equal."""

import numpy as np
import toy

LENGTHS = [9, 1, 30, 4, 17, 2, 75, 12]
SPLITS = ["train", "train", "train", "eval", "train", "eval", "train", "train"]


def source(lengths=LENGTHS, size=(8, 12), seed=0):
    """Episodes with every kind of field. `wide` and the text take several blocks in a long episode."""
    episodes = []
    for number, steps in enumerate(lengths):
        rng = np.random.default_rng([seed, number])
        episodes.append(
            toy.episode(steps, seed=1000 * seed + number, size=size)
            | {
                "observation/depth": rng.integers(0, 65536, (steps, *size, 1), dtype=np.uint16),
                "wide": rng.integers(-(2**40), 2**40, (steps, 700)),
                "language_instruction": np.array([f"é {number} {step // 3}" for step in range(steps)], object),
                "is_first": np.arange(steps) == 0,
                "is_last": np.arange(steps) == steps - 1,
            }
        )
    return episodes


def sliced(episodes, index, anchor, offsets, pads=None):
    """One window, step by step."""
    sample = {"episode_index": np.array(index), "step_index": np.array(anchor)}
    for name, steps in offsets.items():
        column = episodes[index][name]
        outside = np.array([not 0 <= anchor + step < len(column) for step in steps])
        values = column[[min(max(anchor + step, 0), len(column) - 1) for step in steps]]
        if pads and pads.get(name) == "zero":
            values[outside] = "" if values.dtype == object else 0
        sample |= {name: values, name + "_is_pad": outside}
    return sample


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


def assert_same_batches(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


def samples(batches):
    """Unstacks batches."""
    for batch in batches:
        for row in range(len(batch["step_index"])):
            yield {name: values[row, ...] for name, values in batch.items()}


def places(samples):
    return [(int(sample["episode_index"]), int(sample["step_index"])) for sample in samples]
