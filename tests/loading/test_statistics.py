import json
import pickle

import numpy as np
import pytest
import toy

import robo_datasets as rd
from robo_datasets import files
from robo_datasets.loading import accumulator, statistics, statistics_cache
from robo_datasets.store.dataset import Dataset

KEYS = ("mean", "std", "min", "max", "q01", "q99")


def assert_as_numpy(found, steps):
    steps = np.where(np.isfinite(steps), steps.astype(np.float64), np.nan)
    expected = [reduce(steps, axis=0) for reduce in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    for key, values in zip(KEYS, [*expected, *np.nanquantile(steps, [0.01, 0.99], axis=0)], strict=True):
        assert (getattr(found, key).shape, getattr(found, key).dtype) == (values.shape, values.dtype)
        np.testing.assert_allclose(getattr(found, key), values, rtol=1e-11, atol=1e-13, err_msg=key)


def pooled(episodes, field):
    return np.concatenate([episode[field] for episode in episodes])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    rng = np.random.default_rng(0)
    episodes = [
        {
            **toy.episode(steps, seed),
            "observation/points": rng.normal(size=(steps, 4, 2)).astype(np.float32),
            "reward": rng.integers(-(2**30), 2**30, steps),
            "language_instruction": "push",
        }
        for seed, steps in enumerate([1, 130, 40, 7, 222])
    ]
    splits = ["train", "train", "eval", "train", "train"]
    return toy.build(tmp_path_factory.mktemp("statistics"), episodes, splits=splits), episodes


def test_train_steps_are_pooled_by_default(built):
    folder, episodes = built
    stats = rd.statistics(folder)
    assert set(stats) == {"observation/state", "observation/points", "action", "reward"}
    for field in stats:
        assert_as_numpy(stats[field], pooled(episodes[:2] + episodes[3:], field))
    assert_as_numpy(rd.statistics(folder, split="all")["action"], pooled(episodes, "action"))
    assert_as_numpy(rd.statistics(folder, episodes=[0])["action"], episodes[0]["action"])
    assert set(rd.statistics(folder, fields=["observation"])) == {"observation/state", "observation/points"}


def test_shards_and_run_lengths_change_nothing(built, tmp_path, monkeypatch):
    _, episodes = built
    one, many = (rd.statistics(toy.build(tmp_path / str(n), episodes, num_shards=n))["action"] for n in (1, 5))
    for key in KEYS:
        np.testing.assert_array_equal(getattr(one, key), getattr(many, key))
    monkeypatch.setattr(statistics, "_RUN_VALUES", 34)
    assert_as_numpy(rd.statistics(tmp_path / "5/toy")["action"], pooled(episodes, "action"))


@pytest.mark.parametrize("seed", range(25))
def test_any_runs_of_any_values_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    steps = rng.standard_cauchy((rng.integers(1, 3000), 3)).round(rng.integers(0, 4)).astype(np.float32)
    steps = np.sort(steps, axis=0) if seed % 2 else steps
    steps[1:][rng.random(len(steps) - 1) < rng.random(), 0] = np.nan
    pool = accumulator.Accumulator((3,), len(steps))
    for run in np.array_split(steps, rng.integers(1, min(len(steps), 50) + 1)):
        pool.add(run)
    assert_as_numpy(pool.result(), steps)


def test_past_the_exact_limit_only_quantiles_are_estimates(monkeypatch):
    monkeypatch.setattr(accumulator, "EXACT_STEPS", 100_000)
    steps = np.arange(1_000_000, dtype=np.float32)[:, None]
    pool = accumulator.Accumulator((1,), len(steps))
    for run in np.array_split(steps, 7):
        pool.add(run)
    result = pool.result()
    assert (result.min, result.max, result.mean) == (0, 999_999, pytest.approx(499_999.5, rel=1e-12))
    # Six standard errors of a sample's quantile, in rank.
    assert [result.q01[0], result.q99[0]] == pytest.approx([1e4, 99e4], abs=6e6 * (0.01 * 0.99 / 100_000) ** 0.5)


def test_small_movements_far_from_zero_keep_their_spread(tmp_path):
    state = (20_000 + np.random.default_rng(0).integers(-2, 3, (3000, 2))).astype(np.float32)
    folder = toy.build(tmp_path, [{"observation/state": part} for part in np.split(state, 3)])
    assert_as_numpy(rd.statistics(folder)["observation/state"], state)


def test_nan_is_counted_and_left_out(tmp_path, cli):
    action = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    action[3, 0], action[4, 0], action[:, 2] = np.nan, np.inf, np.nan
    folder = toy.build(tmp_path, [{"action": action}])
    with pytest.warns(UserWarning, match="52 NaN or infinite values.*dimensions 0, 2 of 'action'"):
        rd.statistics(folder).save(tmp_path / "stats.json")
    assert "NaN" not in (tmp_path / "stats.json").read_text()
    stats = rd.Statistics.load(tmp_path / "stats.json")
    with pytest.warns(RuntimeWarning):
        assert_as_numpy(stats["action"], action)
    with pytest.raises(rd.Error, match="dimension 2 of 'action' are not finite"):
        rd.Normalize(stats)
    assert np.isfinite(rd.Normalize(stats, mask=[True, True, False])({"action": action[0]})["action"][:2]).all()
    with pytest.warns(UserWarning):
        assert "dimension 2" in cli("export", "norm-stats", folder, "-o", tmp_path / "out.json", status=1).output
    assert not (tmp_path / "out.json").exists()


def delta_actions(sample):
    state = sample["observation/state"][0]
    return {**sample, "action": sample["action"] - state[:2], "first": state}


def test_windows_are_pooled_after_their_transforms_and_no_image_is_read(built, monkeypatch):
    offsets = {"observation/image": [0], "observation/state": [0], "action": range(5), "reward": [0, 1]}
    chunks = rd.windows(built[0], split="train", offsets=offsets, pad="edge").map(delta_actions)
    samples = [chunks[index] for index in range(len(chunks))]
    fetched, fetch = set(), Dataset.fetch

    def watched(self, requests):
        fetched.update(request[1] for request in requests)
        return fetch(self, requests)

    monkeypatch.setattr(Dataset, "fetch", watched)
    stats = rd.statistics(chunks.map(rd.Resize((4, 4))))
    rd.statistics(built[0])
    assert "action" in fetched and "observation/image" not in fetched
    assert set(stats) == {"observation/state", "action", "reward", "first"}
    for field in ("observation/state", "action", "reward"):
        assert_as_numpy(stats[field], pooled(samples, field))
    assert_as_numpy(stats["first"], np.stack([sample["first"] for sample in samples]))


def test_a_transform_that_takes_a_camera_gets_it(built):
    folder, episodes = built
    clips = rd.windows(folder, split="eval", length=1, fields=["observation/image"])
    stats = rd.statistics(clips.map(lambda sample: {**sample, "corner": sample["observation/image"][:, 0, 0]}))
    assert list(stats) == ["corner"]
    assert_as_numpy(stats["corner"], episodes[2]["observation/image"][:, 0, 0])


def brightened(sample):
    frames = [value for name, value in sample.items() if name.endswith("image")]
    return {**sample, "action": sample["action"] + sum(each.mean() for each in frames)}


def stacked(sample):
    frames = np.stack([value for name, value in sample.items() if name.endswith("image")])
    return {"action": sample["action"] * frames.max()}


@pytest.mark.parametrize("transform", [brightened, stacked])
def test_a_transform_that_searches_for_cameras_gets_them(built, transform):
    clips = rd.windows(built[0], length=2, fields=["observation/image", "action"]).map(transform)
    assert_as_numpy(rd.statistics(clips)["action"], pooled(list(clips), "action"))


def test_a_step_as_wide_as_its_window_is_long_keeps_its_dimensions(tmp_path):
    episode = toy.episode(9)
    clips = rd.windows(toy.build(tmp_path, [episode]), length=2).map(
        lambda s: {**s, "action": s["action"][-1], "observation/state": s["observation/state"][-1, :2]}
    )
    stats = rd.statistics(clips)
    assert stats["action"].mean.shape == stats["observation/state"].mean.shape == (2,)
    assert_as_numpy(stats["action"], episode["action"][1:])
    assert_as_numpy(stats["observation/state"], episode["observation/state"][1:, :2])


def test_bad_requests(built):
    folder, _ = built
    for options, message in [
        ({"fields": ["observation/image"]}, "camera or text"),
        ({"fields": ["acton"]}, "Did you mean 'action'"),
        ({"split": "val"}, "Did you mean 'eval'"),
    ]:
        with pytest.raises(rd.Error, match=message):
            rd.statistics(folder, **options)
    with pytest.raises(rd.Error, match="a dataset's name, rd.windows or rd.mix"):
        rd.statistics(rd.episodes(folder))
    with pytest.raises(rd.Error, match="their own split"):
        rd.statistics(rd.windows(folder, length=2), episodes=np.arange(2))


def test_saving_and_pickling_are_exact(built, tmp_path):
    stats = rd.statistics(built[0])
    stats = dict(stats)
    # Fields that have openpi's names, with and without the field that the name usually stands for.
    stats["state"], stats["actions"] = stats["reward"], stats.pop("action")
    stats = rd.Statistics(stats)
    stats.save(tmp_path / "new folder/é.json")
    for copy in rd.Statistics.load(tmp_path / "new folder/é.json"), pickle.loads(pickle.dumps(stats)):
        assert list(copy) == list(stats)
        for field in stats:
            for key in KEYS:
                np.testing.assert_array_equal(getattr(copy[field], key), getattr(stats[field], key), strict=True)


def test_norm_stats_export_has_openpis_names_both_ways(built, tmp_path, cli):
    folder, episodes = built
    cli("export", "norm-stats", folder, "-o", tmp_path, "--episodes", "1,4")
    written = json.loads((tmp_path / "norm_stats.json").read_text())["norm_stats"]
    assert {key: list(entry) for key, entry in written.items()} == {
        key: ["mean", "std", "q01", "q99"] for key in ("state", "actions")
    }
    stats = rd.Statistics.load(tmp_path)
    for ours, theirs in (("observation/state", "state"), ("action", "actions")):
        np.testing.assert_allclose(written[theirs]["std"], pooled(episodes[1::3], ours).astype(float).std(axis=0))
        assert stats[ours].std.tolist() == written[theirs]["std"] and stats[ours].min is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "holds no statistics"),
        ('{"norm_stats": {"state": {"mean": [0]}}}', "has no 'std'"),
        ('{"norm_stats": {"state": {"mean": [0], "std": [1, 1]}}}', r"'std' has shape \[2\] but 'mean' has \[1\]"),
        ('{"norm_stats": {"state": {"mean": ["a"], "std": [1]}}}', "not an array of numbers"),
        ('{"norm_stats": {"state": {"mean": [0], "std": [-1]}}}', "negative"),
    ],
)
def test_damaged_files_are_named(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(rd.Error, match=f"bad.json.*{message}"):
        rd.Statistics.load(tmp_path / "bad.json")


@pytest.mark.parametrize("name", ["libero.json", "padded-32.json"])
def test_real_openpi_files_load_even_as_windows_saves_them(recordings, tmp_path, name):
    text = (recordings / "norm_stats" / name).read_text()
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    stats, expected = rd.Statistics.load(tmp_path / name), json.loads(text)["norm_stats"]
    assert stats["observation/state"].mean.tolist() == expected["state"]["mean"]
    assert stats["action"].q99.tolist() == expected["actions"]["q99"]


def test_real_pusht_equals_numpy_on_the_source(recordings, real_pusht):
    import zarr

    [source] = [path.parent for path in (recordings / "zarr/pusht").rglob("data")]
    root = zarr.open_group(source, mode="r")
    episodes = np.split(root["data/action"][:], root["meta/episode_ends"][:-1])
    train = [episode for index, episode in enumerate(episodes) if index not in (18, 90, 134, 157)]
    assert_as_numpy(rd.statistics(real_pusht)["action"], np.concatenate(train))


@pytest.fixture
def user_cache(monkeypatch, tmp_path):
    """Makes the statistics of any dataset worth keeping."""
    monkeypatch.setattr(statistics_cache, "LEAST_STEPS", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/robo_datasets"


def test_small_datasets_leave_no_file(built):
    rd.statistics(built[0])
    assert not list(built[0].glob(".robo_statistics*"))


@pytest.mark.parametrize("is_read_only", [False, True])
def test_kept_statistics_are_the_same_and_read_no_step(user_cache, tmp_path, monkeypatch, is_read_only):
    folder, write = toy.build(tmp_path, [toy.episode(5) | {"reward": np.arange(5)}]), files.write

    def refuse(file, content):
        if is_read_only and file.parent == folder:
            raise PermissionError(file)
        write(file, content)

    monkeypatch.setattr(files, "write", refuse)
    first = rd.statistics(folder)
    [file] = (user_cache if is_read_only else folder).glob(".robo_statistics*")
    file.write_text("{")
    rd.statistics(folder)
    monkeypatch.delattr(Dataset, "read_many")
    again = rd.statistics(folder)
    assert repr(again) == repr(first)
    for name, field in first.items():
        np.testing.assert_equal(vars(again[name]), vars(field))


def test_statistics_need_no_place_to_be_kept(user_cache, tmp_path, monkeypatch):
    def refuse(file, content):
        raise PermissionError(file)

    folder = toy.build(tmp_path, [toy.episode(5)])
    monkeypatch.setattr(files, "write", refuse)
    assert_as_numpy(rd.statistics(folder)["action"], toy.episode(5)["action"])


def test_kept_statistics_follow_the_choice_and_a_rebuild(user_cache, tmp_path):
    def build(*values):
        episodes = [{"action": np.full((2, 1), value, np.float32), "reward": np.zeros(2)} for value in values]
        toy.build(tmp_path, episodes, overwrite=True)

    def mean(**choice):
        return rd.statistics("toy", data_dir=tmp_path, **choice)["action"].mean.item()

    build(1, 3)
    assert (mean(fields=["action"]), mean(), mean(episodes=[0]), mean(episodes=[1])) == (2, 2, 1, 3)
    assert "reward" in rd.statistics("toy", data_dir=tmp_path)
    build(2, 4)
    assert mean() == 3


def test_every_call_warns_of_values_that_are_left_out(user_cache, tmp_path):
    folder = toy.build(tmp_path, [{"action": np.float32([[1], [np.nan]])}])
    for _ in range(2):
        with pytest.warns(UserWarning, match="1 NaN or infinite value"):
            rd.statistics(folder)
