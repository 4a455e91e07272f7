import collections
import itertools

import loader_data
import numpy as np
import pytest
import toy
from loader_data import assert_same, assert_same_batches, places, samples, sliced

import robo_datasets as rd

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
