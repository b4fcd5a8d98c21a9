"""Turning a row's columns into the form that an encoder reads. Which layout the row has is already settled.

A layout's first column opens the exchange, and `opening` reads it. The others answer it.
"""

from typing import Any

from burnish.data.columns import Columns, Messages, as_answer, as_json, as_label, as_margin, as_text, fold
from burnish.data.conversations import as_messages, as_text_or_messages, as_tool, turn
from burnish.data.rows import Row
from burnish.errors import InputError

Names = tuple[str, ...]
Part = str | Messages


def opening(row: Columns, name: str, as_chat: bool) -> Part:
    """The prompt, or the whole conversation, that the column `name` starts."""
    value = row[name]
    match name:
        case "conversations":
            return _with_system(row, as_messages(value, name))
        case "instruction":
            return _with_system(row, _history(row) + turn("user", _instruction(row)))
        case "question":
            if not as_text(value, name).strip():
                raise InputError("the question is empty. Fill it in or remove the row.")
            return turn("user", value) if as_chat else value.removesuffix("\n") + "\n"
        case "input":
            return as_messages(_request(row).read("messages"), "input.messages")
    return as_messages(value, name) if name == "messages" else as_text_or_messages(value, name)


def template_options(row: Columns, name: str) -> dict[str, Any]:
    """The row's tools and template arguments, as keywords of `Chat`'s methods."""
    holder = _request(row) if name == "input" else row
    tools = as_json(holder.read("tools"), "tools", list)
    if not tools and name == "messages":
        tools = list(map(as_tool, as_json(row.read("functions"), "functions", list) or ()))
    elif tools and name in ("conversations", "instruction"):
        tools = list(map(as_tool, tools))
    arguments = as_json(row.read("chat_template_kwargs"), "chat_template_kwargs", dict)
    return {"tools": tools or None, "template_kwargs": arguments or None}


def tokenized(row: Columns, names: Names, as_chat: bool) -> Row:
    return {"input_ids": row["input_ids"]}


def text(row: Columns, names: Names, as_chat: bool) -> Row:
    return {"text": as_text(row["text"], "text")}


def named_text(row: Columns, names: Names, as_chat: bool) -> Row:
    """The column that `dataset_text_field` names."""
    [name] = names
    if name in ("messages", "conversations"):
        return conversation(row, names, as_chat)
    value = as_text_or_messages(row[name], name)
    return {"text" if isinstance(value, str) else "messages": value}


def conversation(row: Columns, names: Names, as_chat: bool) -> Row:
    return {"messages": opening(row, names[0], as_chat)}


def completion(row: Columns, names: Names, as_chat: bool) -> Row:
    prompt = opening(row, names[0], as_chat)
    if names[0] != "prompt":
        answer = as_answer(row[names[1]], names[1])
        return {"prompt": prompt, "completion": answer if isinstance(prompt, str) else turn("assistant", answer)}
    response = as_text_or_messages(row["completion"], "completion")
    if type(prompt) is not type(response):
        raise InputError("`prompt` and `completion` must both be strings, or both be lists of messages.")
    return {"prompt": prompt, "completion": response}


def pair(row: Columns, names: Names, as_chat: bool) -> Row:
    prompt = opening(row, names[0], as_chat) if len(names) == 3 else None
    sides: list[Any] = [as_text_or_messages(row[name], name) for name in names[-2:]]
    if isinstance(prompt, list) and names[0] != "prompt":
        sides = [turn("assistant", side) if isinstance(side, str) else side for side in sides]
    elif isinstance(prompt, str) and all(isinstance(side, list) for side in sides):
        # Many datasets keep a plain copy of the question beside two whole conversations.
        prompt = turn("user", row[names[0]]) if all(side[0]["role"] == "assistant" for side in sides) else None
    if len({type(part) for part in (prompt, *sides) if part is not None}) > 1:
        raise InputError("the prompt, `chosen` and `rejected` must all be strings, or all be lists of messages.")
    if prompt is None:
        length = _shared_length(*sides)
        prompt, sides = sides[0][:length], [side[length:] for side in sides]
    margin = {} if row.read("margin") in (None, "") else {"margin": as_margin(row["margin"])}
    return {"prompt": prompt, "chosen": sides[0], "rejected": sides[1], **margin}


def require_prompt(values: Row) -> Row:
    """A pair needs a prompt wherever its sides are taken as completions. A reward model reads them whole."""
    if not values["prompt"]:
        raise InputError("the prompt is empty. Give a `prompt`, or start `chosen` and `rejected` with the same one.")
    return values


def split_pair(row: Columns, names: Names, as_chat: bool) -> Row:
    values = require_prompt(pair(row, names, as_chat))
    return {"prompt": values["prompt"], "completions": [(values["chosen"], True), (values["rejected"], False)]}


def labelled(row: Columns, names: Names, as_chat: bool) -> Row:
    """The label of a whole conversation judges its last turn."""
    if len(names) == 3:
        values = completion(row, names, as_chat)
        prompt, response = values["prompt"], values["completion"]
    else:
        messages: Any = opening(row, names[0], as_chat)
        prompt, response = messages[:-1], messages[-1:]
        if not prompt or response[0]["role"] != "assistant":
            raise InputError(f"{names[0]!r} must hold a prompt, and end with the assistant turn that `label` judges.")
    return {"prompt": prompt, "completions": [(response, as_label(row["label"]))]}


def prompt(row: Columns, names: Names, as_chat: bool) -> Row:
    """The prompt, and the columns for rewards under their own spelling."""
    value = opening(row, names[0], as_chat)
    if names[0] in ("messages", "conversations") and not awaits_answer(value):
        raise InputError(f"{names[0]!r} ends with the assistant's turn, so it is no prompt. Remove that turn.")
    columns = {name: item for name, item in row.row.items() if fold(name) not in ("prompt", "completion")}
    if names[0] == "question":
        solution, answer = row.read("solution"), row.read("answer")
        if solution is None and isinstance(answer, str | int | float):
            solution = str(answer).rpartition("####")[2].strip()
        if solution is not None or answer is not None:
            columns["solution"] = answer if solution is None else solution
    return {"prompt": value, "columns": columns}


def awaits_answer(messages: Any) -> bool:
    return messages[-1]["role"] != "assistant"


def _shared_length(chosen: Part, rejected: Part) -> int:
    """How many characters or messages the sides share, leaving each at least one of its own."""
    for index, (ours, theirs) in enumerate(zip(chosen, rejected, strict=False)):
        if ours != theirs:
            return index - 1 if index and chosen[index - 1] == " " else index  # a space starts the next word's token
    return max(min(len(chosen), len(rejected)) - 1, 0)


def _instruction(row: Columns) -> str:
    given = row.read("input")
    parts = [as_text(row["instruction"], "instruction"), "" if given is None else as_answer(given, "input")]
    if not (content := "\n\n".join(part for part in parts if part.strip())):
        raise InputError("the instruction is empty. Fill it in or remove the row.")
    return content


def _history(row: Columns) -> Messages:
    messages = []
    for exchange in as_json(row.read("history"), "history", list) or ():
        if not isinstance(exchange, list | tuple) or [type(part) for part in exchange] != [str, str]:
            raise InputError("'history' must be a list of [instruction, response] pairs of strings.")
        messages += turn("user", exchange[0]) + turn("assistant", exchange[1])
    return messages


def _with_system(row: Columns, messages: Messages) -> Messages:
    system = as_text(row.read("system") or "", "system")
    if not system.strip():
        return messages
    if messages[0]["role"] != "system":
        return turn("system", system) + messages
    if messages[0].get("content") != system:
        raise InputError("the column 'system' and the conversation give different system prompts. Remove one.")
    return messages


def _request(row: Columns) -> Columns:
    """OpenAI's preference format keeps the messages and tools in one object."""
    return Columns(as_json(row["input"], "input", dict) or {})
