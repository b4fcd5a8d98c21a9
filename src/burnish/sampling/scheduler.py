"""Which draft decodes in which row, and which prompt lives in which slot. Plain Python, no tensors."""

from dataclasses import dataclass
from itertools import count

from burnish.sampling.cache import Extent
from burnish.sampling.draft import Draft, Group


@dataclass(frozen=True)
class Seat:
    draft: Draft
    slot: int
    lane: int


class Scheduler:
    def __init__(self, max_rows: int, max_tokens: int) -> None:
        self.rows: list[Seat] = []
        self._max_rows, self._max_tokens = max_rows, max_tokens

    def admit(self, waiting: list[Group], allocated: Extent) -> list[Seat]:
        """Seat groups from the front of `waiting` while they fit at their full length. Returns one seat of each."""
        admitted = []
        while waiting:
            taken = {seat.slot for seat in self.rows}
            slot = next(slot for slot in count() if slot not in taken)
            seats = [Seat(draft, slot, lane) for lane, draft in enumerate(waiting[0])]
            rows = self.rows + seats
            longest = max(len(seat.draft.prompt) for seat in rows), max(seat.draft.limit for seat in rows)
            worst = allocated | Extent(max({*taken, slot}) + 1, longest[0], len(rows), longest[1])
            fits = len(rows) <= self._max_rows and worst.num_tokens <= max(self._max_tokens, allocated.num_tokens)
            if self.rows and not fits:
                break
            self.rows = rows
            admitted.append(seats[0])
            del waiting[0]
        return admitted

    def retire(self) -> list[tuple[int, int]]:
        """Drop finished drafts, and fill their rows from the end. Returns each move as (from, to)."""
        live = [row for row, seat in enumerate(self.rows) if not seat.draft.done]
        holes = [row for row, seat in enumerate(self.rows[: len(live)]) if seat.draft.done]
        moves = list(zip(reversed(live), holes, strict=False))
        for source, target in moves:
            self.rows[target] = self.rows[source]
        del self.rows[len(live) :]
        return moves
