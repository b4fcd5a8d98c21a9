"""Converts a row whose schema is known into the canonical form that a format reads.

A schema's first column opens the exchange, and `opening` reads it. The others answer it.
"""

from collections.abc import Callable
from typing import Any

from burnish.chat import unread
from burnish.data.readers.rows import Row
from burnish.data.report import DroppedRowError, Finding
from burnish.data.schema import columns as column_names
from burnish.data.schema.columns import (
    ANSWERS,
    CONTEXTS,
    CONVERSATIONS,
    QUESTIONS,
    SYSTEMS,
    TOOLS,
    Columns,
    Messages,
    as_answer,
    as_json,
    as_label,
    as_margin,
    as_text,
    is_label,
    reward_columns,
)
from burnish.data.schema.conversations import as_messages, as_system, as_text_or_messages, turn
from burnish.data.schema.tools import as_tool, as_tools
from burnish.errors import InputError

Names = tuple[str, ...]
Part = str | Messages
HEAD = 40  # characters, by which a column is found in a text
_SYSTEMS = frozenset(SYSTEMS)
_BESIDE_IDS = (*column_names.BESIDE_IDS, *column_names.LOSS_MASKS, *column_names.ASSISTANT_MASKS)


def opening(row: Columns, names: Names, as_chat: bool) -> Part:
    """Return the prompt, or the whole conversation, that the first of `names` starts."""
    name, value = names[0], row[names[0]]
    if _is_request(names):
        opened: Part = as_messages(_request(row).read("messages"), "input.messages")
    elif name in CONVERSATIONS or (name not in ("question", "instruction") and isinstance(value, list)):
        opened = as_messages(value, name)
    elif name in QUESTIONS or not _is_trls(names):
        opened = _asked(row, name, as_chat or name == "instruction")
    else:
        opened = as_text_or_messages(value, name)
    return _with_system(row, opened)


def template_options(row: Columns, names: Names) -> dict[str, Any]:
    """Return the row's tools and template arguments, as keywords of `Chat`'s methods."""
    holder, tools = _request(row) if _is_request(names) else row, None
    for key in holder.keys() - {"messages", *TOOLS} if holder is not row else ():
        unread.leave_out(f"input.{key}")
    for key in (key for key in TOOLS if key in holder):
        # Gemini's `toolConfig` beside `tools` holds only settings, which `as_tools` names.
        if (not tools or key.endswith("config")) and (found := as_tools(holder.read(key), key)):
            if tools:
                raise InputError(f"it has tools in {key!r} and in another column. Remove one.")
            # TRL gives a template the column `tools` as it is, where the other trainers wrap a bare function.
            is_trls = key == "tools" and names[0] in ("messages", "prompt", "question", "chosen", "input")
            tools = found if is_trls else list(map(as_tool, found))
    arguments = as_json(row.read("chat_template_kwargs"), "chat_template_kwargs", dict)
    return {"tools": tools or None, "template_kwargs": arguments or None}


def tokenized(row: Columns, names: Names, as_chat: bool) -> Row:
    return {name: row.read(name) for name in ("input_ids", *_BESIDE_IDS) if name in row}


def tokenized_pair(row: Columns, names: Names, as_chat: bool) -> Row:
    """Return, for each side, the names of its ids and of any attention mask, and what those columns hold."""
    masks = [row.first_of((f"{side}_attention_mask", f"attention_mask_{side}")) for side in ("chosen", "rejected")]
    columns = {name: row.read(name) for name in (*names, *masks) if name}
    return columns | {"tokenized_sides": list(zip(names, masks, strict=True)), **_margin(row)}


def segments(row: Columns, names: Names, as_chat: bool) -> Row:
    """Read Axolotl's rows without a template: pieces of text, each trained or not."""
    pieces = [Columns(piece if isinstance(piece, dict) else {}) for piece in as_json(row["segments"], "segments", list)]
    for piece in pieces:
        if not (isinstance(piece.get("text"), str) and is_label(piece.get("label"))):
            raise InputError('each of \'segments\' must be {"label": true or false, "text": ...}.')
        for key in piece.keys() - {"text", "label"}:
            unread.check_key(key, piece[key], "segments[]")
    return {"segments": [(piece["text"], as_label(piece["label"])) for piece in pieces]}


def text(row: Columns, names: Names, as_chat: bool) -> Row:
    return {"text": as_text(row["text"], "text")}


def named_text(row: Columns, names: Names, as_chat: bool) -> Row:
    """Read the column that `dataset_text_field` names."""
    [name] = names
    if name in CONVERSATIONS[:2]:
        return conversation(row, names, as_chat)
    value = as_text_or_messages(row[name], name)
    return {"text" if isinstance(value, str) else "messages": value}


def conversation(row: Columns, names: Names, as_chat: bool) -> Row:
    return {"messages": opening(row, names, as_chat)}


def completion(row: Columns, names: Names, as_chat: bool) -> Row:
    prompt, response = _exchange(row, names, as_chat)
    prompt, [response] = _past_prefill(prompt, [_not_blank(response, row[names[1]])])
    return {"prompt": prompt, "completion": response}


def pair(row: Columns, names: Names, as_chat: bool) -> Row:
    sides: list[Any] = [_side(row[name], name) for name in names[-2:]]
    is_plain = len(names) == 3 and _is_trls(names) and isinstance(row[names[0]], str)
    if is_plain and all(isinstance(side, list) for side in sides):
        # Many datasets keep a plain copy of the question beside two whole conversations.
        is_copy = any(side[0]["role"] != "assistant" for side in sides)
        prompt: Part | None = None if is_copy else _with_system(row, turn("user", row[names[0]]))
    else:
        prompt = opening(row, names, as_chat) if len(names) == 3 else None
    if isinstance(prompt, list) and not _is_trls(names):
        sides = [turn("assistant", side) if isinstance(side, str) else side for side in sides]
    if len({type(part) for part in (prompt, *sides) if part is not None}) > 1:
        raise InputError("the prompt, `chosen` and `rejected` must all be strings, or all be lists of messages.")
    return _paired(row, prompt, _not_blank(sides[0], row[names[-2]]), sides[1])


def other_ending(row: Columns, names: Names, as_chat: bool) -> Row:
    """Read ms-swift's pairs: the chosen conversation, and either the rejected one or its last answer."""
    chosen, rejected = as_messages(row[names[0]], names[0]), _side(row[names[1]], names[1])
    if awaits_answer(chosen):
        raise InputError(f"{names[0]!r} must end with the chosen answer, whose alternative is {names[1]!r}.")
    if names[1] == "rejected_messages":
        return _paired(row, None, chosen, as_messages(rejected, names[1]))
    rejected = turn("assistant", rejected) if isinstance(rejected, str) else rejected
    return _paired(row, _with_system(row, chosen[:-1]), chosen[-1:], rejected)


def require_prompt(values: Row) -> Row:
    """Refuse a pair without a prompt, for methods that score its sides as completions."""
    if not values["prompt"]:
        raise InputError("the prompt is empty. Give a `prompt`, or start `chosen` and `rejected` with the same one.")
    return values


def split_pair(row: Columns, names: Names, as_chat: bool, read: Callable[..., Row] = pair) -> Row:
    values = require_prompt(read(row, names, as_chat))
    return {"prompt": values["prompt"], "completions": [(values["chosen"], True), (values["rejected"], False)]}


def labelled(row: Columns, names: Names, as_chat: bool) -> Row:
    """Read a labelled completion. The label of a whole conversation judges its last turn."""
    label = as_label(row[names[-1]])
    if len(names) == 3:
        prompt, response = _exchange(row, names, as_chat)
        prompt, [response] = _past_prefill(prompt, [_not_blank(response, row[names[1]]) if label else response])
        return {"prompt": prompt, "completions": [(response, label)]}
    messages: Any = opening(row, names, as_chat)
    if len(messages) < 2 or awaits_answer(messages):
        raise InputError(f"{names[0]!r} must hold a prompt, and end with the assistant turn that `label` judges.")
    return {"prompt": messages[:-1], "completions": [(messages[-1:], label)]}


def prompt(row: Columns, names: Names, as_chat: bool) -> Row:
    """Return the prompt, and the columns for rewards under their own spelling."""
    value = opening(row, names, as_chat)
    if names[0] in CONVERSATIONS and not awaits_answer(value):
        raise InputError(f"{names[0]!r} ends with the assistant's turn, so it is no prompt. Remove that turn.")
    columns = reward_columns(row.row)
    if "completion" in row:
        unread.leave_out("completion")
    if names[0] in QUESTIONS:
        solution, answer = row.read("solution"), row.read("answer")
        if solution is None and isinstance(answer, str | int | float):
            solution = str(answer).rpartition("####")[2].strip()
        if solution is not None or answer is not None:
            columns["solution"] = answer if solution is None else solution
    return {"prompt": value, "columns": columns}


def awaits_answer(messages: Any) -> bool:
    return messages[-1]["role"] != "assistant"


def text_after_question(row: Columns, name: str) -> str | None:
    """Return what follows the question in the column `text`, in lower case, or None if that holds no question."""
    text, question, given = (normalized(row.get(key, "")) for key in ("text", name, "input"))
    for part in (question, given if len(given) > HEAD else None):
        if part is not None and (start := text.find(part[:HEAD])) >= 0:
            return text[start + min(len(part), HEAD) :]
    return None


def normalized(value: Any) -> str:
    return " ".join(str(value).lower().split())


def shared_prompt_length(chosen: Part, rejected: Part) -> int:
    """Return how many characters or messages the sides share, leaving each at least one of its own."""
    for index, (ours, theirs) in enumerate(zip(chosen, rejected, strict=False)):
        if ours != theirs:
            return index - 1 if index and chosen[index - 1] == " " else index  # a space starts the next word's token
    return max(min(len(chosen), len(rejected)) - 1, 0)


def _is_trls(names: Names) -> bool:
    """Return whether a string is a text to continue, as TRL has it. Beside another tool's names it is a user's turn."""
    return names[0] == "prompt" and names[1:2] in ((), ("completion",), ("chosen",))


def _is_request(names: Names) -> bool:
    return names[:2] == ("input", "preferred_output")


def _exchange(row: Columns, names: Names, as_chat: bool) -> tuple[Part, Part]:
    prompt, (name, value) = opening(row, names, as_chat), (names[1], row[names[1]])
    if _is_trls(names):
        if type(prompt) is not type(response := _side(value, name)):
            raise InputError("`prompt` and `completion` must both be strings, or both be lists of messages.")
        return prompt, response
    if isinstance(prompt, str):
        return prompt, as_answer(value, name)
    if names[0] in CONVERSATIONS and not awaits_answer(prompt):
        raise InputError(f"{names[0]!r} ends with the assistant's turn, so {name!r} has nothing to answer.")
    is_messages = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    return prompt, as_messages(value, name) if is_messages else turn("assistant", as_answer(value, name))


def _side(value: Any, name: str) -> Part:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return str(value) if is_number and name != "completion" else as_text_or_messages(value, name)


def _not_blank(response: Part, cell: Any) -> Part:
    """Drop a row whose answer is an empty cell. Trained on, it would teach the model to stop at once."""
    if isinstance(cell, str) and not cell.strip(" "):
        raise DroppedRowError(Finding.BLANK_ANSWER)
    return response


def _past_prefill(prompt: Any, responses: list[Any]) -> tuple[Any, list[Any]]:
    """Join an assistant's turn that ends the prompt to each response, since sampling would continue that turn."""
    if isinstance(prompt, str) or len(prompt) < 2 or awaits_answer(prompt):
        return prompt, responses
    turns = [prompt[-1], *(response[0] for response in responses)]
    if not all(each == {"role": "assistant", "content": str(each.get("content"))} for each in turns):
        return prompt, responses
    begun = {"type": "text", "text": prompt[-1]["content"], "weight": 0}
    continued = ([begun, {"type": "text", "text": first["content"]}] for first in turns[1:])
    return prompt[:-1], [
        [{"role": "assistant", "content": parts}, *response[1:]]
        for parts, response in zip(continued, responses, strict=True)
    ]


def _paired(row: Columns, prompt: Part | None, chosen: Part, rejected: Part) -> Row:
    if prompt is None:
        length = shared_prompt_length(chosen, rejected)
        prompt, chosen, rejected = chosen[:length], chosen[length:], rejected[length:]
        prompt = prompt and _with_system(row, prompt)
    else:
        prompt, [chosen, rejected] = _past_prefill(prompt, [chosen, rejected])
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **_margin(row)}


def _margin(row: Columns) -> Row:
    return {} if row.read("margin") in (None, "") else {"margin": as_margin(row["margin"])}


def _asked(row: Columns, name: str, as_chat: bool) -> Part:
    """Return a question after its context and before its input, as a user's turn that follows any history."""
    question = as_text(row[name], name)
    before = [_text_of(row, key) for key in CONTEXTS if key in row]
    # A `text` that holds the question was made from it, and may hold the answer too.
    if "text" in row and row.first_of(ANSWERS) and text_after_question(row, name) is None:
        before.append(_text_of(row, "text"))
    after = _text_of(row, "input") if name != "input" and "input" in row else ""
    if name != "instruction" and after.strip() in question:
        after = ""
    if not (question.strip() or after.strip()):
        raise InputError(f"the {name} is empty. Fill it in or remove the row.")
    parts = [*(part for part in before if part.strip() not in question), question, after]
    content = "\n\n".join(part for part in parts if part.strip())
    if (history := _history(row, name)) or as_chat:
        return history + turn("user", content)
    return content.removesuffix("\n") + "\n"


def _text_of(row: Columns, name: str) -> str:
    """Return a column as text, with paragraphs joined. Other values have no one spelling, and stay unread."""
    value = row[name]
    if isinstance(value, list) and all(isinstance(item, str) for item in value) and name != "input":
        return "\n\n".join(row.read(name))
    return str(row.read(name)) if isinstance(value, str | int | float) else ""


def _history(row: Columns, question: str) -> Messages:
    if "history" not in row or (question != "instruction" and not str(row["history"]).startswith("[")):
        return []
    exchanges = as_json(row.read("history"), "history", list) or []
    if exchanges and all(isinstance(exchange, dict) for exchange in exchanges):
        return as_messages(exchanges, "history")
    messages = []
    for exchange in exchanges:
        if not isinstance(exchange, list | tuple) or [type(part) for part in exchange] != [str, str]:
            raise InputError("'history' must be a list of [instruction, response] pairs of strings.")
        messages += turn("user", exchange[0]) + turn("assistant", exchange[1])
    return messages


def _with_system(row: Columns, opened: Part) -> Part:
    """Put the row's system prompt first, unless the prompt has it already, as it does after `Dataset.map`."""
    if _SYSTEMS.isdisjoint(row):
        return opened
    name = next((name for name in SYSTEMS if row.get(name)), None) or str(row.first_of(SYSTEMS))
    if isinstance(row[name], int | float) or not (system := as_system(row.read(name), name)).strip():
        return opened
    if isinstance(opened, str):
        return opened if system.strip() in opened else f"{system}\n\n{opened}"
    first = opened[0] if opened else {}
    content = first.get("content") or ""
    said = content if isinstance(content, str) else "".join(p.get("text", "") for p in content if isinstance(p, dict))
    if first.get("role") not in ("system", "developer"):
        return opened if said.startswith(f"{system.strip()}\n") else turn("system", system) + opened
    if system.strip() not in said:
        if name == "system":
            raise InputError("the column 'system' and the conversation give different system prompts. Remove one.")
        unread.leave_out(name)  # Often it is the prompt of the model that wrote the conversation.
    return opened


def _request(row: Columns) -> Columns:
    """Return the object in which OpenAI's preference format keeps the messages and tools."""
    return Columns(as_json(row["input"], "input", dict) or {})
