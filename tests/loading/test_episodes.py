import pickle

import loader_data
import numpy as np
import pytest
import toy
from loader_data import LENGTHS, SPLITS, assert_same

import robo_datasets as rd

SOURCE = loader_data.source()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.build(tmp_path_factory.mktemp("episodes"), SOURCE, splits=SPLITS, num_shards=3)


def test_episodes_equal_the_source_in_its_order(folder):
    episodes = pickle.loads(pickle.dumps(rd.episodes("toy", data_dir=folder.parents[1])))
    assert episodes.lengths.tolist() == LENGTHS
    assert [row["episode_id"] for row in episodes.metadata] == [f"episode_{i}" for i in range(len(SOURCE))]
    for found, expected in zip(episodes, SOURCE, strict=True):
        assert_same(found, expected)
    assert type(episodes[0]["language_instruction"][0]) is str


def test_a_split_fields_and_episodes_narrow_them(folder):
    episodes = rd.episodes(folder, split="eval", fields=["observation"])
    assert [row["episode_index"] for row in episodes.metadata] == [3, 5]
    assert_same(episodes[-1], {name: column for name, column in SOURCE[5].items() if name.startswith("observation/")})
    assert rd.episodes(folder, episodes=[6, 1]).lengths.tolist() == [1, 75]
    with pytest.raises(IndexError, match="outside 2 episodes"):
        episodes[2]


def test_editing_an_episode_changes_no_later_one(folder):
    episodes = rd.episodes(folder, fields=["action", "observation/image"])
    for column in episodes[2].values():
        column[:] = 0
    np.testing.assert_array_equal(episodes[2]["action"], SOURCE[2]["action"])


def test_unknown_names_offer_the_nearest(folder):
    with pytest.raises(rd.Error, match="Did you mean 'toy'"):
        rd.episodes("toys", data_dir=folder.parents[1])
    with pytest.raises(rd.Error, match="Did you mean 'train'"):
        rd.episodes(folder, split="trian")
    with pytest.raises(rd.Error, match="Did you mean 'action'"):
        rd.episodes(folder, fields=["actions"])
    with pytest.raises(rd.Error, match="empty"):
        rd.episodes(folder, fields=[])


def test_a_split_that_is_not_text_gets_the_names(tmp_path):
    with pytest.raises(rd.Error, match="Did you mean 'train'"):
        rd.episodes(toy.build(tmp_path, [toy.episode(2)]), split=["train"])
