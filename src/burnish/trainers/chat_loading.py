"""Translates a config into the load of a `Chat`. It imports nothing that weights need, for `burnish inspect`."""

import os
from typing import Any

from burnish.chat import Chat
from burnish.trainers.config import BaseConfig


def load_options(args: BaseConfig) -> tuple[dict[str, Any], bool]:
    """`model_init_kwargs`, and apart from them `trust_remote_code`, which may be given in either place."""
    assert not isinstance(args.model_init_kwargs, str)
    options = dict(args.model_init_kwargs or {})
    return options, options.pop("trust_remote_code", False) is True or bool(args.trust_remote_code)


def model_source(model: Any) -> Any:
    return os.fspath(model) if isinstance(model, os.PathLike) else model


def load_chat(model: Any, args: BaseConfig, processing_class: Any = None) -> Chat:
    options, trust_remote_code = load_options(args)
    assert not isinstance(args.chat_template_kwargs, str) and not isinstance(args.processor_kwargs, str)
    return Chat.load(
        model_source(model),
        processing_class=processing_class,
        processor_kwargs=args.processor_kwargs,
        chat_template_path=args.chat_template_path,
        eos_token=args.eos_token,
        chat_template_kwargs=args.chat_template_kwargs,
        trust_remote_code=trust_remote_code,
        hub_options=options,
    )
