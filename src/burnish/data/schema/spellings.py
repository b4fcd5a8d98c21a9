"""The table of how other tools spell messages, parts, calls, results, tools and marks. A new spelling is one word.

Each of transformers' names is followed by its other spellings, the most trusted first. Letter case and the way in which
words are joined do not matter, so `tool_use_id` covers `toolUseId`.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from burnish.chat import unread
from burnish.errors import InputError

Item = dict[str, Any]


@lru_cache(maxsize=4096)
def normalize_key(word: Any) -> str:
    return re.sub(r"[\s_.:-]", "", unicodedata.normalize("NFKC", str(word)).lower())


def is_filled(value: Any) -> bool:
    return isinstance(value, str | list | tuple | dict) and bool(value)


class Spellings:
    """Maps each of transformers' names, and its other spellings, to that name."""

    def __init__(self, **others: str) -> None:
        self.spelt = {word: name for name, words in others.items() for word in (name, *words.split())}
        self._names = {normalize_key(word): name for word, name in self.spelt.items()}
        self._ranks = {word: rank for rank, word in enumerate(self._names)}

    def find(self, word: Any) -> str | None:
        return self._names.get(normalize_key(word)) if isinstance(word, str) else None

    def respell(self, item: Mapping[Any, Any]) -> Item:
        """Copy `item` without nulls, giving each name the value of its best spelling. Other keys stay in place."""
        respelt: Item = {}
        found: dict[str, list[str]] = {}
        for key, value in item.items():
            if value is not None and (name := self.find(key)):
                found.setdefault(name, []).append(key)
            elif value is not None:
                respelt[key] = value
        for name, keys in found.items():
            if len(keys) > 1:
                if len(set(map(normalize_key, keys))) < len(keys):
                    raise InputError(f"has the key {name!r} in two spellings. Remove one.")
                keys.sort(key=lambda key: (not is_filled(item[key]), self._ranks[normalize_key(key)]))
                respelt |= {key: item[key] for key in keys[1:] if not unread.is_empty(item[key])}
            respelt[name] = item[keys[0]]
        return respelt


ROLES = Spellings(
    user="human prompter",
    assistant="gpt chatgpt model ai bot chatbot",
    system="",
    developer="",
    tool="observation function ipython tool_response tool_result function_response",
    function_call="tool_call",  # a turn of the assistant whose content is one call, or a list of them
)
MESSAGE = Spellings(
    role="from author speaker sender",
    content="value parts message text utterance refusal",
    tool_calls="function_call tool_call",
    tool_call_id="tool_use_id call_id",
    tool_results="",
    name="tool_name",
    type="",
    reasoning_content="",
    reasoning="",
    thinking="",
)
# Keys that hold the message itself, in an item that has no content of its own.
ENVELOPES = Spellings(data="kwargs message")
# One item that holds a question and its answer.
EXCHANGE = Spellings(
    system="",
    user="human instruction question query prompt input",
    assistant="gpt ai bot output response answer completion",
)

# A part's `type`, or the key that holds a part which has none.
KINDS = Spellings(
    text="input_text output_text refusal",
    thinking="reasoning reasoning_content reasoning_text summary_text",
    json="document",
    tool_use="tool_call function_call",
    tool_result="tool_response function_response function_call_output",
    image="image_url input_image",
    video="video_url input_video",
    inline_data="file_data file input_file audio audio_url input_audio",  # its media type says what it is
    cache_point="redacted_thinking",  # for the service alone, with no text that a model could read
)
TEXT = Spellings(type="", text="content value refusal input_text output_text", thought="")
THINKING = Spellings(type="", thinking="reasoning reasoning_content reasoning_text text content value summary")
DATA = Spellings(type="", data="json value")
CALL = Spellings(type="", id="", function="")
FUNCTION = Spellings(name="tool_name function_name tool", arguments="args input parameters params kwargs tool_input")
# OpenAI's Responses API gives a call an `id` of its own beside the `call_id` that its result names.
CALL_ID = Spellings(call_id="tool_call_id tool_use_id id")
RESULT = Spellings(
    type="",
    tool_call_id="tool_use_id call_id id",
    name="tool_name",
    content="output",
    data="response result outputs",
)
MEDIA = Spellings(
    type="",
    source_type="",
    location="image video image_url video_url url path file_uri uri content value",
    base64="data bytes",
    media_type="mime_type format",
)
MEDIA_ENVELOPES = Spellings(source="s3_location")

TOOL_ENVELOPES = Spellings(tools="", tool_spec="function_declarations")
TOOL = Spellings(parameters="", input_schema="parameters_json_schema")
# Keys of a request, a tool or a call that are for the service, which does not show them to its model.
SETTINGS = Spellings(cache_control="cache_point thought_signature tool_choice function_calling_config")

MARKS = Spellings(
    weight="""loss train training trainable loss_mask step_loss_mask loss_scale loss_weight compute_loss with_loss
        output_with_loss""",  # true where it is trained
    masked="is_masked no_loss ignore_loss skip_loss",  # true where it is not
    prefix="partial",  # true on the start of an answer that is given to the model, and otherwise says nothing
)
SPANS = Spellings(train_detail="train_details training_detail training_details")


def unwrap(item: Item, key: str, within: str) -> Item:
    """Return the keys of the object under `key` among those beside it."""
    return merge(without(item, key), item[key], within)


def merge(item: Item, over: Mapping[str, Any], within: str) -> Item:
    """Return the keys of both. A value of `item` that gives way to another counts as unread."""
    over = {key: value for key, value in over.items() if value is not None}
    lost = {key: old for key, old in item.items() if key in over and not (type(old) in (str, int) and old == over[key])}
    check_keys(lost, within)
    return item | over


def without(item: Mapping[str, Any], *keys: str) -> Item:
    return {key: value for key, value in item.items() if key not in keys}


def check_keys(item: Mapping[str, Any], within: str) -> None:
    """Name or refuse the keys that are left of an object which does not reach the template."""
    try:
        for key, value in item.items():
            unread.check_key(key, value, within)
    except InputError as error:
        raise InputError(f"cannot be read. {error}") from None
