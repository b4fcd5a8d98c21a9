"""Translates a config into the load of a `Learner`."""

import os
from collections.abc import Collection
from typing import Any, cast

import transformers

from burnish.chat import Chat
from burnish.configs.base import BaseConfig
from burnish.configs.loading import load_options, model_source
from burnish.configs.parallel import fsdp_settings
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.layouts import Layout
from burnish.runtime.logs import warn_once


def model_name(model: Any) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")


def load_learner(
    model: Any,
    args: BaseConfig,
    peft_config: Any,
    quantization_config: Any = None,
    *,
    dropout: bool,
    scalar_head: bool = False,
    stop_tokens: Collection[int] = (),
) -> Learner:
    options, trust_remote_code = load_options(args)
    if quantization_config is not None:
        if options.get("quantization_config") is not None:
            raise InputError("quantization_config is given both to the trainer and in model_init_kwargs. Keep one.")
        options["quantization_config"] = quantization_config
    if options and not isinstance(model, str | os.PathLike):
        if options.get("quantization_config") is not None:
            raise InputError("quantization_config cannot apply to a model that is already loaded. Give its name.")
        warn_once("model_init_kwargs do not apply to a model that is already loaded.")
        options = {}
    # Before the load, because a new adapter starts from random weights.
    (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
    checkpointing = (fsdp_settings(args) or {}).get("activation_checkpointing") or args.activation_checkpointing
    return Learner(
        model_source(model),
        peft_config=peft_config,
        model_init_kwargs=options or None,
        trust_remote_code=trust_remote_code,
        device="cpu" if args.use_cpu else None,
        bf16=args.bf16,
        dropout=dropout,
        layout=cast(Layout | None, args.layout),
        micro_batch_tokens=args.micro_batch_tokens,
        activation_checkpointing=checkpointing,
        router_aux_loss_coef=args.router_aux_loss_coef,
        compile=args.torch_compile,
        scalar_head=scalar_head,
        parallel=args.parallelism,
        stop_tokens=stop_tokens,
    )


def check_vocabulary(chat: Chat, model_size: int, highest_in_data: int) -> None:
    """Refuse ids that the model has no embedding for.

    Some published tokenizers list a few special tokens beyond their own model's vocabulary, so tokens that
    neither the data nor the stops use get a warning only.
    """
    if chat.vocab_size <= model_size:
        return
    mismatch = f"The tokenizer has {chat.vocab_size} tokens and the model only {model_size}"
    highest = max(highest_in_data, *chat.stop_tokens, 0)
    if highest >= model_size:
        raise InputError(
            f"{mismatch}, but id {highest} is needed. Use the model's own tokenizer, or call "
            f"model.resize_token_embeddings({chat.vocab_size}) and give the trainer that model."
        )
    warn_once(f"{mismatch}. The data uses none of the others, and the model cannot write them.")
