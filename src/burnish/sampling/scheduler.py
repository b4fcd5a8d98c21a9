"""Which draft decodes in which row, and which prompt lives in which slot. Plain Python, no tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from burnish.notices import warn_once
from burnish.sampling.cache import Extent
from burnish.sampling.draft import Draft, Group


@dataclass(frozen=True)
class Seat:
    draft: Draft
    slot: int
    lane: int
    opens: bool  # the slot was empty, and must be filled for this draft


@dataclass(frozen=True)
class Pace:
    max_rows: int
    burst: int  # steps between two looks at the tokens
    bucket: int  # lengths are rounded up to this, so that few shapes occur

    def count(self, exact: int) -> int:
        """Where lengths are rounded, so are counts: to a power of two, and past 1, which compiles as a special case."""
        return exact if self.bucket == 1 else max(2, _power_of_two(exact))

    def extent(self, seats: list[Seat], own_length: int, multiple: int) -> Extent:
        return Extent(
            groups=self.count(max(seat.slot for seat in seats) + 1),
            prompt_length=_round_up(max(seat.draft.shared for seat in seats) + 1, multiple),
            rows=self.count(len(seats)),
            own_length=_round_up(own_length, multiple),
            lanes=self.count(max(seat.lane for seat in seats) + 1),
        )


PACES = {"cpu": Pace(max_rows=128, burst=1, bucket=1), "cuda": Pace(max_rows=256, burst=16, bucket=128)}


class Scheduler:
    def __init__(self, pace: Pace, max_tokens: int) -> None:
        self.rows: list[Seat] = []
        self._pace, self._max_tokens = pace, max_tokens
        self._growth = max(64, 2 * pace.bucket)  # the cache's lengths are multiples of this

    def extent(self) -> Extent:
        """The part of the cache that the next burst reads."""
        return self._pace.extent(self.rows, self._reach(), self._pace.bucket)

    def capacity(self) -> Extent:
        """What to allocate for it. Doubling keeps the copying linear in a completion's length."""
        doubled = min(_power_of_two(self._reach()), _longest(self.rows))
        return self._pace.extent(self.rows, doubled, self._growth)

    def _reach(self) -> int:
        drafts = [seat.draft for seat in self.rows]
        return max(draft.own + min(len(draft.tokens) + self._pace.burst, draft.limit) for draft in drafts)

    def admit(self, waiting: list[Group], allocated: Extent) -> list[Seat]:
        """Seat groups from the front of `waiting` while they fit at their full length. They take the last rows."""
        admitted = []
        while waiting and len(self.rows) + len(waiting[0]) <= self._pace.max_rows:
            seats = self._seats(waiting[0])
            rows = self.rows + seats
            worst = allocated | self._pace.extent(rows, _longest(rows), self._growth)
            if worst.num_tokens > max(self._max_tokens, allocated.num_tokens):
                warn_once("Memory limits how many completions are sampled at once. A lower length limit helps.")
                if self.rows:
                    break
            self.rows = rows
            admitted += seats
            del waiting[0]
        return admitted

    def _seats(self, group: Group) -> list[Seat]:
        """Beside the rows that have the same stem under the same weights, or else in an empty slot."""
        first = group[0]
        alike = [seat for seat in self.rows if (seat.draft.stem, seat.draft.version) == (first.stem, first.version)]
        slot = alike[0].slot if alike else next(_unused({seat.slot for seat in self.rows}))
        lanes = _unused({seat.lane for seat in alike})
        return [Seat(draft, slot, next(lanes), opens=draft is first and not alike) for draft in group]

    def retire(self) -> list[tuple[int, int]]:
        """Drop finished drafts, and fill their rows from the end. Returns each move as (from, to)."""
        live = [row for row, seat in enumerate(self.rows) if not seat.draft.done]
        holes = [row for row, seat in enumerate(self.rows[: len(live)]) if seat.draft.done]
        moves = list(zip(reversed(live), holes, strict=False))
        for source, target in moves:
            self.rows[target] = self.rows[source]
        del self.rows[len(live) :]
        return moves


def _unused(taken: set[int]) -> Iterator[int]:
    return (number for number in count() if number not in taken)


def _longest(seats: list[Seat]) -> int:
    return max(seat.draft.own + seat.draft.limit for seat in seats)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
