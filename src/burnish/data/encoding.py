"""The one pass from rows to stored examples. An encoder says what a single row becomes, and keeps no state."""

from collections.abc import Callable
from dataclasses import dataclass

from burnish.data.report import Finding, Report
from burnish.data.rows import Row, Rows
from burnish.data.store import Examples
from burnish.errors import InputError
from burnish.sequence import Unit


@dataclass(frozen=True)
class Encoded:
    sequences: Unit  # empty if the row is dropped
    findings: tuple[Finding, ...] = ()

    @classmethod
    def compare(cls, whole: Unit, kept: Unit) -> "Encoded":
        """`kept`, with a finding for whatever it has lost of `whole`."""
        if not kept:
            return cls((), (Finding.CUT_AWAY if any(len(sequence.at) for sequence in whole) else Finding.NO_TARGET,))
        if sum(len(sequence.at) for sequence in kept) < sum(len(sequence.at) for sequence in whole):
            return cls(kept, (Finding.CUT, Finding.ANSWER_CUT))
        if sum(len(sequence.tokens) for sequence in kept) < sum(len(sequence.tokens) for sequence in whole):
            return cls(kept, (Finding.CUT,))
        return cls(kept)


def encode_rows(rows: Rows, encode: Callable[[Row], Encoded], report: Report) -> Examples:
    """Encode every row, fill in `report` and show it."""
    examples = Examples(report)
    for index, row in enumerate(rows):
        with rows.blame(index):
            encoded = encode(row)
        for finding in encoded.findings:
            report.note(finding, rows.label(index))
        if encoded.sequences:
            examples.append(index, encoded.sequences)
    report.num_rows, report.num_kept = len(rows), len(examples)
    if not len(examples):
        raise InputError(f"No row is left to train on. {report}")
    report.show()
    return examples
