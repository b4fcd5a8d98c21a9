import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from burnish.kernels.tree import build_tree

token_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), min_size=1, max_size=8)


@given(token_lists, st.booleans())
def test_each_token_sees_exactly_its_own_past(sequences, share):
    tree = build_tree([np.array(tokens) for tokens in sequences], share=share).padded(70)
    nodes = np.arange(70)
    for tokens, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == tokens
        for position, node in enumerate(path):
            assert tree.positions[node] == position
            assert nodes[(nodes <= node) & (node < tree.end)].tolist() == path[: position + 1].tolist()


@given(token_lists)
def test_each_distinct_prefix_is_stored_once(sequences):
    tree = build_tree([np.array(tokens) for tokens in sequences])
    assert len(tree) == len({tuple(tokens[: n + 1]) for tokens in sequences for n in range(len(tokens))})
    assert tree.multiplicity.sum() == sum(map(len, sequences))
