import base64
import json
import re
import shlex
import subprocess
import typing

import numpy as np
import pytest
import toy
from browser import Browser
from motions import moving_episode

import robo_datasets as rd
from robo_datasets.checking import survey
from robo_datasets.checking.findings import Kind
from robo_datasets.checking.preview import page
from robo_datasets.checking.preview.preview import write_preview
from robo_datasets.store.dataset import Dataset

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
    assert "Episode 1\n" in browser.text("#findings")
    assert browser.evaluate("[window.hit ?? 0, document.scripts.length, document.images.length]") == [0, 2, 0]
    assert browser.faults() == []


def box(browser, selector):
    return browser.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")


def shown_lines(browser):
    return browser.evaluate(
        "[...document.querySelector('.plot').querySelectorAll('path')].map(p => !!p.getTotalLength())"
    )


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A dataset with every kind of finding, in a folder whose name a shell would misread, and its page."""
    episodes = [moving_episode(seed) for seed in range(11)]
    episodes[1] = episodes[2] = episodes[0]
    episodes[3]["observation/state"][7, 0] = np.nan
    episodes[3]["observation/image"][:] = 0
    episodes[4]["observation/image"][:] = episodes[4]["observation/image"][0]
    episodes[5]["observation/image"] = episodes[5]["observation/image"][::2].repeat(2, axis=0)
    episodes[6]["timestamp"] *= 20 / 18.5
    episodes[7]["action"][:-1] = episodes[7]["observation/state"][1:]
    episodes[10]["action"][9, 0] = 500
    for name in ("action", "observation/state"):
        episodes[8][name][:] = 0.5
        episodes[9][name][:15] = episodes[9][name][15]
    for episode in episodes:
        episode["joints"] = rd.Column(
            np.arange(40.0)[:, None] * np.arange(26) / -7e5, names=[*map("j_{}".format, range(26))]
        )
    data_dir = tmp_path_factory.mktemp("data") / "it's $(my) data"
    folder = toy.build(data_dir, episodes, splits=["train", "eval"] + ["train"] * 9, rate_hz=20)
    write_preview(Dataset(folder), data_dir / "a.html", episodes="0,6")
    return data_dir / "a.html"


def test_every_kind_of_finding_is_drawn_with_its_episodes(browser, faulty):
    browser.open(faulty)
    rows = "[...document.querySelectorAll('#findings .finding')]"
    drawn = browser.evaluate(f"{rows}.map(row => ['.tag', 'code'].map(part => row.querySelector(part).innerText))")
    assert drawn == [
        ["Shared by splits", "0:3"],
        ["Duplicates", "0,2"],
        ["NaN", "3"],
        ["Blank camera", "3"],
        ["Frozen camera", "4"],
        ["Repeated frames", "5"],
        ["Other rate", "6"],
        ["Action is state", "7"],
        ["No movement", "8"],
        ["Idle steps", "9"],
        ["Outliers", "10"],
        ["Constant", "0:11"],
    ]
    assert {each["kind"] for each in content(faulty)["findings"]} == {*typing.get_args(Kind)} - {"sampled"}
    assert "Identical: 0 = 1 = 2" in browser.text("#findings")
    assert browser.faults() == []


def marked_command(browser, faulty):
    browser.open(faulty)
    assert browser.evaluate("document.querySelector('#run').hidden")
    for row in (1, 3, 10):  # The copies, the episode with NaN, and trimming.
        browser.click(f"#findings .finding:nth-of-type({row}) button")
    browser.click("#tabs button:nth-child(2)")
    browser.click("#mark")
    return browser.text("#command")


def test_marks_become_a_command_that_a_shell_reads_whole(browser, faulty):
    folder, options = str(faulty.parent), ["--name", "toy_clean", "--exclude", "1:4,6", "--trim-idle"]
    command = marked_command(browser, faulty)
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True).stdout
    assert words.splitlines() == ["robo-datasets", "build", f"{folder}/toy/1.0.0", "--data-dir", folder, *options]
    browser.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    browser.call("Emulation.setFocusEmulationEnabled", enabled=True)
    browser.click("#copy")
    browser.wait_for("document.querySelector('#copy').innerText != 'Copy'")
    assert browser.evaluate("navigator.clipboard.readText()") == command


def test_the_program_takes_the_command_of_the_page(cli, browser, faulty):
    cli(*shlex.split(marked_command(browser, faulty))[1:], "--workers", 1)
    clean = Dataset("toy_clean", faulty.parent)
    lengths = dict(zip(clean.episode_indices.tolist(), clean.lengths.tolist(), strict=True))
    assert lengths == {0: 40, 4: 40, 5: 40, 7: 40, 9: 25, 10: 40}  # Nothing moves in episode 8.
    kinds = {finding["kind"] for finding in rd.info(clean.folder, check=True)["findings"]}
    assert kinds == {"frozen", "repeats", "echo", "outlier", "constant"}


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("#marked", "3; ls", "Cannot read"),
        ("#marked", "11", "no episode 11"),
        ("#marked", "0:", "none would be left"),
        ("#new-name", "$(ls)", "lower-case letters"),
    ],
)
def test_bad_marks_give_no_command(browser, faulty, field, text, message):
    browser.open(faulty)
    browser.click("#trim")
    browser.click(field)
    browser.call("Input.insertText", text=text)
    assert message in browser.text("#fix-state")
    assert browser.text("#command") == ""


def test_one_click_shows_a_line_alone_in_every_episode_and_hovering_marks_it(browser, faulty):
    browser.open(faulty)
    browser.click(".legend button:nth-child(2)")
    assert browser.evaluate("document.querySelector('path:nth-child(2)').matches('.lit')")
    browser.click("#tabs button:nth-child(2)")
    assert shown_lines(browser) == [False, True, False]
    browser.click(".legend button:nth-child(1)", modifiers=8)  # With shift.
    assert shown_lines(browser) == [True, True, False]
    for _ in range(2):
        browser.click(".legend button:nth-child(3)")
    assert shown_lines(browser) == [True, True, True]


def test_a_drag_past_the_edge_stays_on_the_last_step_at_its_stored_time(browser, faulty):
    browser.open(faulty)
    browser.click("#tabs button:nth-child(2)")
    browser.wait_for(READY)
    x, y = browser.point(".plot svg")
    beyond = box(browser, ".plot svg")["right"] + 40
    for kind, at in [("mousePressed", x), ("mouseMoved", x + 9), ("mouseMoved", beyond), ("mouseReleased", beyond)]:
        browser.mouse(kind, at, y)
    assert browser.text("#position") == f"step 39 · {39 / 18.5:.2f} s"
    assert browser.evaluate("String(getSelection())") == ""
    assert browser.text(".x-axis").split("\n") == ["step 0 · 0.00 s", "step 39 · 2.11 s"]
    action = moving_episode(6)["action"]
    np.testing.assert_allclose([*map(float, browser.text(".y-axis").split())], [action.max(), action.min()], atol=1e-3)


@pytest.mark.parametrize("width", [320, 600, 800])
def test_a_narrow_window_keeps_the_slider_the_video_and_the_labels(browser, faulty, width):
    browser.open(faulty, width=width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    browser.point(".plot:last-child svg")
    video, plot = box(browser, "video"), box(browser, ".plot:last-child svg")
    assert video["top"] >= 0
    assert video["right"] <= plot["left"] or box(browser, "#stage")["bottom"] <= plot["top"]
    assert box(browser, "#seek")["width"] > 240
    seek(browser, 39)
    assert browser.evaluate("[...document.querySelectorAll('.legend span')].every(e => e.scrollWidth <= e.clientWidth)")


def test_the_header_counts_what_the_build_skipped_and_warned_of(cli, browser, tmp_path):
    episodes = [moving_episode(seed) for seed in range(5)]
    for episode in episodes[2:]:
        episode["action"] = episode["action"][:9]
    folder = toy.build(tmp_path, episodes, skip_bad=True)
    manifest = json.loads((folder / "robo_manifest.json").read_text())
    manifest |= {"rate_hz": 20, "notes": [{"kind": "warning", "text": "the masks name absent demos"}]}
    (folder / "robo_manifest.json").write_text(json.dumps(manifest))
    cli("preview", folder, "-o", tmp_path / "a.html")
    browser.open(tmp_path / "a.html")
    assert browser.text("#verdict") == "3 skipped episodes and 1 build warning to weigh before training"
    for text in ("3 skipped", manifest["skipped"][0]["reason"], "episode_2, episode_3, episode_4", "absent demos"):
        assert browser.text("#build-faults").count(text) == 1


def test_every_field_is_plotted_or_named(cli, browser, tmp_path):
    episode = {f"field_{number}": np.arange(3.0) for number in range(14)} | {"wide": np.ones((3, 200))}
    cli("preview", toy.build(tmp_path, [episode]), "-o", tmp_path / "a.html")
    browser.open(tmp_path / "a.html")
    assert browser.evaluate("document.querySelectorAll('.plot').length") == 14
    assert browser.text("#unplotted") == "Not plotted, for lack of room: wide."


def test_hours_of_video_stay_within_the_budget(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_VIDEO_BYTES", 30_000)
    folder = toy.build(tmp_path, [toy.episode(100, size=(32, 32))], rate_hz=0.005)
    cli("preview", folder, "-o", tmp_path / "a.html")
    [clip] = content(tmp_path / "a.html")["clips"]
    assert len(base64.b64decode(clip["video"])) < 36_000
    assert (clip["speed"], clip["seconds"][-1]) == (400, 99 * 200)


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
