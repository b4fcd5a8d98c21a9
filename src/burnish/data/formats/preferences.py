"""Encodes rows for preference methods: a chosen and a rejected completion, or one completion and a label."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from burnish.chat import Chat, unread
from burnish.data.formats.base import Encoded, Format
from burnish.data.formats.tokenized import tokenized_side
from burnish.data.readers.rows import Row
from burnish.data.report import Finding
from burnish.data.schema.canonical import require_prompt
from burnish.data.schema.columns import Messages
from burnish.data.schema.row_schemas import RowSchema, Use
from burnish.data.store.examples import Examples
from burnish.errors import InputError
from burnish.sequence import Sequence, Unit

_SIDES = ("chosen", "rejected")
_SPLIT_ROWS = 1000  # TRL splits this many pairs at a time, and lists their chosen sides before their rejected ones


@dataclass(frozen=True)
class PreferenceFormat(Format):
    """A (chosen, rejected) pair. Each side is cut with its prompt, and both must keep a token to score."""

    use: ClassVar[Use] = Use.PREFERENCE

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        values = require_prompt(schema.read(row))
        if "margin" in values:  # which only a reward model is trained with
            unread.leave_out("margin")
        whole = tuple(_scored(values, name, values[name], chat) for name in _SIDES)
        if isinstance(values["prompt"], str):
            whole = _from_one_boundary(whole)
        kept = tuple(map(self.cut, whole))
        if not all(len(side.at) for side in kept):
            return Encoded((), (Finding.CUT_AWAY if all(len(side.at) for side in whole) else Finding.NO_TARGET,))
        encoded = Encoded.compare(whole, kept)
        if not _identical(kept):
            return encoded
        finding = Finding.IDENTICAL if _identical(whole) else Finding.IDENTICAL_AFTER_CUT
        return Encoded(kept, (*encoded.findings, finding))


@dataclass(frozen=True)
class TrainedPromptFormat(PreferenceFormat):
    """A pair whose chosen side is also trained on its prompt, as in ORPO. `prompt_targets` counts those targets."""

    numbers: ClassVar[tuple[str, ...]] = ("prompt_targets",)

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        encoded = super().encode(row, schema, chat)
        if not encoded.sequences:
            return encoded
        chosen, rejected = encoded.sequences
        in_prompt = np.arange(len(chosen.tokens)) <= chosen.at[0]
        for media in chosen.media:  # the model never writes a placeholder
            in_prompt[media.start : media.stop] = False
        whole = Sequence.from_mask(chosen.tokens, chosen.trained | in_prompt, chosen.media)
        chosen = whole.with_columns(prompt_targets=len(whole.at) - len(chosen.at))
        return replace(encoded, sequences=(chosen, rejected.with_columns(prompt_targets=0)))


@dataclass(frozen=True)
class UnpairedFormat(Format):
    """A completion whose `label` is 1 if it is desirable and 0 if not. A pair gives one of each."""

    use: ClassVar[Use] = Use.UNPAIRED
    numbers: ClassVar[tuple[str, ...]] = ("label",)

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        values = schema.read(row)
        whole = tuple(
            _scored(values, "completion", completion, chat).with_columns(label=label)
            for completion, label in values["completions"]
        )
        return self.cut_each(whole)


@dataclass(frozen=True)
class RewardFormat(Format):
    """A (chosen, rejected) pair of whole texts, with its `margin`. A cut text is another text, so none is cut."""

    use: ClassVar[Use] = Use.REWARD
    numbers: ClassVar[tuple[str, ...]] = ("margin",)

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        values = schema.read(row)
        if "tokenized_sides" in values:
            sides = [tokenized_side(values, ids, mask, chat.vocab_size) for ids, mask in values["tokenized_sides"]]
        else:
            sides = [_whole(values["prompt"] + values[name], values["options"], chat) for name in _SIDES]
        pair = tuple(side.with_columns(margin=values.get("margin", 0)) for side in sides)
        if self.max_length is not None and any(len(side.tokens) > self.max_length for side in pair):
            return Encoded((), (Finding.TOO_LONG,))
        return Encoded(pair, (Finding.IDENTICAL,) if _identical(pair) else ())


class LabelledSequences:
    """The sequences of `examples`, shuffled once with `seed`, or in the order read if that is None.

    With `block_size`, each comes with its mismatch: its own prompt and the completion of the one before it, going
    round within each block. A mismatch is cut to `max_length`. `apart` parts a pair's sides even without a `seed`.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        seed: int | None,
        block_size: int | None = None,
        max_length: int | None = None,
        apart: bool = False,
    ) -> None:
        self._examples, self._block_size, self._max_length = examples, block_size, max_length
        self._places = np.arange(examples.report.num_sequences)
        if (apart or seed is not None) and len(self._places) > len(examples):
            self._places = np.lexsort((-examples.column("label"), examples.owners // _SPLIT_ROWS))
        if seed is not None:
            self._places = self._places[np.random.default_rng(seed).permutation(len(self._places))]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Unit:
        row = self._examples.sequence(self._places[index])
        if self._block_size is None:
            return (row,)
        before = index - 1 if index % self._block_size else min(index + self._block_size, len(self)) - 1
        return row, self._fitted(self._examples.sequence(self._places[before]).after(row.prompt))

    def _fitted(self, mismatch: Sequence) -> Sequence:
        """Cut a mismatch to `max_length`, or shorter if that would split an image between its turns."""
        if (length := self._max_length) is not None:
            length = next((media.start for media in mismatch.media if media.start < length < media.stop), length)
        return UnpairedFormat(length).cut(mismatch)


def _whole(text: str | Messages, options: Row, chat: Chat) -> Sequence:
    if isinstance(text, str):
        return chat.text(text)
    return Sequence.from_completion([], chat.encode_as_rendered(text, **options))


def _scored(values: Row, name: str, completion: str | Messages, chat: Chat) -> Sequence:
    """Return the row's prompt and `completion`, as the one sequence that its likelihood is taken from."""
    prompt = values["prompt"]
    if isinstance(completion, str):
        return chat.continuation(prompt, completion)
    sequences = chat.sequences(prompt + completion, start=len(prompt), **values["options"])
    if not sequences:
        raise InputError(f"{name!r} has no assistant turn to score after the prompt. Add one, or remove the row.")
    if len(sequences) > 1:
        raise InputError(
            f"the chat template rewrites earlier turns, so {name!r} makes {len(sequences)} sequences where one is "
            "needed. Give it a single assistant turn."
        )
    return sequences[0]


def _from_one_boundary(pair: Unit) -> Unit:
    """Score both sides from the same token, since the prompt's last token may merge into one side alone."""
    start = min(side.at.min(initial=len(side.tokens)) for side in pair) + 1
    return tuple(Sequence.from_mask(side.tokens, np.arange(len(side.tokens)) >= start) for side in pair)


def _identical(pair: Unit) -> bool:
    return np.array_equal(pair[0].tokens, pair[1].tokens)
