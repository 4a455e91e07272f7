import collections
import itertools
import pickle

import loader_data
import numpy as np
import pytest
import toy
from loader_data import assert_same, assert_same_batches, places, samples, sliced

import robo_datasets as rd
from robo_datasets.store.dataset import Dataset

SOURCES = [loader_data.source([40, 25, 37], seed=1), loader_data.source([5, 9], seed=2)]
OFFSETS = {"observation/image": [0, 1], "action": [0, 1]}
SHUFFLES = [{"shuffle": "global"}, {"shuffle": None}, {"shuffle": "block", "memory_budget": 30_000}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mix")
    return [toy.build(root, source, name=name) for source, name in zip(SOURCES, ["large", "small"], strict=True)]


@pytest.fixture
def sources(folders):
    return [rd.windows(folder, offsets=OFFSETS) for folder in folders]  # 99 and 12 windows.


@pytest.mark.parametrize("options", SHUFFLES)
def test_weights_are_shares_of_samples_and_a_source_ends_before_it_repeats(sources, options):
    found = list(samples(itertools.islice(rd.batches(rd.mix(sources, [0.3, 0.7]), 32, **options), 32)))
    assert collections.Counter(int(sample["dataset_index"]) for sample in found) == {0: 307, 1: 717}
    for number, source in enumerate(sources):
        drawn = places(sample for sample in found if sample["dataset_index"] == number)
        for epoch in range(3):
            assert sorted(drawn[epoch * len(source) : (epoch + 1) * len(source)]) == places(source)
    for sample, place in zip(found, places(found), strict=True):
        assert_same(sample, sliced(SOURCES[sample.pop("dataset_index")], *place, OFFSETS))


@pytest.mark.parametrize("options", SHUFFLES)
def test_a_mix_resumes_exactly(sources, options):
    mixed = rd.mix(sources, [2, 1]).random_map(lambda sample, rng: sample | {"draw": rng.random()})
    options = options | {"epochs": 24, "rank": 1, "world_size": 2}
    whole = list(rd.batches(mixed, 25, **options))
    assert len(whole) == 48
    assert len({draw for batch in whole for draw in batch["draw"]}) == 48 * 25
    for step in (1, 40, 41):
        assert_same_batches(rd.batches(mixed, 25, start_step=step, workers=0, **options), whole[step:])


def test_ranks_take_different_windows_of_every_source(sources):
    ranks = [next(iter(rd.batches(rd.mix(sources, [5, 1]), 16, rank=rank, world_size=2))) for rank in range(2)]
    assert [set(batch["dataset_index"]) for batch in ranks] == [{0, 1}, {0, 1}]
    assert len({sample["action"].tobytes() for sample in samples(ranks)}) == 32


def test_default_weights_follow_the_sizes_and_zero_leaves_a_source_out(sources):
    def share(mixed):
        return np.mean([batch["dataset_index"] for batch in itertools.islice(rd.batches(mixed, 64), 16)])

    assert share(rd.mix(sources)) == pytest.approx(12 / 111, abs=0.002)
    assert (share(rd.mix(sources, [0, 1])), share(rd.mix(sources, [1, 0]))) == (1, 0)


def test_fields_that_differ_are_refused_with_the_transform_that_mends_them(folders, sources):
    large, small = sources
    with pytest.raises(rd.Error, match=r"\(large\).*\(small\).*'observation/image'.*rd.Resize\(\(8, 12\)\)"):
        rd.mix([large, small.map(rd.Resize((4, 4)))])
    with pytest.raises(rd.Error, match=r"'action' is float32 \[2, 2\].*float32 \[2, 1\].*rd.Pack\(.*width=2"):
        rd.mix([large, small.map(lambda sample: sample | {"action": sample["action"][:, :1]})])
    with pytest.raises(rd.Error, match="'action'.*same length or offsets"):
        rd.mix([large, rd.windows(folders[1], offsets=OFFSETS | {"action": [0]})])
    with pytest.raises(rd.Error, match="'wide' is absent.*fields="):
        rd.mix([large, rd.windows(folders[1], offsets=OFFSETS | {"wide": [0]})])


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights_are_refused(sources, weights):
    with pytest.raises(rd.Error, match="one finite weight for each"):
        rd.mix(sources, weights)


def unfolded(transform):
    """Hides a built-in transform, so that it runs sample by sample."""
    return lambda sample: transform(sample)


@pytest.mark.parametrize("pad", ["edge", "zero"])
@pytest.mark.parametrize("budget", [0, 9_000, 1 << 20])
def test_built_in_transforms_give_the_same_on_whole_arrays(folders, pad, budget):
    def mixed(wrap):
        members = []
        for number, folder in enumerate(folders):
            fields = [["observation/image", "action", "language_instruction"], ["observation/state"]][number]
            windows = rd.windows(folder, offsets=[-1, number], fields=fields, pad=pad)
            for transform in (
                rd.Resize((4, 6)),
                rd.Normalize(rd.statistics(folder), fields[1 - number], mode="minmax"),
                rd.Rename({fields[1 - number]: "vector"}),
                rd.Pack(fields=["vector"], positions=[3, 0, 1][: 2 + number], width=4),
            ):
                windows = windows.map(wrap(transform))
            members.append(windows)
        whole = rd.mix(members, [1, 1], fill_missing=True)
        return whole.map(wrap(rd.Rename({"observation": "seen"}))).map(
            wrap(rd.Pack(fields="vector", positions=[1, 2, 3, 4], width=5))
        )

    found, expected = (rd.batches(mixed(wrap), 16, epochs=2, memory_budget=budget) for wrap in (lambda t: t, unfolded))
    assert_same_batches(pickle.loads(pickle.dumps(found)), expected)


@pytest.mark.parametrize(
    "options", [*SHUFFLES[:2], {"shuffle": "block", "memory_budget": 40_000}, {"memory_budget": 0}]
)
def test_a_missing_field_is_zeros_and_all_padding(folders, options):
    offsets = [{"observation/image": [0, 1], "action": [0]}, {"action": [0], "language_instruction": [0, 0, 1]}]
    mixed = rd.mix([rd.windows(f, offsets=o) for f, o in zip(folders, offsets, strict=True)], [1, 1], fill_missing=True)
    lacks = [
        {"language_instruction": np.full(3, "", object), "language_instruction_is_pad": np.ones(3, bool)},
        {"observation/image": np.zeros((2, 8, 12, 3), np.uint8), "observation/image_is_pad": np.ones(2, bool)},
    ]
    found = list(samples(rd.batches(mixed, 20, epochs=3, **options)))
    assert {int(sample["dataset_index"]) for sample in found} == {0, 1}
    for sample, place in zip(found, places(found), strict=True):
        number = int(sample.pop("dataset_index"))
        assert_same(sample, sliced(SOURCES[number], *place, offsets[number]) | lacks[number])


def test_a_filled_field_without_a_mask_gets_one(sources):
    mixed = rd.mix([sources[0], sources[1].map(lambda s: s | {"bonus": np.ones(2)})], [1, 1], fill_missing=True)
    batch = next(iter(rd.batches(mixed, 16)))
    assert batch["bonus"].tolist() == [[index, index] for index in batch["dataset_index"]]
    assert batch["bonus_is_pad"].tolist() == (batch["dataset_index"] == 0).tolist()


def test_filling_does_not_hide_fields_that_disagree(folders, sources):
    blind = rd.windows(folders[0], length=2, fields=["action"])
    with pytest.raises(rd.Error, match=r"source 1 \(large\) with source 2 \(small\).*rd.Resize"):
        rd.mix([blind, sources[0], sources[1].map(rd.Resize((4, 4)))], fill_missing=True)


def test_a_mix_caches_the_source_that_is_drawn_most_for_its_size(folders, monkeypatch):
    """The budget holds the small source's 14 frames, which an equal part of it would not."""
    members = [rd.windows(folder, length=1, fields=["observation/image"]) for folder in folders]
    batches = iter(rd.batches(rd.mix(members, [1, 1]), 64, workers=0, memory_budget=18 * 8 * 12 * 3))
    next(batches)
    read, fetch = set(), Dataset.fetch
    monkeypatch.setattr(Dataset, "fetch", lambda self, requests: read.add(self.name) or fetch(self, requests))
    assert set(next(batches)["dataset_index"]) == {0, 1}
    assert read == {"large"}


def test_a_subclass_survives_map(sources):
    class Named(rd.Mix):
        def __init__(self, sources):
            super().__init__(sources, [1, 1])
            self.names = ["large", "small"]

    named = Named(sources)
    mapped = named.map(rd.Rename({"action": "move"})).random_map(lambda sample, rng: sample)
    assert type(mapped) is Named and mapped.names == ["large", "small"]
    assert "move" in next(iter(rd.batches(mapped, 2))) and "action" in next(iter(rd.batches(named, 2)))


def test_statistics_weigh_each_source_by_its_share(folders):
    members = [rd.windows(folder, length=1, fields=["action"]) for folder in folders]
    large, small = (np.concatenate([each["action"] for each in source]).astype(float) for source in SOURCES)
    natural = rd.statistics(rd.mix(members))
    assert list(natural) == ["action"]
    both = np.concatenate([large, small])
    np.testing.assert_allclose([natural["action"].q01, natural["action"].q99], np.quantile(both, [0.01, 0.99], axis=0))

    found = rd.statistics(rd.mix(members, [len(large), 20 * len(small)]))["action"]
    drawn = np.concatenate([large, *20 * [small]])
    np.testing.assert_allclose([found.mean, found.std], [drawn.mean(axis=0), drawn.std(axis=0)])
    np.testing.assert_array_equal([found.min, found.max], [drawn.min(axis=0), drawn.max(axis=0)])
    share_below = (drawn[:, None] < [found.q01, found.q99]).mean(axis=0)
    np.testing.assert_allclose(share_below, [[0.01, 0.01], [0.99, 0.99]], atol=20 / len(drawn))


def test_statistics_leave_out_what_was_filled_in(folders):
    members = [
        rd.windows(folders[0], length=1, fields=["observation/image", "action"]),
        rd.windows(folders[1], length=1),
    ]
    found = rd.statistics(
        rd.mix(members, fill_missing=True).map(rd.Rename({"observation": "seen"})), fields="seen/state"
    )
    states = np.concatenate([each["observation/state"] for each in SOURCES[1]]).astype(float)
    np.testing.assert_allclose(found["seen/state"].std, states.std(axis=0))
