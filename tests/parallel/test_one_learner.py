"""Several processes act as one learner: the same scores, norm and update as one process gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learner_steps import assert_same, save, train
from ranks import on_ranks

from burnish import Parallel
from burnish.distributed.mesh import Mesh
from burnish.distributed.world import World, world
from burnish.errors import InputError
from burnish.learner.plan import partition
from burnish.runtime.logs import log, take_warnings

LAYOUTS = {"replicated": Parallel(), "fsdp": Parallel(shard=True), "tensor": Parallel(tensor=2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), attention_bias=True)


@pytest.fixture(scope="module")
def expected(folder):
    return [train(folder, lora, None) for lora in (False, True)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_give_the_update_of_one_process(folder, expected, layout):
    for found in on_ranks(2, lambda: [train(folder, lora, LAYOUTS[layout]) for lora in (False, True)]):
        for ours, plain in zip(found, expected, strict=True):
            assert_same(ours, plain)


def test_the_first_rank_repeats_a_warning_that_is_anothers_alone():
    def work():
        ranks, _ = world(), take_warnings()
        for message in ["Of all.", "Of the later ones."][: 1 + bool(ranks.rank)]:
            log.warning(message)
        return ranks.gather(ranks.rank), ranks.gather(None), take_warnings()

    assert on_ranks(3, work)[0] == ([0, 1, 2], [None] * 3, ["Of all.", "On rank 1: Of the later ones."])


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=20), st.integers(1, 5))
def test_every_unit_is_dealt_once(rows, ranks):
    shares = partition([[np.array(row)] for row in rows], "tree", ranks)
    assert len(shares) == ranks
    assert sorted(index for share in shares for index in share) == list(range(len(rows)))


def test_ranks_are_balanced_by_tokens_and_not_by_rows():
    lengths = [100, 25, 25, 25, 25]
    shares = partition([[np.full(length, first)] for first, length in enumerate(lengths)], "tree", 2)
    assert [sum(lengths[index] for index in share) for share in shares] == [100, 100]


def test_a_group_stays_on_one_rank_unless_ranks_would_idle():
    units = [[np.array([group] * 50 + [sample] * 10)] for sample in range(4, 8) for group in range(4)]
    assert [len({index % 4 for index in share}) for share in partition(units, "tree", 2)] == [2, 2]
    assert [len(share) for share in partition(units[::4], "tree", 2)] == [2, 2]


def test_a_layout_that_does_not_divide_the_ranks_is_refused():
    with pytest.raises(InputError, match="multiple of 2 processes, not 3"):
        Mesh(Parallel(tensor=2), World(size=3))
