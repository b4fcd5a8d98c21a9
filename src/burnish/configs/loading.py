"""Loads what a config says about a model, apart from its weights: its `Chat` and its context length."""

import os
from contextlib import suppress
from typing import Any

import transformers

from burnish.chat import Chat
from burnish.configs.base import BaseConfig
from burnish.runtime.hub import ADAPTER_CONFIG, find_file, pick_hub_options, read_base

_OVERRIDES = ("max_position_embeddings", "n_positions", "rope_parameters", "rope_scaling")
_STRETCHED = ("yarn", "linear", "dynamic")  # kinds of rotary embedding whose factor the stated length may leave out


def load_options(args: BaseConfig) -> tuple[dict[str, Any], bool]:
    """Returns `model_init_kwargs` and, apart from them, `trust_remote_code`, which may be given in either place."""
    assert not isinstance(args.model_init_kwargs, str)
    options = dict(args.model_init_kwargs or {})
    return options, options.pop("trust_remote_code", False) is True or bool(args.trust_remote_code)


def load_chat(model: Any, args: BaseConfig, processing_class: Any = None) -> Chat:
    options, trust_remote_code = load_options(args)
    assert not isinstance(args.chat_template_kwargs, str) and not isinstance(args.processor_kwargs, str)
    return Chat.load(
        model,
        processing_class=processing_class,
        processor_kwargs=args.processor_kwargs,
        chat_template_path=args.chat_template_path,
        eos_token=args.eos_token,
        chat_template_kwargs=args.chat_template_kwargs,
        trust_remote_code=trust_remote_code,
        hub_options=options,
    )


def context_length(model: Any, args: BaseConfig) -> int | None:
    """Returns the most tokens that a model takes, or None if it states no limit or `max_length` is not "auto"."""
    if getattr(args, "max_length", None) != "auto":
        return None
    config = (
        _load_model_config(os.fspath(model), args)
        if isinstance(model, str | os.PathLike)
        else getattr(model, "config", None)
    )
    if not isinstance(config, transformers.PreTrainedConfig):
        return None
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type", rope.get("type")) in _STRETCHED:
        length = max(length, (rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1))
    return int(length) if length > 1 else None


def _load_model_config(name: str, args: BaseConfig) -> Any:
    options, trust_remote_code = load_options(args)
    if isinstance(options.get("config"), transformers.PreTrainedConfig):
        return options["config"]
    hub = pick_hub_options(options)
    with suppress(OSError, ValueError):  # loading the weights says what is wrong, and inspecting needs no model
        if not find_file(name, "config.json", **hub) and find_file(name, ADAPTER_CONFIG, **hub):
            base = read_base(name, **hub)
            name, hub = base["weights"] or name, hub | {"revision": base["revision"], "subfolder": ""}
        overrides = {key: options[key] for key in _OVERRIDES if key in options}
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub, **overrides)
    return None
