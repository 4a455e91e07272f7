import loader_data
import pytest
import toy
from loader_data import assert_same

import robo_datasets as rd

SAMPLE = {"a": 1, "a_is_pad": 2, "b": 3, "g/x": 4, "g/x_is_pad": 5, "g/y": 6}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"a": "b", "b": "a"}, ["b", "b_is_pad", "a", "g/x", "g/x_is_pad", "g/y"]),
        ({"g": "h", "g/x": "x"}, ["a", "a_is_pad", "b", "x", "x_is_pad", "h/y"]),
        ({"a": "c", "a_is_pad": "mask"}, ["c", "mask", "b", "g/x", "g/x_is_pad", "g/y"]),
    ],
)
def test_masks_follow_and_a_field_beats_its_group(names, expected):
    assert rd.Rename(names)(SAMPLE) == dict(zip(expected, SAMPLE.values(), strict=True))


@pytest.mark.parametrize(
    ("names", "message"), [({"a": "b"}, "both 'a' and 'b'"), ({"g/z": "z"}, "No field 'g/z'"), (["a"], "takes a dict")]
)
def test_nothing_is_lost_or_passed_over(names, message):
    with pytest.raises(rd.Error, match=message):
        rd.Rename(names)(SAMPLE)


def test_windows_are_renamed_as_their_samples_are(tmp_path):
    windows = rd.windows(toy.build(tmp_path, loader_data.source([3])), offsets=[-1, 0], pad="zero")
    for names in (
        {"observation": "seen", "action": "wide", "wide": "action"},
        {"step_index": "t"},
        {"action_is_pad": "wide_is_pad", "wide_is_pad": "action_is_pad"},
    ):
        assert_same(windows.map(rd.Rename(names))[0], rd.Rename(names)(windows[0]))
    with pytest.raises(rd.Error, match="Did you mean 'action'"):
        windows.map(rd.Rename({"actions": "move"}))
