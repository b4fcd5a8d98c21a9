"""Finds rows that have the same tokens, by a hash of eight bytes for each."""

from collections.abc import Container

import numpy as np
import xxhash
from numpy.typing import NDArray

from burnish.sequence import IntArray

Hashes = NDArray[np.uint64]
_UNKNOWN = 0  # the hash of a row with images or videos, which its tokens say nothing of


def hash_rows(values: NDArray[np.uint32], table: np.ndarray, with_media: Container[int]) -> Hashes:
    """One hash for each row in `table`, which is a store's table or a part of it."""
    if not len(table):
        return np.zeros(0, np.uint64)
    firsts = np.flatnonzero(np.diff(table["row"], prepend=-1, append=-1))
    offset, ends = table["start"][0], table["start"] + table["length"]
    tokens = (values[offset : ends[-1]] >> 1).data
    spans = table["row"][firsts[:-1]], table["start"][firsts[:-1]] - offset, ends[firsts[1:] - 1] - offset
    hashes = [
        _UNKNOWN if row in with_media else xxhash.xxh3_64_intdigest(tokens[start:stop])
        for row, start, stop in zip(*(span.tolist() for span in spans), strict=True)
    ]
    return np.array(hashes, np.uint64)


def repeated(hashes: Hashes) -> IntArray:
    """The places of the hashes that also stand earlier."""
    ordered = np.sort(hashes)
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    places = found_in(hashes, shared)  # usually few, so that only these are sorted with their places
    return np.delete(places, np.unique(hashes[places], return_index=True)[1])


def found_in(hashes: Hashes, ordered: Hashes) -> IntArray:
    """The places of the hashes that are among `ordered`, which ascend."""
    if not len(ordered):
        return np.zeros(0, np.int64)
    nearest = ordered.take(ordered.searchsorted(hashes), mode="clip")
    return np.flatnonzero((nearest == hashes) & (hashes != _UNKNOWN))
