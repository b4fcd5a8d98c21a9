"""Counts what became of a dataset's rows for the user, and gathers the faults that refuse it."""

import re
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from burnish.chat import unread
from burnish.errors import InputError
from burnish.runtime.logs import log, said_already

_NUM_SHOWN = 3
_MOST_NAMES = 40  # of what is left out, since keys may be data, and differ in every row
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_NUMBER = re.compile(r"\d+")
_MOST_KINDS = 12
_MOST_WORDINGS = 3  # of one check, whose message may quote another value in every row
_OTHERS = "other faults."


class Finding(Enum):
    """Something that happened to a row, with the words in which the report says so."""

    CUT = "cut to {max_length} tokens"
    ANSWER_CUT = "of those lost trained tokens in the cut"
    CUT_AWAY = "dropped, since the cut to {max_length} tokens leaves nothing to train"
    PROMPT_ALONE = "dropped, since the cut to {max_length} tokens leaves nothing of the answer"
    TOO_LONG = "dropped for having a side of more than {max_length} tokens"
    SPLIT = "split among sequences of up to {max_length} tokens, so that later parts do not see the start"
    NO_TARGET = "dropped for having no token to train"
    LABELLED_FALSE = "dropped for being labelled false"
    BLANK_ANSWER = "dropped for having a blank answer"
    MARKED_OFF = "dropped for being marked as not to be trained"
    FAULTY = "dropped for a fault, as drop_bad_rows asks"
    IDENTICAL = "with identical sides, which show no preference"
    IDENTICAL_AFTER_CUT = "with sides that are identical after the cut"

    @property
    def key(self) -> str:
        return self.name.lower()


_LOST_TO_LENGTH = {finding.key for finding in (Finding.CUT, Finding.CUT_AWAY, Finding.PROMPT_ALONE, Finding.TOO_LONG)}
_OF_KEPT_ROWS = {
    Finding.CUT: "some are cut",
    Finding.SPLIT: "some are split",
    Finding.IDENTICAL: "some have identical sides",
    Finding.IDENTICAL_AFTER_CUT: "some have identical sides",
}


@dataclass
class Tally:
    """How many rows something is true of, and the first of them."""

    text: str
    count: int = 0
    first_rows: list[str] = field(default_factory=list)

    def add(self, label: str) -> None:
        self.count += 1
        if self.count <= _NUM_SHOWN:
            self.first_rows.append(label)

    @property
    def labels(self) -> str:
        return ", ".join(self.first_rows) + (", ..." if self.count > _NUM_SHOWN else "")


class DroppedRowError(Exception):
    """Raised for a row that has no fault, and nothing to teach. It is dropped and counted."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


@dataclass
class Report:
    """What became of a dataset's rows. It is stored with the examples, under the names of its fields."""

    layout: str  # the name of the rows' schema
    max_length: int | None
    stop_tokens: dict[str, int]  # each spelling, with its id
    num_rows: int = 0
    num_kept: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # by `Finding.key`
    first_rows: dict[str, list[str]] = field(default_factory=dict)  # the same
    num_sequences: int = 0
    num_tokens: int = 0
    num_trained: int = 0
    lengths: dict[str, int] = field(default_factory=dict)  # percentiles over the sequences, after the cut
    left_out: list[str] = field(default_factory=list)  # columns and keys that nothing reads, in the order met
    faults: list[Tally] = field(default_factory=list)  # why rows were dropped as faulty, by kind
    notices: list[Tally] = field(default_factory=list)  # of rows that are kept as they are
    plain_rows: list[str] = field(default_factory=list)  # the first of each file whose text bypasses the template

    def __post_init__(self) -> None:
        self.faults, self.notices = (
            [Tally(**tally) if isinstance(tally, dict) else tally for tally in tallies]
            for tallies in (self.faults, self.notices)
        )

    def notice(self, text: str, rows: NDArray[np.integer], label: Callable[[int], str]) -> None:
        if len(rows):
            self.notices = [*self.notices, Tally(text, len(rows), list(map(label, rows[:_NUM_SHOWN].tolist())))]

    def note(self, finding: Finding, label: str) -> None:
        self.counts[finding.key] = self.counts.get(finding.key, 0) + 1
        if self.counts[finding.key] <= _NUM_SHOWN:
            self.first_rows.setdefault(finding.key, []).append(label)

    def note_all(self, finding: Finding, rows: NDArray[np.integer], label: Callable[[int], str]) -> None:
        if len(rows):
            self.counts[finding.key] = len(rows)
            self.first_rows[finding.key] = list(map(label, rows[:_NUM_SHOWN].tolist()))

    def leave_out(self, names: Iterable[str]) -> None:
        """Add unread names. Metadata has a limit of its own, so that it never crowds out a name worth a warning."""
        known = dict.fromkeys([*self.left_out, *names])
        if len(known) > _MOST_NAMES:
            harmless = list(filter(unread.is_metadata, known))
            others = [name for name in known if not unread.is_metadata(name)]
            kept = {*harmless[:_MOST_NAMES], *others[:_MOST_NAMES]}
            known = {name: None for name in known if name in kept}
        self.left_out = list(known)

    def measure(self, lengths: NDArray[np.integer], num_targets: NDArray[np.integer]) -> None:
        """Take the totals from every sequence's length and number of targets."""
        self.num_sequences, self.num_tokens, self.num_trained = len(lengths), int(lengths.sum()), int(num_targets.sum())
        values = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        self.lengths = dict(zip(_PERCENTILES, map(int, values), strict=True))

    def __str__(self) -> str:
        lines = [f"Kept {self.num_kept:,} of {self.num_rows:,} rows ({self.layout}){self._reservation()}."]
        for finding in Finding:
            if count := self.counts.get(finding.key):
                tally = Tally(finding.value.format(max_length=self.max_length), count, self.first_rows[finding.key])
                lines.append(f"  {count:,} {tally.text}: {tally.labels}")
            if finding is Finding.FAULTY:
                lines += [f"    {kind.count:,} ({kind.labels}): {kind.text}" for kind in self.faults]
        if self.counts.keys() & _LOST_TO_LENGTH:
            lines.append("  Raise max_length to keep more.")
        lines += [f"  {tally.count:,} {tally.text}: {tally.labels}" for tally in self.notices]
        if self.plain_rows:
            lines.append(
                f"  Plain text bypasses the model's chat template, as in {', '.join(self.plain_rows[:_NUM_SHOWN])}. "
                "For a model that is to chat, give messages."
            )
        if self.left_out:
            perhaps_more = ", ..." if len(self.left_out) >= _MOST_NAMES else ""
            lines.append(f"  Left out, since nothing reads them: {', '.join(map(repr, self.left_out))}{perhaps_more}")
        if self.num_sequences:
            share = f", of which {self.num_trained:,} ({self.num_trained / self.num_tokens:.1%}) are trained"
            lines += [
                f"  Tokens: {self.num_tokens:,} in {self.num_sequences:,} "
                + (f"sequences{share}" if self.num_trained else "prompts"),
                "  Lengths: " + ", ".join(f"{name} {length:,}" for name, length in self.lengths.items()),
                "  Stop tokens: " + ", ".join(f"{text!r} ({token})" for text, token in self.stop_tokens.items()),
            ]
        return "\n".join(lines)

    def _reservation(self) -> str:
        """End the first line with what makes this a warning, unless the count of rows shows that."""
        if self.num_kept < self.num_rows:
            return ""
        said = list(dict.fromkeys(text for finding, text in _OF_KEPT_ROWS.items() if finding.key in self.counts))
        if names := [repr(name) for name in self.left_out if not unread.is_metadata(name)]:
            said.append(f"nothing reads {', '.join(names[:_NUM_SHOWN])}{' and more' * (len(names) > _NUM_SHOWN)}")
        return f", but {', and '.join(said)}" if said else ""

    @property
    def is_warning(self) -> bool:
        return bool(self.counts) or not all(map(unread.is_metadata, self.left_out))

    def show(self, title: str | None = None) -> None:
        (log.warning if self.is_warning else log.info)("%s%s", f"{title}: " if title else "", self)
        with said_already():  # prompts, and rows with images, are read again during training
            for name in self.left_out:
                unread.leave_out(name)


@dataclass(frozen=True)
class Fault:
    label: str  # of the row
    message: str
    check: str  # the place in the source that refused the row

    @classmethod
    def of(cls, label: str, error: InputError) -> Self:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        return cls(label, str(error), f"{frame.f_code.co_filename}:{line}")


class Faults:
    """Counts faults by kind. Two are of one kind if the same check found them and only their numbers differ."""

    def __init__(self) -> None:
        self.count = 0
        self._kinds: dict[tuple[str, str], Tally] = {}

    def add(self, fault: Fault) -> None:
        self.count += 1
        kind, message = (fault.check, _NUMBER.sub("0", fault.message)), fault.message
        if kind not in self._kinds and sum(check == fault.check for check, _ in self._kinds) >= _MOST_WORDINGS:
            kind = fault.check, ""
        if kind not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            kind, message = ("", ""), _OTHERS
        self._kinds.setdefault(kind, Tally(message)).add(fault.label)

    @property
    def kinds(self) -> list[Tally]:
        """The kinds, in the order of their first rows."""
        return list(self._kinds.values())

    def error(self, num_rows: int, *, is_whole: bool) -> InputError:
        """Return the error that refuses the data. `is_whole` says whether `num_rows` are all its rows."""
        lines = [f"In {kind.first_rows[0]}: {kind.text}" + _others(kind) for kind in self.kinds]
        rows = f"the {num_rows:,} rows" if is_whole else f"the first {num_rows:,} rows"
        if self.count == 1:
            return InputError(lines[0])
        if self.count == num_rows:
            total = f"None of {rows} can be read."
        else:
            total = f"In all, {self.count:,} of {rows} have faults. Mend them, or set drop_bad_rows to leave them out."
        return InputError(("\n" if len(lines) > 1 else " ").join([*lines, total]))


def _others(kind: Tally) -> str:
    return f" ({kind.count:,} rows are like this: {kind.labels})" if kind.count > 1 else ""
