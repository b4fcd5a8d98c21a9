"""Groups sequences into packs of a number of tokens, which count towards the batch size in place of rows.

A pack only says which tokens share a step: how they are laid out for the model is the learner's business. Packs are
views of the stored rows, and cost a few numbers for each sequence.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from burnish.chat import Chat
from burnish.data.formats.base import Encoded
from burnish.data.formats.supervised import SupervisedFormat
from burnish.data.formats.tokenized import IGNORED, from_labels, labels_of, tokenized_documents
from burnish.data.readers.rows import Row, Rows
from burnish.data.report import Finding
from burnish.data.store.examples import Examples
from burnish.errors import InputError
from burnish.sequence import IntArray, Sequence, Unit

STRATEGIES = ("bfd", "bfd_split", "wrapped")
_BLOCK_ROWS = 1000  # rows that are packed together, as in TRL


@dataclass(frozen=True, kw_only=True)
class PackedFormat(SupervisedFormat):
    """Packs supervised rows. "bfd" cuts a long row, "bfd_split" splits it, and "wrapped" slices all rows anywhere."""

    size: int | None = None  # of a pack, if it is not `max_length`. "bfd" gives a longer row a pack of its own
    strategy: str = "bfd"
    seed: int | None = field(default=None, repr=False)  # shuffles the rows once they are stored, so not in the key

    @property
    def pack_size(self) -> int:
        size = self.size or self.max_length
        assert size is not None
        return size

    def _encode(self, values: Row, chat: Chat) -> Encoded:
        if self.strategy == "bfd":
            return super()._encode(values, chat)
        whole = tuple(self._joinable(values, chat) if self.strategy == "wrapped" else self._read(values, chat))
        if not any(len(sequence.at) for sequence in whole):
            return Encoded((), (Finding.NO_TARGET,))
        if self.strategy == "wrapped":
            return Encoded(whole)
        pieces = tuple(piece for sequence in whole for piece in _pieces(sequence, self.pack_size))
        if not any(len(piece.at) for piece in pieces):
            return Encoded((), (Finding.CUT_AWAY,))
        return Encoded(pieces, (Finding.SPLIT,) if len(pieces) > len(whole) else ())

    def min_examples(self, num_rows: int, lengths: IntArray) -> float:
        num_tokens = lengths.sum() - num_rows if self.strategy == "wrapped" else lengths.clip(max=self.pack_size).sum()
        return int(num_tokens) / self.pack_size

    def join(self, examples: Examples, rows: Rows) -> Examples:
        return Slices(examples, rows, self.pack_size, self.seed) if self.strategy == "wrapped" else examples

    def pack(self, examples: Examples) -> Examples:
        """Regroup what `encode_rows` gave, so that each example is a pack."""
        return examples if self.strategy == "wrapped" else Packs(examples, self.pack_size, self.seed)

    def _read(self, values: Row, chat: Chat) -> list[Sequence]:
        sequences = super()._read(values, chat)
        if self.strategy != "bfd" and any(sequence.media for sequence in sequences):
            raise InputError(f'packing_strategy="{self.strategy}" would part text from its images. Use "bfd".')
        return sequences

    def _joinable(self, values: Row, chat: Chat) -> list[Sequence]:
        """Encode a row behind a stand-in token, since its first token can be a target once it follows another row."""
        if "input_ids" in values:
            documents = tokenized_documents(
                values, chat.vocab_size, self.completion_only_loss, self.assistant_only_loss
            )
        else:
            masked = self.assistant_only_loss or ("completion" in values and self.completion_only_loss is not False)
            documents = [(sequence.tokens, labels_of(sequence)) for sequence in self._read(values, chat)]
            for tokens, labels in documents:
                if not masked and (labels[1:2] != IGNORED).all():
                    labels[:1] = tokens[:1]
        return [from_labels(np.r_[0, tokens], np.r_[IGNORED, labels]) for tokens, labels in documents]


class _Regrouped(Examples):
    """The stored sequences of `source`, grouped into other examples."""

    def __init__(self, source: Examples) -> None:
        vars(self).update(vars(source))

    def _blocks(self, seed: int | None) -> Iterator[IntArray]:
        """Yield the numbers of the sequences that are packed together, in the order of `Dataset.shuffle(seed)`."""
        count = len(self._starts) - 1
        order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
        for block in np.split(order, range(_BLOCK_ROWS, count, _BLOCK_ROWS)):
            sizes = self._starts[block + 1] - self._starts[block]
            yield np.repeat(self._starts[block] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


class Packs(_Regrouped):
    """Each example is a pack of whole sequences, which do not see each other."""

    def __init__(self, source: Examples, size: int, seed: int | None) -> None:
        super().__init__(source)
        members, sizes = [], [np.zeros(1, np.int64)]
        for block in self._blocks(seed):
            packs = best_fit(self._table["length"][block].tolist(), size)
            members.append(block[[index for pack in packs for index in pack]])
            sizes.append(np.array(list(map(len, packs))))
        self._members, self._bounds = np.concatenate(members), np.concatenate(sizes).cumsum()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Unit:
        index = range(len(self))[index]
        return tuple(map(self.sequence, self._members[self._bounds[index] : self._bounds[index + 1]]))

    @property
    def row_numbers(self) -> IntArray:
        """The row of each pack's first sequence."""
        return self.owners[self._members[self._bounds[:-1]]]


class Slices(_Regrouped):
    """Each example is one sequence: a slice of all the rows, end to end. Later rows in it see the earlier ones."""

    def __init__(self, source: Examples, rows: Rows, size: int, seed: int | None) -> None:
        super().__init__(source)
        blocks = list(self._blocks(seed))
        self._members = np.concatenate(blocks)
        # Where each sequence starts among the joined tokens, and each slice. Stand-ins do not count.
        self._offsets = np.r_[0, np.cumsum(self._table["length"][self._members] - 1, dtype=np.int64)]
        edges = self._offsets[np.cumsum([0, *map(len, blocks)])]
        self._cuts = np.concatenate([*map(np.arange, edges[:-1], edges[1:], [size] * len(blocks)), edges[-1:]])
        self._firsts = self._offsets.searchsorted(self._cuts[:-1], "right") - 1
        self._amend_report(rows)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, index: int) -> Unit:
        index = range(len(self))[index]
        start, stop = self._cuts[index : index + 2]
        parts = [
            self._part(self._members[place], 1 + max(start - self._offsets[place], 0), 1 + stop - self._offsets[place])
            for place in range(self._firsts[index], self._offsets.searchsorted(stop))
        ]
        return (from_labels(*map(np.concatenate, zip(*parts, strict=True))),)

    def _part(self, number: int, start: int, stop: int) -> tuple[IntArray, IntArray]:
        """Return some tokens of a stored sequence and their labels, without decoding the rest of a long one."""
        entry = self._table[number]
        values = self._values[entry["start"] : entry["start"] + entry["length"]][start:stop].astype(np.int64)
        if entry["labels"] >= 0:
            return values >> 1, labels_of(self.sequence(number))[start:stop]
        return values >> 1, np.where(values & 1, values >> 1, IGNORED)

    @property
    def row_numbers(self) -> IntArray:
        """The row in which each slice starts."""
        return self.owners[self._members[self._firsts]]

    def holding(self, row: int) -> list[int]:
        if not len(places := np.flatnonzero(self.owners[self._members] == row)):
            return []
        start, stop = self._offsets[[places[0], places[-1] + 1]]
        return list(range(self._cuts.searchsorted(start, "right") - 1, self._cuts.searchsorted(stop)))

    def longest(self) -> tuple[int, int]:
        lengths = np.diff(self._cuts)
        return int(self.row_numbers[lengths.argmax()]), int(lengths.max())

    def _amend_report(self, rows: Rows) -> None:
        stored, depths = self.report, self._cuts[:-1] - self._offsets[self._firsts]
        self.report = report = replace(stored, counts={**stored.counts}, first_rows={**stored.first_rows})
        report.layout += ", joined and sliced"
        # A slice's first token follows nothing, so it is no target.
        lost = self._values[self._table["start"][self._members[self._firsts]] + 1 + depths] & 1
        report.measure(np.diff(self._cuts), np.array([stored.num_trained - int(lost.sum())]))
        report.note_all(Finding.SPLIT, np.unique(self.row_numbers[depths > 0]), rows.label)


def best_fit(lengths: list[int], size: int) -> list[list[int]]:
    """Return the indices in each pack. Longest first, each goes where it leaves the least room (arXiv:2404.10830)."""
    packs: list[list[int]] = []
    rooms: list[int] = []  # the distinct amounts of room left, ascending
    having: dict[int, deque[list[int]]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room, pack = size, list[int]()
            packs.append(pack)
        else:
            room = rooms[place]
            pack = having[room].popleft()
            if not having[room]:
                del having[room], rooms[place]
        pack.append(index)
        if (room := room - lengths[index]) not in having:
            insort(rooms, room)
        having.setdefault(room, deque()).append(pack)
    return packs


def _pieces(sequence: Sequence, size: int) -> list[Sequence]:
    tokens, labels = sequence.tokens, labels_of(sequence)
    return [from_labels(tokens[at : at + size], labels[at : at + size]) for at in range(0, len(tokens), size)]
