"""Lists what datasets call their columns, and reads a value whatever the letter case of its name."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from burnish.data.readers.json_files import parse_json
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "dialogue", "dialog", "chat", "turns")
QUESTIONS = ("question", "instruction", "problem", "query", "input", "inputs", "input_text")
SPEAKERS = (("user", "assistant"), ("human", "assistant"))  # with any other answer, "user" is somebody's name
# A response is there to be imitated. A reference is more often there for a reward to compare with.
RESPONSES = ("output", "response", "completion", "outputs", "output_text", "reply")
REFERENCES = ("solution", "answer", "target", "targets")  # beside a worked solution, the answer is its last line
ANSWERS = (*RESPONSES, *REFERENCES)
SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_completion", "rejected_completion"),
    ("response", "rejected_response"),
    ("accepted", "rejected"),
    ("preferred", "dispreferred"),
    ("response_j", "response_k"),
)
TOKENIZED_SIDES = (("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids"))
REJECTED_ENDINGS = ("rejected_response", "rejected_messages")  # beside a conversation that ends with the chosen turn
LABELS = ("label", "kto_tag")

SYSTEMS: tuple[str, ...] = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
SYSTEMS += ("system prompt", "systemprompt", "system message", "systemmessage")
CONTEXTS = ("context", "passage")
TOOLS = ("tools", "functions", "toolconfig", "tool_config")
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
ROW_SWITCHES = ("train", "trainable", "loss")

LOSS_MASKS = ("loss_mask", "loss_masks", "train_mask", "target_mask", "label_mask", "response_mask", "action_mask")
ASSISTANT_MASKS = ("assistant_masks", "assistant_mask")
BESIDE_IDS = ("labels", "attention_mask", "completion_mask", "seq_lengths", "position_ids")
Messages = list[dict[str, Any]]
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Columns(dict[str, Any]):
    """A row's values that are not null, by name in lower case. NaN is null: it is how pandas writes an empty cell.

    Of names that then clash, one that was in lower case already wins. Without one they are an error once asked for.
    """

    def __init__(self, row: Mapping[Any, Any]) -> None:
        self.clashes: set[str] = set()
        for key, value in row.items():
            if not is_null(value) and self.setdefault(name := fold(key), value) is not value:
                self.clashes.add(name)
        self._shadowing = {name for name in self.clashes if not is_null(row.get(name))}
        self.update({name: row[name] for name in self._shadowing})
        self.clashes -= self._shadowing
        self.row = row
        self.used: set[str] = set()  # the names that have been read

    def read(self, name: str) -> Any:
        self.used.add(name)
        if name in self.clashes:
            spellings = " and ".join(repr(key) for key in self.row if fold(key) == name)
            raise InputError(f"the columns {spellings} differ only in case or spacing. Remove or rename one.")
        if name in self._shadowing:
            warn_once(f"Two columns spell {name!r}, and the one in lower case is used.")
        return self.get(name)

    def first_of(self, names: Iterable[str]) -> str | None:
        """Return which of these spellings the row has."""
        return next((name for name in names if name in self), None)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def fold(name: Any) -> str:
    return str(name).strip().lower()


def column(row: Mapping[str, Any], name: str) -> Any:
    """Return the value under `name` in any letter case, or None."""
    return Columns(row).read(fold(name))


def reward_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that reward functions receive under their own names."""
    return {name: value for name, value in row.items() if fold(name) not in ("prompt", "completion")}


def from_json(value: Any, name: str) -> Any:
    """Return what a string spells in JSON, and None for a blank one. Other values are returned as they are."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except json.JSONDecodeError as error:
        remedy = " Write it with json.dumps, not as Python prints it." if error.doc[error.pos :][:1] == "'" else ""
        raise InputError(f"{name!r} is a string that is not JSON ({error.msg}).{remedy}") from None


def as_json(value: Any, name: str, kind: type) -> Any:
    value = from_json(value, name)
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name!r} must be a {kind.__name__}, or one as a JSON string, not {type(value).__name__}.")
    return value


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name!r} must be a string, not {type(value).__name__}.")
    return value


def as_answer(value: Any, name: str) -> str:
    return str(value) if isinstance(value, int | float) else as_text(value, name)


def is_label(value: Any) -> bool:
    return fold(value) in _LABELS


def as_label(value: Any) -> bool:
    if not is_label(value):
        raise InputError(f"'label' must be true, false, 1 or 0, not {value!r:.40}.")
    return _LABELS[fold(value)]


def as_margin(value: Any) -> float:
    try:
        if math.isfinite(margin := float(value)):
            return margin
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"'margin' must be a number such as 0.5, not {value!r:.40}.")
