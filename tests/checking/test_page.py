import base64
import json
import re

import numpy as np
import pytest
import toy
from browser import Browser

import robo_datasets as rd
from robo_datasets.checking import survey
from robo_datasets.checking.preview import page

HOSTILE = "</script><script>window.hit = 1</script><img src=x onerror='window.hit = 1'><!-- $data é"
PIXEL = """(() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d"), video = document.querySelector("video");
  context.drawImage(video, video.videoWidth / 4, video.videoHeight / 2, 1, 1, 0, 0, 1, 1);
  return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
})()"""
READY = "document.querySelector('video').readyState >= 2 && !document.querySelector('video').seeking"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Step t shows the colour (10 t, 200, 30) and has the action (t, episode)."""
    episodes = []
    for number in range(3):
        frames = np.zeros((20, 31, 45, 3), np.uint8)
        frames[:, :, :30] = np.array([(10 * step, 200, 30) for step in range(20)])[:, None, None]
        action = np.array([(step, number) for step in range(20)], np.float32)
        episodes.append(
            {
                "observation/image": frames,
                "observation/state": np.full((20, 1), np.nan if number == 1 else number, np.float32),
                "action": rd.Column(action, names=["reach", HOSTILE]),
                "language_instruction": np.array([HOSTILE] * 10 + ["let go"] * 10),
            }
        )
    return toy.build(tmp_path_factory.mktemp("data"), episodes, splits=["train", "train", "eval"], rate_hz=29.97)


def content(file):
    return json.loads(re.search('type="application/json">(.*?)</script>', file.read_text(encoding="utf-8"))[1])


def seek(browser, frame):
    browser.evaluate(
        f"{{ const s = document.querySelector('#seek'); s.value = {frame}; s.dispatchEvent(new Event('input')) }}"
    )


def test_picture_plots_and_instruction_follow_the_playhead(cli, browser, folder, tmp_path):
    cli("preview", folder, "-o", tmp_path / "a.html")
    browser.open(tmp_path / "a.html")
    browser.evaluate("document.querySelectorAll('#tabs button')[2].click()")
    for step in (13, 4, 19):
        browser.wait_for(READY)
        seek(browser, step)
        browser.wait_for(f"{READY} && Math.abs({PIXEL}[0] - {10 * step}) < 5")
        np.testing.assert_allclose(browser.evaluate(PIXEL), (10 * step, 200, 30), atol=4)
        assert browser.text(".legend").split("\n") == ["reach", str(step), HOSTILE, "2"]
        assert browser.evaluate("document.querySelector('.playhead').getAttribute('x1')") == str(step)
        assert browser.text("#instruction") == (HOSTILE if step < 10 else "let go")

    seek(browser, 0)
    browser.evaluate("document.querySelector('#play').click()")
    browser.wait_for("document.querySelector('video').paused && document.querySelector('#play').innerText == 'Play'")
    assert browser.text("#position") == "step 19 · 0.63 s"
    assert "observation/state holds 20 NaN or infinite values" in browser.text("#findings")
    assert "Episode 1." in browser.text("#findings")
    assert browser.evaluate("[window.hit ?? 0, document.scripts.length, document.images.length]") == [0, 2, 0]
    assert browser.faults() == []


def test_the_page_fits_a_phone(cli, browser, folder, tmp_path):
    cli("preview", folder, "-o", tmp_path / "a.html")
    browser.open(tmp_path / "a.html", width=360)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360


def test_plots_play_without_a_camera(cli, browser, tmp_path):
    folder = toy.build(tmp_path, [{"action": np.arange(5, dtype=np.float32)}], rate_hz=None)
    cli("preview", folder, "-o", tmp_path / "a.html")
    browser.open(tmp_path / "a.html")
    browser.evaluate("document.querySelector('#play').click()")
    browser.wait_for("document.querySelector('#play').innerText == 'Play'")
    assert browser.text(".legend").split() == ["action", "4"]
    assert "No rate is known" in browser.text("#sampling")
    assert browser.faults() == []


def test_chromium_plays_the_mp4_in_its_true_colours(cli, browser, folder, tmp_path):
    cli("preview", folder, "-o", tmp_path / "a.mp4")
    source = "data:video/mp4;base64," + base64.b64encode((tmp_path / "a.mp4").read_bytes()).decode()
    (tmp_path / "a.html").write_text(f'<video muted autoplay src="{source}"></video>')
    browser.open(tmp_path / "a.html")
    browser.wait_for("document.querySelector('video').ended || document.querySelector('video').error")
    assert browser.evaluate("document.querySelector('video').duration") == pytest.approx(20 / 29.97, abs=1e-3)
    np.testing.assert_allclose(browser.evaluate(PIXEL), (190, 200, 30), atol=4)


def test_split_sets_what_is_checked_and_episodes_what_plays(cli, folder, tmp_path):
    cli("preview", folder, "-o", tmp_path / "a.html", "--split", "train", "--episodes", "0")
    found = content(tmp_path / "a.html")
    assert found["splits"] == [["train", 2, 40, 20, 20, 20]]
    assert [clip["index"] for clip in found["clips"]] == [0]
    reach = found["distributions"][0]["dimensions"][0]
    assert (reach["name"], reach["counts"], reach["min"], reach["max"], reach["mean"]) == (
        "reach",
        [2] * 20,
        0,
        19,
        9.5,
    )
    assert reach["std"] == pytest.approx(np.arange(20).std())


def test_the_page_says_what_it_left_out(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLE_STEPS", 20)
    for name, value in {"_CLIP_FRAMES": 7, "_MAX_CLIPS": 2, "_HISTOGRAMS": 2}.items():
        monkeypatch.setattr(page, name, value)
    cli("preview", folder, "-o", tmp_path / "a.html", "--episodes", "0:")
    found = content(tmp_path / "a.html")
    assert [clip["plots"][0]["lines"][0] for clip in found["clips"]] == [[0, 3, 6, 9, 12, 15, 18]] * 2
    reach, said = found["distributions"][0]["dimensions"][0], " ".join(found["sampling"])
    assert (reach["min"], reach["max"]) == (0, 19)
    assert f"a random {sum(reach['counts'])} of the 60 steps" in said
    assert "left out of the player: 1 episode" in said
    assert "not drawn, to keep the page small: observation/state" in said


def test_real_pusht_page_is_small_and_clean(cli, browser, real_pusht, tmp_path):
    cli("preview", real_pusht, "-o", tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 10e6
    browser.open(tmp_path / "a.html")
    browser.wait_for(READY)
    assert browser.text("#verdict") == "The checks found nothing wrong"
    assert "25,650" in browser.text("#totals")
    assert browser.faults() == []
