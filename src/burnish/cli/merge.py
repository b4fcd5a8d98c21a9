"""`burnish merge` folds an adapter into its base, and saves the result as one plain model."""

import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from burnish.cli.help import asks_for_help, command_help
from burnish.cli.method import hide_loading_bars
from burnish.cli.parser import fill, read_settings
from burnish.configs.options import option
from burnish.errors import InputError
from burnish.runtime.logs import log
from burnish.runtime.terminal import say


@dataclass
class MergeArguments:
    model_name_or_path: str | None = option(None, "The adapter: a hub name or a saved folder.")
    output_dir: str | None = option(None, "A new or empty folder for the merged model.")
    dtype: Literal["float32", "bfloat16", "float16"] = option(
        "float32", "float32 is exact. bfloat16 and float16 halve the size, and round the sum."
    )
    base_model_name_or_path: str | None = option(None, "Where the base is. Unset: where the adapter says.")
    model_revision: str | None = option(None, "The adapter's branch, tag or commit on the hub.")
    trust_remote_code: bool = option(False, "Run Python code that ships with the base or its tokenizer.")


def run(name: str, summary: str, words: list[str]) -> None:
    if asks_for_help(words):
        say(command_help(name, summary, {"Flags": MergeArguments}))
        return
    [flags] = fill([MergeArguments], read_settings(words))
    if not flags.model_name_or_path:
        raise InputError("--model_name_or_path is missing. Give the adapter's folder or hub name.")
    if not flags.output_dir:
        raise InputError("--output_dir is missing. Give a new folder for the merged model.")
    folder = Path(flags.output_dir).expanduser()
    if folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"--output_dir {folder} is not empty. Give a new folder, or empty this one.")
    drift = _merge(flags, folder)
    log.info("Saved the merged model to %s, in %s. On test tokens, logits moved by %.1g.", folder, flags.dtype, drift)


def _merge(flags: Any, folder: Path) -> float:
    import torch

    from burnish.model.load import find_adapter, load_model
    from burnish.model.merging import merged, probe
    from burnish.model.saving import CARD, save_weights
    from burnish.training.checkpoint.checkpoints import require_writable
    from burnish.training.checkpoint.ownership import publish
    from burnish.training.export.model_card import Card

    source, base = flags.model_name_or_path, flags.base_model_name_or_path
    options = {"trust_remote_code": flags.trust_remote_code, "revision": flags.model_revision}
    if (adapter := find_adapter(source, options)) is None:
        raise InputError(f"{source} has no adapter_config.json, so there is nothing to merge. Give an adapter.")
    require_writable(folder)
    hide_loading_bars()
    is_classifier = adapter.task_type == "SEQ_CLS"
    load = partial(
        load_model,
        source,
        torch.device("cpu"),
        torch.float32,
        init_kwargs=options,
        scalar_head=is_classifier,
        base=base,
    )
    model, trained = load(), None
    if getattr(model, "is_quantized", False):
        trained = probe(model)
        del model
        model = load(unpacked=True)
    chat = _chat(source, model, options)
    if is_classifier:
        _mark_classifier(model.config, chat)
    model, drift = merged(model, getattr(torch, flags.dtype), trained)
    card = Card.of(model, chat, name=folder.resolve().name, origin="with an adapter folded in by burnish")

    def write(staged: Path) -> None:
        save_weights(model, staged)
        chat.save(staged)
        (staged / CARD).write_bytes(card.text().encode())

    publish(folder, write, run=uuid.uuid4().hex)
    return drift


def _chat(source: str, model: Any, options: dict[str, Any]) -> Any:
    """Load the adapter's tokenizer and stop tokens. Where it has none they are its base's, which may have moved."""
    from burnish.chat import Chat
    from burnish.chat.loading import as_ids, has_tokenizer, load_processing_class, saved_eos_ids
    from burnish.runtime.hub import pick_hub_options

    hub, trusted = pick_hub_options(options), options["trust_remote_code"]
    inner = model.get_base_model()
    if hasattr(inner, "generate"):
        config = inner.generation_config
        config.eos_token_id = list(dict.fromkeys([*saved_eos_ids(source, **hub), *as_ids(config.eos_token_id)])) or None
    own = load_processing_class(source, trust_remote_code=trusted, **hub) if has_tokenizer(source, **hub) else None
    return Chat.load(inner, processing_class=own, trust_remote_code=trusted)


def _mark_classifier(config: Any, chat: Any) -> None:
    """Record in the merged config how the classifier's texts end, which an adapter keeps only in its tokenizer."""
    from burnish.chat.loading import tokenizer_of
    from burnish.rollouts.reward_models import ENDS_WITH_EOS

    config.pad_token_id = config.get_text_config().pad_token_id = chat.pad_token_id
    if tokenizer_of(chat.processing_class).init_kwargs.get(ENDS_WITH_EOS):
        setattr(config, ENDS_WITH_EOS, True)
