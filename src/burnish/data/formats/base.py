"""A format says what one row becomes, and how a row that is too long is cut."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from burnish.chat import Chat
from burnish.data.readers.media_files import MediaLoader
from burnish.data.readers.rows import Row, Rows
from burnish.data.report import Finding
from burnish.data.schema.recognition import FileSchemas, recognise
from burnish.data.schema.row_schemas import RowSchema, Use
from burnish.data.schema.tools import ToolSchemas
from burnish.data.store.examples import Examples
from burnish.errors import InputError
from burnish.sequence import IntArray, Media, Sequence, Unit


@dataclass(frozen=True)
class Encoded:
    """What one row became."""

    sequences: Unit  # empty if the row is dropped
    findings: tuple[Finding, ...] = ()
    columns: tuple[str, ...] = ()  # the names of what stays in the row, to be read at training time

    @classmethod
    def compare(cls, whole: Unit, kept: Unit) -> "Encoded":
        """Return `kept`, with a finding for whatever it has lost of `whole`."""
        if not kept:
            return cls((), (Finding.CUT_AWAY if any(len(sequence.at) for sequence in whole) else Finding.NO_TARGET,))
        if kept == whole:  # the same objects
            return cls(kept)
        if sum(len(sequence.at) for sequence in kept) < sum(len(sequence.at) for sequence in whole):
            return cls(kept, (Finding.CUT, Finding.ANSWER_CUT))
        if sum(len(sequence.tokens) for sequence in kept) < sum(len(sequence.tokens) for sequence in whole):
            return cls(kept, (Finding.CUT,))
        return cls(kept)


@dataclass(frozen=True)
class Format(ABC):
    """Turns a row into sequences. Every option that changes them must be a field, since `repr` is the cache's key."""

    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    tools: ToolSchemas | None = field(default=None, kw_only=True)

    use: ClassVar[Use]
    numbers: ClassVar[tuple[str, ...]] = ()  # the columns, of one number each, that every sequence carries

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"max_length must be at least 2, or None for no limit, not {self.max_length}.")
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise InputError(f"truncation_mode must be 'keep_start' or 'keep_end', not {self.truncation_mode!r}.")

    @abstractmethod
    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded: ...

    @property
    def runs_user_code(self) -> bool:
        """Whether rows go through the user's code, which may give another result next time and is never cached."""
        return False

    def schema(self, rows: Rows, chat: Chat) -> RowSchema:
        return replace(recognise(rows, self.use, chat), tools=self.tools)

    def file_schemas(self, rows: Rows, chat: Chat, media_loader: MediaLoader) -> FileSchemas:
        return FileSchemas(rows, lambda part: self.schema(part, chat), media_loader)

    def with_tools(self, tools: ToolSchemas) -> Self:
        """Return this format with the tools of a trainer or its environments in every prompt."""
        return replace(self, tools=tools)

    def min_examples(self, num_rows: int, lengths: IntArray) -> float:
        """Return at least how many examples some kept rows make, which says how far to read a stream."""
        return num_rows

    def join(self, examples: Examples, rows: Rows) -> Examples:
        """Return the examples that are trained, which differ for a format whose sequences span rows."""
        return examples

    def check_length(self, length: int, max_positions: int) -> None:
        """Refuse a sequence that is too long for a model with a hard context limit."""
        if length > max_positions:
            raise InputError(
                f"its {length} tokens exceed the model's {max_positions} positions. "
                f"Set max_length to {max_positions} or less."
            )

    def cut(self, sequence: Sequence) -> Sequence:
        """Keep at most `max_length` tokens, and the targets among them that still follow a token."""
        length = self.max_length
        if length is None or len(sequence.tokens) <= length:
            return sequence
        start = 0 if self.truncation_mode == "keep_start" else len(sequence.tokens) - length
        at = sequence.at - start
        kept = (at >= 0) & (at < length - 1)
        tokens, media = sequence.tokens[start : start + length], _media_within(sequence, start, length)
        return Sequence(tokens, at[kept], sequence.targets[kept], sequence.columns, media=media)

    def cut_each(self, whole: Unit) -> Encoded:
        """Cut sequences that are trained apart, keeping those that still have a target."""
        return Encoded.compare(whole, tuple(sequence for sequence in map(self.cut, whole) if len(sequence.at)))


def _media_within(sequence: Sequence, start: int, length: int) -> tuple[Media, ...]:
    """Return the media that a cut keeps. Only those after the cut may be lost, since nothing kept depends on them."""
    kept = tuple(media.moved(-start) for media in sequence.media if media.start < start + length)
    if kept and (kept[0].start < 0 or kept[-1].stop > length):
        whole = len(sequence.tokens)
        needed = whole - sequence.media[0].start if start else kept[-1].stop
        raise InputError(
            f"max_length={length} would cut into its images or videos. It takes {needed} tokens to keep them, and "
            f"{whole} to keep the whole row. Raise max_length or set it to None."
        )
    return kept
