"""Lists the schemas that rows may have, and reads a row by its schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from itertools import product

from burnish.data.readers.media_files import MediaLoader
from burnish.data.readers.rows import Row
from burnish.data.schema import canonical
from burnish.data.schema.columns import (
    ANSWERS,
    CONVERSATIONS,
    LABELS,
    QUESTIONS,
    REJECTED_ENDINGS,
    RESPONSES,
    SIDES,
    SPEAKERS,
    TOKENIZED_SIDES,
    Columns,
    from_json,
)
from burnish.data.schema.marks import check_row_label, check_row_weight
from burnish.data.schema.tools import ToolSchemas
from burnish.data.schema.unread_columns import check_unread_columns
from burnish.data.schema.visuals import with_visuals
from burnish.errors import InputError


class Use(Enum):
    """What rows are wanted for, with the command that trains on them."""

    SUPERVISED = "burnish sft"
    PREFERENCE = "burnish dpo"
    REWARD = "burnish reward"
    UNPAIRED = "burnish kto"
    PROMPTS = "burnish grpo"


@dataclass(frozen=True)
class RowSchema:
    """The columns that a dataset's rows have, and the function that converts them to the canonical form."""

    columns: tuple[str, ...]
    convert: Callable[[Columns, tuple[str, ...], bool], Row] = field(repr=False)
    title: str = ""  # of a format that is not TRL's
    as_chat: bool = True  # whether a question becomes a user's turn, or a line of text
    encoded: tuple[str, ...] = ()  # columns that could be plain text, and hold messages as JSON in this dataset
    media_loader: MediaLoader = field(default_factory=MediaLoader, repr=False, compare=False)
    tools: ToolSchemas | None = None
    drops_false: bool = False  # whether an answer that is labelled false is one to leave out
    passes_columns: bool = False  # whether the other columns go to the user's code, whose business they then are

    @property
    def name(self) -> str:
        return ": ".join(filter(None, (self.title, " + ".join(self.columns))))

    def read(self, row: Row) -> Row:
        """Return the row in the canonical form, with its `options` for the chat template.

        Every column is read, named in the report or refused. A row that is not to be trained raises `DroppedRowError`.
        """
        columns = Columns(row)
        for name in self.columns:
            if columns.read(name) is None:
                raise InputError(f"{name!r} is missing or null. Every row needs the first row's layout, {self.name}.")
        for name in self.encoded:
            columns[name] = from_json(columns[name], name)
        values = with_visuals(self.convert(columns, self.columns, self.as_chat), columns, self.media_loader)
        is_text = isinstance(values.get("prompt", values.get("messages", "")), str)
        values |= {"options": {} if is_text else canonical.template_options(columns, self.columns)}
        if self.columns and len(columns) > len(self.columns) and not self.passes_columns:
            self._read_the_rest(columns, values)
        return self.tools.added_to(values, row) if self.tools else values

    def _read_the_rest(self, columns: Columns, values: Row) -> None:
        if "columns" not in values:  # or else the rewards get them
            check_row_weight(columns)
        if self.drops_false and ("completion" in values or "messages" in values):
            check_row_label(columns)
        if self.tools and None not in self.tools.schemas:
            columns.read("environment")
        check_unread_columns(columns, values)


def _spelt(convert: Callable[..., Row], *choices: Sequence[str | tuple[str, ...]]) -> list[RowSchema]:
    """Return a schema for each way to take one name, or one pair of names, from every choice."""
    named = (tuple(n for c in chosen for n in ((c,) if isinstance(c, str) else c)) for chosen in product(*choices))
    return [RowSchema(names, convert) for names in named]


_SIDES = SIDES[0]
_PAIRS = (
    RowSchema(("prompt", *_SIDES), canonical.pair),
    RowSchema(_SIDES, canonical.pair),
    RowSchema(("messages", *_SIDES), canonical.pair),
    RowSchema(("question", *_SIDES), canonical.pair),
    RowSchema(("conversations", *_SIDES), canonical.pair, "ShareGPT"),
    RowSchema(("instruction", *_SIDES), canonical.pair, "Alpaca"),
    RowSchema(("input", "preferred_output", "non_preferred_output"), canonical.pair, "OpenAI"),
)
SCHEMAS = {
    Use.SUPERVISED: (
        RowSchema(("input_ids",), canonical.tokenized),
        RowSchema(("prompt", "completion"), canonical.completion),
        RowSchema(("messages",), canonical.conversation),
        RowSchema(("text",), canonical.text),
        RowSchema(("question", "answer"), canonical.completion),
        RowSchema(("conversations",), canonical.conversation, "ShareGPT"),
        RowSchema(("instruction", "output"), canonical.completion, "Alpaca"),
    ),
    Use.PREFERENCE: _PAIRS,
    Use.REWARD: (*(RowSchema(sides, canonical.tokenized_pair) for sides in TOKENIZED_SIDES), *_PAIRS),
    Use.UNPAIRED: (
        RowSchema(("prompt", "completion", "label"), canonical.labelled),
        RowSchema(("messages", "label"), canonical.labelled),
        RowSchema(("question", "answer", "label"), canonical.labelled),
        RowSchema(("conversations", "label"), canonical.labelled, "ShareGPT"),
        RowSchema(("instruction", "output", "label"), canonical.labelled, "Alpaca"),
        *(replace(schema, convert=canonical.split_pair) for schema in _PAIRS),
    ),
    Use.PROMPTS: (
        RowSchema(("prompt",), canonical.prompt),
        RowSchema(("question",), canonical.prompt),
        RowSchema(("messages",), canonical.prompt),
        RowSchema(("conversations",), canonical.prompt, "ShareGPT"),
        RowSchema(("instruction",), canonical.prompt, "Alpaca"),
    ),
}
_OPENINGS = ("prompt", *QUESTIONS, *CONVERSATIONS)
_EXCHANGES = [*product(QUESTIONS, ANSWERS), *product(("prompt", *CONVERSATIONS), RESPONSES), *SPEAKERS]
_EXCHANGES.append(("prompt", "answer"))
_OTHER_PAIRS = [
    *_spelt(canonical.pair, (*_OPENINGS, ()), SIDES),
    *_spelt(canonical.other_ending, CONVERSATIONS, REJECTED_ENDINGS),
]
# Other tools' spellings. The first that fits is used, unless one of those above reads as much of the row.
OTHER_SCHEMAS = {
    Use.SUPERVISED: [
        *_spelt(canonical.completion, _EXCHANGES),
        *_spelt(canonical.conversation, CONVERSATIONS),
        RowSchema(("segments",), canonical.segments, "Axolotl"),
    ],
    Use.PREFERENCE: _OTHER_PAIRS,
    Use.REWARD: _OTHER_PAIRS,
    Use.UNPAIRED: [
        *_spelt(canonical.labelled, (*_EXCHANGES, *CONVERSATIONS), LABELS),
        *(replace(schema, convert=partial(canonical.split_pair, read=schema.convert)) for schema in _OTHER_PAIRS),
    ],
    Use.PROMPTS: _spelt(canonical.prompt, _OPENINGS),
}
COLUMN_NAMES = frozenset(
    name for use in Use for schema in (*SCHEMAS[use], *OTHER_SCHEMAS[use]) for name in schema.columns
)
