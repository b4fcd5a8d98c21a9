"""Makes a saved tokenizer render, stop and parse as it did in training, for those who load it with no option."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from burnish.chat.loading import as_ids, tokenizer_of
from burnish.errors import InputError
from burnish.runtime.files import write_json
from burnish.runtime.logs import warn_once
from burnish.runtime.redaction import is_secret, without_secrets

_STORED, _VERSION = "response_parser", 1


def save_stops(folder: str | os.PathLike[str], stop_tokens: Iterable[int], pad_token_id: int) -> None:
    """Add the stops to those in the folder's generation config, and set its pad."""
    file = Path(folder) / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    stops = list(dict.fromkeys([*as_ids(config.get("eos_token_id")), *sorted(stop_tokens)]))
    config |= {"eos_token_id": stops if len(stops) > 1 else stops[0], "pad_token_id": pad_token_id}
    config.pop("_from_model_config", None)  # It invites transformers to derive these ids from the config again.
    write_json(file, config, sort_keys=True)


def save_variables(folder: str | os.PathLike[str], variables: Mapping[str, Any], special: Collection[str]) -> bool:
    """Make `variables` the defaults of the folder's templates. Returns whether any template reads one.

    `special` names the tokens that transformers always hands to a template, so that no default would apply.
    """
    is_read = False
    variables = {name: without_secrets(value) for name, value in variables.items() if not is_secret(name, value)}
    for file in (*Path(folder).glob("chat_template.jinja"), *Path(folder).glob("additional_chat_templates/*.jinja")):
        template = file.read_bytes().decode()
        read = {name: value for name, value in variables.items() if name.isidentifier() and name in template}
        defaults = "".join(_default(name, value, always=name in special) for name, value in read.items())
        if not template.startswith(defaults):
            file.write_bytes((defaults + template).encode())
        is_read |= bool(defaults)
    return is_read


def store_template(processing_class: Any) -> None:
    """Note the chat template among the tokenizer's settings, which are plain data and are saved along with it."""
    stored = {"version": _VERSION, "chat_template": processing_class.chat_template}
    tokenizer_of(processing_class).init_kwargs[_STORED] = stored


def stored_template(processing_class: Any) -> str | dict[str, str] | None:
    """Return the chat template that `store_template` noted, if any."""
    stored = tokenizer_of(processing_class).init_kwargs.get(_STORED)
    if stored and stored.get("version") != _VERSION:
        raise InputError(f"The tokenizer's {_STORED} has an unknown version. Call add_response_schema on it again.")
    return stored["chat_template"] if stored else None


def encode_alike(one: Any, other: Any) -> bool:
    """Return whether two tokenizers or processors have the same template, added tokens and settings for images."""

    def facts(processing_class: Any) -> list[Any]:
        tokenizer = tokenizer_of(processing_class)
        parts = (getattr(processing_class, name, None) for name in ("image_processor", "video_processor"))
        tokens = len(tokenizer), tokenizer.get_added_vocab(), tokenizer.bos_token, tokenizer.eos_token
        return [processing_class.chat_template, tokens, [part and part.to_dict() for part in parts]]

    return facts(one) == facts(other)


def _default(name: str, value: Any, *, always: bool) -> str:
    """Return the Jinja line that sets a default. It renders as nothing, since Jinja drops the newline after a tag."""
    try:
        literal = _literal(value)
    except TypeError:
        warn_once(f"chat_template_kwargs has a {name} that a template cannot hold. Give it again to the saved model.")
        return ""
    line = f"{{%- set {name} = {literal} %}}"
    unset = f"not {name}" if name in ("tools", "documents") else f"{name} is not defined"  # those two come as None
    return f"{line}\n" if always else f"{{%- if {unset} %}}{line}{{%- endif %}}\n"


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
