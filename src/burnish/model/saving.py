"""Writes a model's weights, or its adapter, so that they reload as they are."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from burnish.errors import InputError
from burnish.model.adapter_base import BASE, Destination, save_base
from burnish.model.load import ADAPTER_WEIGHTS, active_adapter, base_model, has_adapter

CARD = "README.md"
_PREFIX = "base_model.model."  # of every name in an adapter's file
_MAGNITUDE = re.compile(r"lora_magnitude_vector$")


def save_weights(model: Any, folder: str | os.PathLike[str], destination: Destination | None = None) -> None:
    """Save as `save_pretrained` does. An adapter is saved with whatever its base lacks, and without a model card."""
    folder, inner = Path(folder), base_model(model)
    if not has_adapter(model):
        _repair_generation_config(inner)
        model.save_pretrained(folder)
        return
    folder.mkdir(parents=True, exist_ok=True)
    _save_adapter(model, folder)
    _complete_weights(model, folder / ADAPTER_WEIGHTS)
    if hasattr(inner, BASE):
        if inner.can_generate():
            _repair_generation_config(inner)
            inner.generation_config.save_pretrained(folder)
        save_base(inner, folder, destination or Destination(folder))


def saved_parameters(model: Any) -> set[str]:
    """Return the names of the parameters in a saved model, or in an adapter's own file."""
    if not has_adapter(model):
        return {name for name, _ in model.named_parameters()}
    tables = {p for table in embeddings(model) for p in table.parameters()} if _brings_embeddings(model) else set()
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or parameter in tables or model.peft_config.keys() & name.split(".")
    }


def read_parameters(model: Any) -> set[str]:
    """Return the names of the parameters that `save_weights` may read, including those of a base without files."""
    has_files = not getattr(getattr(base_model(model), BASE, None), "digest", None)
    return saved_parameters(model) if has_files else {name for name, _ in model.named_parameters()}


def embeddings(model: Any) -> list[Any]:
    """Return the modules with a row for each token: the input's and, unless the model is a classifier, the head."""
    inner = base_model(model)
    return [module for module in (inner.get_input_embeddings(), inner.get_output_embeddings()) if module is not None]


def _save_adapter(model: Any, folder: Path) -> None:
    """Write the adapter at the top of the folder, whatever its name, since loaders look nowhere else."""
    name = active_adapter(model)
    if not any(name in path.split(".") for path, _ in model.named_parameters()):  # peft would save an empty adapter
        raise InputError(
            "The adapter has been taken out of this model, so nothing was saved. Save before merge_and_unload(), "
            "or call save_pretrained() on the model that it returned."
        )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if base_model(model) is model:  # transformers holds the adapter itself
            model.save_pretrained(scratch)
        else:  # left to decide on the embeddings, peft asks the hub at every save
            model.save_pretrained(scratch, selected_adapters=[name], save_embedding_layers=False)
        for path in Path(scratch).rglob("adapter_*"):
            if path.is_file():
                path.replace(folder / path.name)


def _repair_generation_config(model: Any) -> None:
    """transformers loads settings without effect, such as a temperature without sampling, but will not save them."""
    if (config := getattr(model, "generation_config", None)) is None:
        return
    try:
        config.validate(strict=True)
    except ValueError as error:
        for line in str(error).splitlines():
            if line.startswith("- `"):
                setattr(config, line.split("`")[1], None)


def _brings_embeddings(model: Any) -> bool:
    return getattr(getattr(base_model(model), BASE, None), "only_tables", False)


def _complete_weights(model: Any, file: Path) -> None:
    """Add the frozen tables if they are needed, and what was unfrozen by hand. Both load under their own names.

    DoRA's magnitudes get the name under which both peft and transformers find them.
    """
    tables = embeddings(model) if _brings_embeddings(model) else []
    frozen = {p for table in tables for name, p in table.named_parameters() if name.endswith(("weight", "bias"))}
    added = {
        _PREFIX + name: parameter.detach().to("cpu", copy=True)
        for name, parameter in base_model(model).named_parameters(remove_duplicate=False)
        if (parameter.requires_grad or parameter in frozen)
        and not {*model.peft_config, "original_module"} & set(name.split("."))
    }
    if added or getattr(model.peft_config[active_adapter(model)], "use_dora", False):
        saved = {_MAGNITUDE.sub(r"\g<0>.weight", name): tensor for name, tensor in load_file(file).items()}
        save_file(saved | added, file, metadata={"format": "pt"})
