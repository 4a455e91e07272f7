import numpy as np
import pytest
from log_files import MS, START, expected, jpeg

import robo_datasets as rd


@pytest.mark.parametrize("seed", range(40))
def test_align_follows_the_rule_to_the_nanosecond(seed):
    rng = np.random.default_rng(seed)
    rate, truth = [None, 7, 10, 30][seed % 4], {}
    for field, first in (("observation/a", 5), ("observation/b", 7), ("action", 0)):
        ticks = np.unique([first, 100 + first, *rng.integers(first, 100, rng.integers(3, 80))])
        truth[field] = [(START + int(tick) * 10 * MS + int(rng.integers(-1, 2)), n) for n, tick in enumerate(ticks)]
    truth["action"] = truth["action"][:-1]
    shuffled = {field: np.transpose(rng.permutation(samples)) for field, samples in truth.items()}
    episode, wanted = rd.align(shuffled, rate=rate), expected(truth, rate)
    assert {field: values.tolist() for field, values in episode.items()} == {field: wanted[field] for field in truth}


def test_steps_fall_on_the_first_camera_and_none_comes_before_the_first_command():
    frames = [jpeg(number) for number in range(4)]
    streams = {
        "observation/state": ([0, 15, 50], [[0.0], [1.0], [2.0]]),
        "observation/image": ([10, 20, 30, 40], frames),
        "action": ([22, 25, 41], [7, 8, 9]),
    }
    with pytest.warns(UserWarning, match="1 step before the first command"):
        episode = rd.align(streams)
    assert episode["observation/image"] == frames[1:]
    assert (episode["observation/state"].tolist(), episode["action"].tolist()) == ([[1]] * 3, [7, 8, 9])


@pytest.mark.parametrize(
    ("streams", "options", "message"),
    [
        ({"a": ([0.0, 0.1], [1, 2])}, {}, "whole nanoseconds"),
        ({"a": ([0, 1], [1])}, {}, "2 times and 1 values"),
        ({"a": ([0, 1], [1, 2])}, {"rate": 0}, "rate is 0"),
        ({"a": ([0, 1], [1, 2]), "b": ([5, 6], [1, 2])}, {"rate": 10}, "covered by all"),
        ({"a": ([START, START + 1], [1, 2]), "action": ([5, 6], [1, 2])}, {}, "commands of 'action'"),
        ({"a": ([0, 10**9], [1, 2])}, {"rate": 10, "max_age": 0.3}, "'a' is 0.400 s old at 0.400 s"),
    ],
)
def test_align_refuses(streams, options, message):
    with pytest.raises(rd.Error, match=message):
        rd.align(streams, **options)


@pytest.mark.parametrize("rounding", [np.floor, np.round])
@pytest.mark.parametrize("rate", [30, 15])
def test_rows_at_30_hz_stay_together_however_their_times_were_rounded(rate, rounding):
    times, rows = START + rounding(np.arange(31) * 1e9 / 30).astype(np.int64), np.arange(31)
    episode = rd.align({"observation/state": (times, rows), "action": (times, rows)}, rate=rate)
    assert episode["observation/state"].tolist() == episode["action"].tolist() == list(range(0, 31, 30 // rate))
