import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from plain import forest, seeds

from burnish.kernels.tree import build_tree
from burnish.learner.plan import plan


@given(seeds, st.sampled_from(["tree", "packed", "rows"]), st.integers(1, 300), st.integers(1, 3))
def test_every_unit_is_planned_once_within_the_budget(seed, layout, budget, size):
    tokens = [sequence.tokens for sequence in forest(seed, count=12)]
    units = [tokens[start : start + size] for start in range(0, 12, size)]
    batches = plan(units, layout, budget)
    assert sorted(index for indices, _ in batches for index in indices) == list(range(len(units)))
    for indices, bound in batches:
        members = [tokens for index in indices for tokens in units[index]]
        padded = len(members) * max(map(len, members))
        assert bound >= (padded if layout == "rows" else len(build_tree(members, share=layout == "tree")))
        assert bound <= budget or len(indices) == 1


def test_groups_that_share_a_prompt_stay_together():
    units = [[np.array([group] * 100 + [sample] * 10)] for sample in range(4) for group in range(3)]
    batches = plan(units, "tree", budget=250)
    assert sorted(sorted(indices) for indices, _ in batches) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_rows_of_unlike_lengths_are_not_padded_to_each_other():
    units = [[np.zeros(length, dtype=np.int64)] for length in (200, 10, 190, 12, 11)]
    assert plan(units, "rows", budget=1024) == [([2, 0], 400), ([1, 4, 3], 36)]


def test_only_a_long_common_prefix_earns_a_larger_micro_batch():
    def sizes(prefix, most):
        units = [[np.r_[np.full(prefix, group), np.full(40, 9 + member)]] for group in (0, 1) for member in range(4)]
        return [size for _, size in plan(units, "tree", 100, most)]

    assert sizes(60, most=400) == [220, 220]
    assert sizes(60, most=150) == [140] * 4
    assert sizes(60, most=0) == [100] * 8
    assert sizes(5, most=400) == [85] * 4
