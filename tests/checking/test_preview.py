from fractions import Fraction

import av
import numpy as np
import pytest
import toy
from PIL import Image, ImageSequence

from robo_datasets.checking.preview import pictures


def flat(colours, size):
    return np.broadcast_to(np.array(colours, np.uint8)[:, None, None], (len(colours), *size, 3))


def ramp(steps, start=0):
    return [(start + 10 * step, 200 - 10 * step, 60) for step in range(steps)]


def decoded(file):
    with av.open(str(file)) as container:
        frames = list(container.decode(video=0))
        return container.streams.video[0].average_rate, np.stack([f.to_ndarray(format="rgb24") for f in frames])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [{"observation/a": flat(ramp(steps, start), (32, 48))} for steps, start in [(12, 0), (5, 100), (1, 50)]]
    return toy.build(tmp_path_factory.mktemp("data"), episodes, splits=["train", "eval", "train"], rate_hz=3.75)


@pytest.mark.parametrize("rate", [Fraction(15, 4), Fraction(30000, 1001), Fraction(1, 2)])
def test_mp4_has_every_frame_of_each_camera_at_the_exact_rate(cli, tmp_path, rate):
    left, right = ramp(9), ramp(9)[::-1]
    episode = {"observation/a": flat(left, (33, 47)), "observation/b": flat(right, (11, 20))}
    cli("preview", toy.build(tmp_path, [episode], rate_hz=float(rate)), "-o", tmp_path / "é 1.MP4")
    found_rate, frames = decoded(tmp_path / "é 1.MP4")
    assert (found_rate, frames.shape) == (rate, (9, 34, 47 + 60 + 1, 3))
    np.testing.assert_allclose(frames[:, 16, 16], left, atol=4)
    np.testing.assert_allclose(frames[:, 16, 80], right, atol=4)


@pytest.mark.parametrize(
    ("options", "colours"),
    [([], ramp(12)), (["--split", "eval"], ramp(5, 100)), (["--episodes", "1:"], ramp(5, 100) + ramp(1, 50))],
)
def test_the_chosen_episodes_play_in_turn(cli, folder, tmp_path, options, colours):
    cli("preview", folder, "-o", tmp_path / "new/a.mp4", *options)
    np.testing.assert_allclose(decoded(tmp_path / "new/a.mp4")[1][:, 8, 8], colours, atol=4)


def test_gif_keeps_colours_and_does_not_drift(cli, folder, tmp_path):
    cli("preview", folder, "-o", tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [(f.convert("RGB").getpixel((8, 8)), f.info["duration"]) for f in ImageSequence.Iterator(gif)]
        assert gif.info["loop"] == 0
    assert [colour for colour, _ in frames] == ramp(12)
    np.testing.assert_allclose(np.cumsum([length for _, length in frames]), np.arange(1, 13) * 1000 / 3.75, atol=10)


def test_a_fast_dataset_is_thinned_to_what_a_gif_can_play(cli, tmp_path):
    folder = toy.build(tmp_path, [{"observation/a": flat(ramp(12), (16, 16))}], rate_hz=100)
    assert "one step in 2" in cli("preview", folder, "-o", tmp_path / "a.gif").output
    with Image.open(tmp_path / "a.gif") as gif:
        assert [frame.info["duration"] for frame in ImageSequence.Iterator(gif)] == [20] * 6


def test_depth_is_grey_on_one_scale_and_a_missing_rate_is_reported(cli, tmp_path):
    depth = np.broadcast_to(np.array([1000, 2000, 3000], np.uint16)[:, None, None, None], (3, 16, 16, 1))
    folder = toy.build(tmp_path, [{"observation/depth": depth}], rate_hz=None)
    assert "plays at 10 Hz" in cli("preview", folder, "-o", tmp_path / "a.mp4").output
    np.testing.assert_allclose(decoded(tmp_path / "a.mp4")[1][:, 8, 8], [[0] * 3, [127] * 3, [255] * 3], atol=3)


def test_contact_sheet_shows_steps_in_reading_order(cli, folder, tmp_path):
    cli("preview", folder, "-o", tmp_path / "a.png")
    pixels = np.asarray(Image.open(tmp_path / "a.png")).reshape(-1, 3)
    first_seen = [np.flatnonzero((pixels == colour).all(axis=1))[0] for colour in ramp(12)]
    assert first_seen == sorted(first_seen)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("a.avi", [], "one of .mp4, .gif, .png, .html"),
        ("a.mp4", ["--episodes", "7"], "No episode 7"),
        ("a.html", ["--episodes", "0", "--split", "eval"], "No episode 0"),
        ("a.gif", ["--split", "evl"], "Did you mean 'eval'"),
        ("file/a.png", [], "Cannot write"),
        ("folder.mp4", [], "it is a folder"),
    ],
)
def test_a_bad_request_gets_a_short_error(cli, folder, tmp_path, output, options, message):
    (tmp_path / "file").touch()
    (tmp_path / "folder.mp4").mkdir()
    assert message in cli("preview", folder, "-o", tmp_path / output, *options, status=1).output
    assert sorted(file.name for file in tmp_path.iterdir()) == ["file", "folder.mp4"]


def test_a_video_needs_a_camera(cli, tmp_path):
    folder = toy.build(tmp_path, [{"action": np.zeros((3, 2), np.float32)}])
    assert "has no camera" in cli("preview", folder, "-o", tmp_path / "a.mp4", status=1).output


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a.png", "a.html"])
def test_an_interrupted_preview_leaves_the_old_file(cli, folder, tmp_path, monkeypatch, name):
    def interrupted(*arguments, whole=pictures.of_camera):
        yield next(whole(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(pictures, "of_camera", interrupted)
    (tmp_path / name).write_text("old")
    cli("preview", folder, "-o", tmp_path / name, status=130)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "old"}
