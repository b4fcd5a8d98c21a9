"""What became of a dataset's rows, counted for the user."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum

from burnish.notices import log

_NUM_SHOWN = 3


class Finding(Enum):
    CUT = "cut to {max_length} tokens"
    ANSWER_CUT = "of those lost trained tokens in the cut"
    CUT_AWAY = "dropped, since the cut to {max_length} tokens leaves nothing to train"
    NO_TARGET = "dropped for having no token to train"
    IDENTICAL = "with identical sides, which show no preference"
    IDENTICAL_AFTER_CUT = "with sides that are identical after the cut"


@dataclass
class Report:
    layout: str
    max_length: int | None
    num_rows: int = 0
    num_kept: int = 0
    counts: Counter[Finding] = field(default_factory=Counter)
    first_labels: defaultdict[Finding, list[str]] = field(default_factory=lambda: defaultdict(list))

    def note(self, finding: Finding, label: str) -> None:
        self.counts[finding] += 1
        if self.counts[finding] <= _NUM_SHOWN:
            self.first_labels[finding].append(label)

    def __str__(self) -> str:
        lines = [f"Kept {self.num_kept:,} of {self.num_rows:,} rows ({self.layout})."]
        for finding in Finding:
            if count := self.counts[finding]:
                labels = ", ".join(self.first_labels[finding]) + (", ..." if count > _NUM_SHOWN else "")
                lines.append(f"  {count:,} {finding.value.format(max_length=self.max_length)}: {labels}")
        if self.counts[Finding.CUT] or self.counts[Finding.CUT_AWAY]:
            lines.append("  Raise max_length to keep more.")
        return "\n".join(lines)

    def show(self) -> None:
        (log.warning if self.counts else log.info)("%s", self)
