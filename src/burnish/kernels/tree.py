"""Lays sequences out as one flat row in which a shared beginning appears once. Plain numpy."""

from dataclasses import dataclass

import numpy as np

from burnish.sequence import IntArray


@dataclass(frozen=True)
class Tree:
    """A prefix tree, depth first. Token `q` sees token `k` exactly when `k <= q < end[k]`."""

    tokens: IntArray  # [T]
    positions: IntArray  # [T], each token's index within its own sequence
    end: IntArray  # [T], where the subtree of each token ends
    paths: list[IntArray]  # for each sequence, where its tokens went

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def multiplicity(self) -> IntArray:
        """Count the sequences that pass through each of the T tokens."""
        return np.bincount(np.concatenate(self.paths), minlength=len(self))

    def padded(self, length: int) -> "Tree":
        """Return the same tree, followed by lone tokens that belong to no sequence."""
        extra = (0, length - len(self))
        end = np.concatenate([self.end, np.arange(len(self), length) + 1])
        return Tree(np.pad(self.tokens, extra), np.pad(self.positions, extra), end, self.paths)


def common_prefix(first: IntArray, second: IntArray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def build_tree(sequences: list[IntArray], *, share: bool = True, kinds: list[int] | None = None) -> Tree:
    """Merge the beginnings of sequences of equal `kinds`. Without `share` nothing is merged: an ordinary pack."""
    order, kinds = list(range(len(sequences))), kinds or [0] * len(sequences)
    if share:
        # In sorted order, whatever a sequence shares with any earlier one it shares with the one just before.
        order.sort(key=lambda index: (kinds[index], sequences[index].tobytes()))
    tokens, positions, end = np.empty((3, sum(map(len, sequences))), dtype=np.int64)
    path = np.empty(0, dtype=np.int64)
    paths = [path] * len(sequences)
    size = kind = 0
    for index in order:
        sequence = sequences[index]
        shared = common_prefix(tokens[path], sequence) if share and kinds[index] == kind else 0
        kind = kinds[index]
        new = np.arange(size, size + len(sequence) - shared)
        tokens[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        size += len(new)
        paths[index] = path = np.concatenate([path[:shared], new])
        end[path] = size
    return Tree(tokens[:size], positions[:size], end[:size], paths)
