"""Writes a model's weights, or its adapter, so that they reload as they are. It knows no tokenizer."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from burnish.model.load import ADAPTER_WEIGHTS, LOADED_VOCABULARY, UNCHANGED, base_model, has_adapter

CARD = "README.md"


def save_weights(model: Any, folder: str | os.PathLike[str]) -> None:
    """As `save_pretrained`. An adapter on a resized vocabulary brings its embeddings, and none brings a card."""
    if base_model(model) is model:
        model.save_pretrained(os.fspath(folder))
        return
    card = Path(folder, CARD)
    kept = card.read_bytes() if card.exists() else None
    card.unlink(missing_ok=True)
    try:
        # Left to decide, peft asks the hub at every save, and misses a resize when it gets no answer.
        model.save_pretrained(os.fspath(folder), save_embedding_layers=False)
    finally:  # peft's card is a blank form that names the machine's paths
        card.unlink(missing_ok=True) if kept is None else card.write_bytes(kept)
    if _brings_embeddings(model):
        _add_embeddings(model, Path(folder, ADAPTER_WEIGHTS))


def saved_parameters(model: Any) -> set[str]:
    """The names of the parameters that `save_weights` may read."""
    if not has_adapter(model):
        return {name for name, _ in model.named_parameters()}
    tables = {p for table in embeddings(model) for p in table.parameters()} if _brings_embeddings(model) else set()
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or parameter in tables or model.peft_config.keys() & name.split(".")
    }


def _brings_embeddings(model: Any) -> bool:
    if getattr(base_model(model), UNCHANGED, False):
        return False
    return _was_resized(base_model(model)) or any(map(_is_adapted, embeddings(model)))


def embeddings(model: Any) -> list[Any]:
    """The modules with a row for each token: the input's and, unless the model is a classifier, the head."""
    inner = base_model(model)
    return [module for module in (inner.get_input_embeddings(), inner.get_output_embeddings()) if module is not None]


def _is_adapted(module: Any) -> bool:
    """peft's sign that rows may have been set by hand, for tokens that the base had in reserve."""
    return hasattr(module, "base_layer")


def _was_resized(model: Any) -> bool:
    size = model.config.get_text_config().vocab_size
    if hasattr(model, LOADED_VOCABULARY):
        return getattr(model, LOADED_VOCABULARY) != size
    if not model.name_or_path:
        return False
    revision = getattr(model.config, "_commit_hash", None)
    with suppress(OSError, ValueError):
        published = type(model.config).from_pretrained(model.name_or_path, revision=revision, local_files_only=True)
        return published.get_text_config().vocab_size != size
    return True  # with nothing to compare, too much is safer than too little


def _add_embeddings(model: Any, file: Path) -> None:
    """Add the frozen tables under the names that peft loads them by. It has saved those that are trained whole."""
    tensors, tables = load_file(file), embeddings(model)
    for path, module in model.named_modules():
        if any(module is table for table in tables):
            for name, parameter in module.named_parameters(prefix=path):
                if not parameter.requires_grad and name.endswith((".weight", ".bias")) and _is_read(name):
                    tensors[name] = parameter.detach().to("cpu", copy=True)
    save_file(tensors, file, metadata={"format": "pt"})


def _is_read(name: str) -> bool:
    return not any(part in name for part in (".original_module.", ".modules_to_save.", ".lora_"))
