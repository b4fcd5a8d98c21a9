"""A format says what one row becomes, and how a row that is too long is cut."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from burnish.chat import Chat
from burnish.data.readers.rows import Row, Rows
from burnish.data.report import Finding
from burnish.data.schema.recognition import recognise
from burnish.data.schema.row_schemas import RowSchema, Use
from burnish.data.schema.tools import ToolSchemas
from burnish.data.store.examples import Examples
from burnish.errors import InputError
from burnish.sequence import IntArray, Media, Sequence, Unit


@dataclass(frozen=True)
class Encoded:
    sequences: Unit  # empty if the row is dropped
    findings: tuple[Finding, ...] = ()
    columns: tuple[str, ...] = ()  # the names of what stays in the row, to be read at training time

    @classmethod
    def compare(cls, whole: Unit, kept: Unit) -> "Encoded":
        """`kept`, with a finding for whatever it has lost of `whole`."""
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
    """Every option that changes the result must be a field, since the cache knows a format by its `repr`."""

    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    offer: ToolSchemas | None = field(default=None, kw_only=True)

    use: ClassVar[Use]
    numbers: ClassVar[tuple[str, ...]] = ()  # the columns, of one number each, that every sequence carries

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"max_length must be at least 2, or None for no limit, not {self.max_length}.")
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise InputError(f"truncation_mode must be 'keep_start' or 'keep_end', not {self.truncation_mode!r}.")

    @abstractmethod
    def encode(self, row: Row, layout: RowSchema, chat: Chat) -> Encoded: ...

    @property
    def runs_user_code(self) -> bool:
        """Such code may read files, count its calls or draw random numbers, so nothing can vouch for a rerun."""
        return False

    def layout(self, rows: Rows, chat: Chat) -> RowSchema:
        return replace(recognise(rows, self.use, chat), offer=self.offer)

    def offering(self, offer: ToolSchemas) -> Self:
        """For a trainer with tools or an environment."""
        return replace(self, offer=offer)

    def rows_worth(self, num_rows: int, lengths: IntArray) -> float:
        """At least how many places in a batch some kept rows fill, which says how far to read a stream."""
        return num_rows

    def join(self, examples: Examples, rows: Rows) -> Examples:
        """The sequences that are trained, for a format whose sequences span rows."""
        return examples

    def check_length(self, length: int, max_positions: int) -> None:
        """Refuse a sequence that is too long for a model with a hard context limit."""
        if length > max_positions:
            raise InputError(
                f"its {length} tokens exceed the model's {max_positions} positions. "
                f"Set max_length to {max_positions} or less."
            )

    def cut(self, sequence: Sequence) -> Sequence:
        """At most `max_length` tokens, and the targets among them that still follow a token."""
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
    """Media after the cut go with all that could depend on them. No other may be lost, in whole or in part."""
    kept = tuple(media.moved(-start) for media in sequence.media if media.start < start + length)
    if kept and (kept[0].start < 0 or kept[-1].stop > length):
        whole = len(sequence.tokens)
        needed = whole - sequence.media[0].start if start else kept[-1].stop
        raise InputError(
            f"max_length={length} would cut into its images or videos. It takes {needed} tokens to keep them, and "
            f"{whole} to keep the whole row. Raise max_length or set it to None."
        )
    return kept


def cut_keeps_an_answer(format: Format, values: Row, whole: Sequence, chat: Chat) -> bool:
    """`whole` is the row's one sequence, of more than `max_length` tokens. Plain text is all answer."""
    assert format.max_length is not None
    if "completion" in values and isinstance(values["prompt"], str):
        return bool(len(format.cut(chat.continuation(values["prompt"], values["completion"])).at))
    if "completion" in values:
        messages, start = values["prompt"] + values["completion"], len(values["prompt"])
    else:
        messages, start = values.get("messages", []), 0
    turns = enumerate(messages[start:], start)
    if not (answers := [n for n, message in turns if message["role"] == "assistant" and message.get("weight") != 0]):
        return True
    if format.truncation_mode == "keep_start":
        return (
            not answers[0] or len(chat.prompt(messages[: answers[0]], **values["options"]).tokens) < format.max_length
        )
    num_after = len(whole.tokens) - len(chat.transcript(messages[: answers[-1] + 1], **values["options"]).tokens)
    return num_after < format.max_length - 1  # the first token that is kept is no target
