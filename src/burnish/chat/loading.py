"""Loads a model's tokenizer or processor, its eos ids and chat templates, without reading any weights."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from burnish.errors import InputError
from burnish.runtime.hub import find_file, load_pretrained, portable, read_base, read_json

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# transformers goes on without any of these if the hub fails to send it.
_OPTIONAL_FILES = ("chat_template.jinja", "tokenizer.json", "special_tokens_map.json", "added_tokens.json")


def name_of(model: Any) -> str:
    """Return the name or folder of a model, which is empty for an object that was never saved."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return getattr(getattr(model, "config", None), "name_or_path", "")


def tokenizer_of(processing_class: Any) -> Any:
    return (
        processing_class
        if isinstance(processing_class, transformers.PreTrainedTokenizerBase)
        else processing_class.tokenizer
    )


def load_processing_class(
    model: Any, *, trust_remote_code: bool, processor_kwargs: Mapping[str, Any] | None = None, **hub: Any
) -> Any:
    """Load the model's processor if it has one, and otherwise its tokenizer."""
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
    """Return the template in a Jinja file, or that of the model with this name or folder."""
    file = Path(path)
    if file.is_file() or file.suffix in (".jinja", ".j2"):
        try:
            template = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read chat_template_path {path}: {error}") from error
    else:
        template = load_processing_class(path, trust_remote_code=trust_remote_code, **portable(hub)).chat_template
    if not template:
        raise InputError(f"chat_template_path {path} holds no chat template. Give a .jinja file or a chat model.")
    return template


def model_eos_ids(model: Any, **hub: Any) -> list[int]:
    """Return the eos ids in the model's generation config, then those in its config."""
    if isinstance(model, str | os.PathLike):
        configs = load_pretrained(_configs, os.fspath(model), trust_remote_code=False, **hub)
        values = [config.get("eos_token_id") for config in configs]
    else:
        config = getattr(model, "config", None)
        owners = (getattr(model, "generation_config", None), config, getattr(config, "text_config", None))
        values = [getattr(owner, "eos_token_id", None) for owner in owners]
    return list(dict.fromkeys(token for value in values for token in as_ids(value)))


def saved_eos_ids(name: str, **hub: Any) -> list[int]:
    """Return the eos ids in this folder's or repository's own generation config."""
    return as_ids(read_json(name, "generation_config.json", **hub).get("eos_token_id"))


def has_tokenizer(name: str, **hub: Any) -> bool:
    return bool(read_json(name, "tokenizer_config.json", **hub))


def as_ids(value: int | list[int] | None) -> list[int]:
    """Turn a config's token setting, which may be missing, one id or several, into a list."""
    return [value] if isinstance(value, int) else list(value or ())


def _option_names(processor: Any) -> set[str]:
    """Return the processor's own settings, and those of its parts for images and videos."""
    names = {name for name, value in processor.to_dict().items() if not isinstance(value, dict)} - {"processor_class"}
    for part in ("image_processor", "video_processor"):
        names.update(getattr(getattr(getattr(processor, part, None), "valid_kwargs", None), "__annotations__", ()))
    return names


def _load(name: str, *, trust_remote_code: bool, options: Mapping[str, Any] | None = None, **hub: Any) -> Any:
    tokenizer = read_json(name, "tokenizer_config.json", **hub)
    if not tokenizer and (base := _base_of_adapter(name, hub)):
        return _load(base, trust_remote_code=trust_remote_code, options=options, **portable(hub))
    processor = [config for file in _PROCESSOR_FILES if (config := read_json(name, file, **hub))]
    # Left alone, transformers puts a class of its own in place of the custom one whenever it knows the architecture.
    if not trust_remote_code and any(map(_names_custom_class, [tokenizer, *processor])):
        raise ValueError("trust_remote_code is needed.")
    for file in (*_OPTIONAL_FILES, *(["chat_template.json", "video_preprocessor_config.json"] if processor else [])):
        find_file(name, file, **hub)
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
    generation, config = read_json(name, "generation_config.json", **hub), read_json(name, "config.json", **hub)
    if base := _base_of_adapter(name, hub):
        return [generation, *_configs(base, trust_remote_code=trust_remote_code, **portable(hub))]
    return [generation, config, config.get("text_config") or {}]


def _base_of_adapter(name: str, hub: dict[str, Any]) -> str | None:
    if read_json(name, "config.json", **hub):
        return None
    base = read_base(name, **hub)
    # A base that a bare `Learner` saved has no tokenizer.
    found = base["name"] if base.get("own_weights") and not has_tokenizer(name, **hub) else base["weights"]
    return found if found != name else None
