"""Cuts a step into micro-batches that fit a token budget, at the least cost in repeated or padded tokens."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from burnish.kernels.tree import common_prefix
from burnish.model.layouts import Layout
from burnish.model.memory.limits import PREFIXES
from burnish.sequence import IntArray

UnitTokens = list[IntArray]
_Cost = Callable[[IntArray, int], IntArray]  # (starts, stop) -> the tokens computed for units[start:stop]
_Arranged = tuple[list[int], _Cost, IntArray]  # an order, its cost, and what each unit shares with the one before
_CHEAP = 0.1  # of a piece: a prefix so short may be computed again for the sake of balance
_UNEVEN = 1.25  # times a fair share, which a piece may take rather than be cut


def plan(units: list[UnitTokens], layout: Layout, budget: int, most: int = 0) -> list[tuple[list[int], int]]:
    """Return the units of each micro-batch by index, and at most how many tokens it computes.

    A unit that exceeds the budget by itself gets a micro-batch of its own. Units with a long prefix in common may take
    up to `most` tokens together, since each further micro-batch would compute that prefix again.
    """
    order, cost, overlaps = _padded(units) if layout == "rows" else _shared(units, share=layout == "tree")
    overhead = budget / 16  # what one more micro-batch is worth, in tokens
    best = np.zeros(len(units) + 1)
    choices = [(0, 0)]
    lowest = 0
    for stop in range(1, len(units) + 1):
        starts = np.arange(lowest, stop)
        tokens = cost(starts, stop)
        common = np.minimum.accumulate(overlaps[stop - 1 : lowest : -1])[::-1]  # to all of units[start:stop]
        fits = np.append(tokens[:-1] <= np.clip(PREFIXES * common, budget, max(budget, most)), True)
        totals = np.where(fits, best[starts] + tokens + overhead, np.inf)
        pick = totals.argmin()
        best[stop], lowest = totals[pick], int(starts[fits.argmax()])
        choices.append((int(starts[pick]), int(tokens[pick])))
    batches, stop = [], len(units)
    while stop:
        start, size = choices[stop]
        batches.append((order[start:stop], size))
        stop = start
    # Largest first: a step that cannot fit fails at once, and later micro-batches reuse the first one's memory.
    return sorted(batches, key=lambda batch: -batch[1])


def partition(units: list[UnitTokens], layout: Layout, ranks: int) -> list[list[int]]:
    """Give each rank units with about as many tokens to compute. Those that start alike stay together if they can."""
    if ranks == 1:
        return [list(range(len(units)))]
    order, cost, overlaps = _shared(units, share=layout == "tree")

    def size(span: range) -> int:
        return int(cost(np.array([span.start]), span.stop)[0])

    def halves(span: range) -> list[range]:
        """Cut where the least is shared, and there nearest to the middle."""
        cut = min(span[1:], key=lambda place: (overlaps[place], abs(2 * place - span.start - span.stop)))
        return [range(span.start, cut), range(cut, span.stop)]

    fair, pieces, uncut = size(range(len(units))) / ranks, list[range](), [range(len(units))]
    while uncut:
        span = uncut.pop()
        parts = halves(span) if len(span) > 1 else []
        # A piece that is too large for one rank is cut at any price, and a smaller one only where that is cheap.
        if parts and (size(span) > _UNEVEN * fair or overlaps[parts[1].start] < _CHEAP * min(map(size, parts))):
            uncut += parts
        else:
            pieces.append(span)
    shares, loads = [list[int]() for _ in range(ranks)], [0] * ranks
    for piece in sorted(pieces, key=size, reverse=True):
        rank = loads.index(min(loads))
        shares[rank] += [order[place] for place in piece]
        loads[rank] += size(piece)
    return shares


def _padded(units: list[UnitTokens]) -> _Arranged:
    longest = np.array([max(map(len, unit)) for unit in units])
    order = np.argsort(longest, kind="stable")
    rows = np.cumsum([0, *(len(units[index]) for index in order)])
    return order.tolist(), lambda starts, stop: (rows[stop] - rows[starts]) * longest[order[stop - 1]], 0 * order


def _shared(units: list[UnitTokens], *, share: bool) -> _Arranged:
    """Put units that start alike side by side. A cut between two of them computes their common prefix twice."""
    units = [sorted(unit, key=np.ndarray.tobytes) for unit in units]
    order = sorted(range(len(units)), key=lambda index: units[index][0].tobytes())
    flat = [tokens for index in order for tokens in units[index]]
    overlap = np.array([0, *(common_prefix(a, b) if share else 0 for a, b in pairwise(flat))])
    added = np.cumsum([0, *(len(tokens) - shared for tokens, shared in zip(flat, overlap, strict=False))])
    first = np.cumsum([0, *(len(units[index]) for index in order)])
    between = overlap[first[:-1]]
    return order, lambda starts, stop: added[first[stop]] - added[first[starts]] + between[starts], between
