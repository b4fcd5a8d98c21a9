"""Which samples are trained on: the filter within a group, dynamic sampling, and the replay buffer."""

import math

import numpy as np
import pytest
import torch

from burnish import InputError, Sequence
from burnish.algorithms.credit import Group
from burnish.algorithms.selection import MEASURES, DynamicSampling, GroupFilter, ReplayBuffer, users_measure
from burnish.sequence import Episode


def episodes(*texts):
    return [Episode(Sequence.from_completion([1], [2] * len(text)), "stop", np.zeros(1), text) for text in texts]


def kept(measure, groups, rewards):
    return [[e.completion for e in group] for group in GroupFilter(measure, 2)(groups, torch.tensor(rewards))]


@pytest.mark.parametrize(("name", "expected"), [("shortest", ["bb", "cc"]), ("reward_per_token", ["eeee", "cc"])])
def test_the_papers_filters_keep_the_best_and_never_an_unscored_sample(name, expected):
    groups, rewards = [episodes("a", "bb", "cc", "dd", "eeee")], [[math.nan, 0, 2, 2, 8]]
    assert kept(MEASURES[name], groups, rewards) == [expected]


def test_a_users_filter_judges_each_group_on_its_own_texts():
    def by_text(completions, rewards):
        assert rewards == [[1, 2, 3], [4, 5, 6]]
        return [[int(text) for text in group] for group in completions]

    groups = [episodes("1", "2", "3"), episodes("9", "7", "8")]
    assert kept(users_measure(by_text), groups, [[1.0, 2, 3], [4, 5, 6]]) == [["3", "2"], ["9", "8"]]


@pytest.mark.parametrize("result", [None, [1, 2, 3], [[1, 2]], [[1, 2, None]], [[1], [2], [3]]])
def test_a_filter_that_returns_the_wrong_shape_is_named(result):
    with pytest.raises(InputError, match=r"group_filter_func returned.*3 completions"):
        kept(users_measure(lambda *_: result), [episodes("a", "b", "c")], [[1.0, 2, 3]])


def groups_of(*gaps):
    """Pairs whose rewards differ by these gaps, which also tell them apart."""
    return [Group([], torch.tensor([0.0, gap])) for gap in gaps]


@pytest.mark.parametrize(
    ("sampling", "batches", "expected", "extra"),
    [
        (DynamicSampling(30), [(1, 2, 3)], [1, 2, 3], 0),
        (DynamicSampling(30), [(0, 1, 0), (0, 0, 2), (3, 0, 4)], [1, 2, 3], 6),
        (DynamicSampling(2), [(0, 1, 0), (0, 0, 2)], [1, 2, 0], 3),
        (DynamicSampling(30, copy_above=0.3), [(0, 1, 0)], [1, 1, 1], 0),
        (DynamicSampling(30, copy_above=0.25), [(0, 1, 0, 0), (0, 0, 2, 0)], [1, 2, 1, 2], 4),
        (DynamicSampling(2, copy_above=0), [(0, 0), (0, 0)], [0, 0], 2),
    ],
)
def test_dynamic_sampling_fills_a_batch(sampling, batches, expected, extra, caplog):
    first, *spares = (groups_of(*gaps) for gaps in batches)
    groups, metrics = sampling.refill(first, spares.__getitem__, np.random.default_rng(0))
    assert sorted(float(group.rewards[1]) for group in groups) == sorted(expected)
    assert metrics["dynamic_sampling/extra_prompts"] == extra
    assert ("flat groups fill the rest" in caplog.text) == (0 in expected)


def swap(buffer, gaps, *, name=0, seed=0):
    """The gap and the name of each group that is trained on."""
    credited = [
        [Sequence.from_completion([gap, name], [1]).with_columns(advantages=side * gap) for side in (-0.5, 0.5)]
        for gap in gaps
    ]
    swapped, _ = buffer.swap(groups_of(*gaps), credited, np.random.default_rng(seed))
    return [tuple(group[0].tokens[:2]) for group in swapped]


def test_flat_groups_stay_until_something_is_stored():
    buffer = ReplayBuffer(4)
    assert swap(buffer, [0, 0]) == [(0, 0)] * 2
    assert swap(buffer, [0, 3, 0], name=1) == [(3, 1)] * 3
    assert swap(buffer, [0], name=2) == [(3, 1)]


def test_a_full_buffer_gives_up_its_oldest_lowest_group_only_for_a_higher_one():
    buffer = ReplayBuffer(2)
    for name, gap in enumerate([2, 2, 2, 1, 3]):
        swap(buffer, [gap], name=name)
    assert sorted(swap(buffer, [0, 0])) == [(2, 1), (3, 4)]


def test_groups_are_drawn_in_proportion_to_deviation_times_advantage():
    buffer = ReplayBuffer(2)
    swap(buffer, [1, 2])
    assert np.mean([swap(buffer, [0], seed=seed) == [(2, 0)] for seed in range(400)]) == pytest.approx(0.8, abs=0.05)
