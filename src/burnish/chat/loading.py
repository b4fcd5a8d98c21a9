"""Finds a model's tokenizer, its eos ids and a template to lend it, and saves its stops. It reads no weights."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from burnish.errors import InputError
from burnish.remote_code import load_pretrained

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def name_of(model: Any) -> str:
    """The name or folder of a model, which is empty for an object that was never saved."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return getattr(getattr(model, "config", None), "name_or_path", "")


def load_processing_class(
    model: Any, *, trust_remote_code: bool, processor_kwargs: Mapping[str, Any] | None = None, **hub: Any
) -> Any:
    """The model's processor if it has one, else its tokenizer."""
    if not (name := name_of(model)):
        raise InputError("The model object was not loaded from a name or folder. Pass its tokenizer: processing_class.")
    loaded = load_pretrained(_load, name, trust_remote_code=trust_remote_code, **hub)
    if not processor_kwargs:
        return loaded
    if isinstance(loaded, transformers.PreTrainedTokenizerBase):
        raise InputError(f"processor_kwargs cannot apply to {name}, which has only a tokenizer. Leave them out.")
    # transformers would ignore a misspelt option.
    if unknown := processor_kwargs.keys() - (known := _option_names(loaded)):
        raise InputError(f"processor_kwargs has {min(unknown)}. The processor takes: {', '.join(sorted(known))}.")
    return load_pretrained(partial(_load, options=processor_kwargs), name, trust_remote_code=trust_remote_code, **hub)


def load_template(path: str | os.PathLike[str], *, trust_remote_code: bool, **hub: Any) -> str | dict[str, str]:
    """The template in a Jinja file, or that of the model with this name or folder."""
    file = Path(path)
    if file.is_file() or file.suffix in (".jinja", ".j2"):
        try:
            template = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read chat_template_path {path}: {error}") from error
    else:
        template = load_processing_class(path, trust_remote_code=trust_remote_code, **_portable(hub)).chat_template
    if not template:
        raise InputError(f"chat_template_path {path} holds no chat template. Give a .jinja file or a chat model.")
    return template


def model_eos_ids(model: Any, **hub: Any) -> list[int]:
    """The eos ids in the model's generation config, then those in its config."""
    if isinstance(model, str | os.PathLike):
        configs = load_pretrained(_configs, os.fspath(model), trust_remote_code=False, **hub)
        values = [config.get("eos_token_id") for config in configs]
    else:
        config = getattr(model, "config", None)
        owners = (getattr(model, "generation_config", None), config, getattr(config, "text_config", None))
        values = [getattr(owner, "eos_token_id", None) for owner in owners]
    return list(dict.fromkeys(token for value in values for token in as_ids(value)))


def saved_eos_ids(name: str, **hub: Any) -> list[int]:
    """The eos ids in this folder's or repository's own generation config."""
    return as_ids(_read(name, "generation_config.json", hub).get("eos_token_id"))


def has_tokenizer(name: str, **hub: Any) -> bool:
    """An adapter may come without one."""
    return bool(_read(name, "tokenizer_config.json", hub))


def save_stops(folder: str | os.PathLike[str], stop_tokens: Iterable[int], pad_token_id: int) -> None:
    """Add the stops to those in the folder's generation config, and set its pad."""
    file = Path(folder) / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    stops = list(dict.fromkeys([*as_ids(config.get("eos_token_id")), *sorted(stop_tokens)]))
    config |= {"eos_token_id": stops if len(stops) > 1 else stops[0], "pad_token_id": pad_token_id}
    config.pop("_from_model_config", None)  # It invites transformers to derive these ids from the config again.
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def as_ids(value: int | list[int] | None) -> list[int]:
    """A config's token setting, which may be missing, one id or several."""
    return [value] if isinstance(value, int) else list(value or ())


def _option_names(processor: Any) -> set[str]:
    """The processor's own settings, and those of its parts for images and videos."""
    names = {name for name, value in processor.to_dict().items() if not isinstance(value, dict)} - {"processor_class"}
    for part in ("image_processor", "video_processor"):
        names.update(getattr(getattr(getattr(processor, part, None), "valid_kwargs", None), "__annotations__", ()))
    return names


def _load(name: str, *, trust_remote_code: bool, options: Mapping[str, Any] | None = None, **hub: Any) -> Any:
    tokenizer = _read(name, "tokenizer_config.json", hub)
    if not tokenizer and (base := _base_of_adapter(name, hub)):
        return _load(base, trust_remote_code=trust_remote_code, options=options, **_portable(hub))
    processor = [config for file in _PROCESSOR_FILES if (config := _read(name, file, hub))]
    # Left alone, transformers puts a class of its own in place of the custom one whenever it knows the architecture.
    if not trust_remote_code and any(map(_names_custom_class, [tokenizer, *processor])):
        raise ValueError("trust_remote_code is needed.")
    auto = transformers.AutoProcessor if processor else transformers.AutoTokenizer
    try:
        loaded = auto.from_pretrained(name, trust_remote_code=trust_remote_code, **(options or {}), **hub)
    except ImportError as error:
        raise ValueError(" ".join(str(error).split())) from error
    # Given only a config, transformers returns a tokenizer with no vocabulary, which encodes all text as nothing.
    inner = getattr(loaded, "tokenizer", loaded)
    if isinstance(inner, transformers.PreTrainedTokenizerBase) and len(inner) - len(inner.added_tokens_decoder) < 2:
        raise ValueError("it has no tokenizer files.")
    return loaded


def _names_custom_class(config: dict[str, Any]) -> bool:
    classes = config.get("auto_map") or {}
    return isinstance(classes, list) or isinstance(classes.get("AutoTokenizer"), list) or "AutoProcessor" in classes


def _configs(name: str, *, trust_remote_code: bool, **hub: Any) -> list[dict[str, Any]]:
    generation, config = _read(name, "generation_config.json", hub), _read(name, "config.json", hub)
    if base := _base_of_adapter(name, hub):
        return [generation, *_configs(base, trust_remote_code=trust_remote_code, **_portable(hub))]
    return [generation, config, config.get("text_config") or {}]


def _base_of_adapter(name: str, hub: dict[str, Any]) -> str | None:
    if _read(name, "config.json", hub):
        return None
    base = _read(name, "adapter_config.json", hub).get("base_model_name_or_path")
    return base if base != name else None


def _portable(hub: dict[str, Any]) -> dict[str, Any]:
    """The options that also hold for another repository."""
    return {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}


def _read(name: str, file: str, hub: dict[str, Any]) -> dict[str, Any]:
    """One of the model's JSON files, or nothing if it has none."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(name, file, **lenient, **hub)
    return json.loads(Path(path).read_bytes()) if path else {}
