"""Writes a model's weights, or its adapter, so that they reload as they are."""

import json
import mmap
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.model.adapter_base import BASE, Destination, save_base
from burnish.model.load import ADAPTER_WEIGHTS, active_adapter, base_model, has_adapter
from burnish.model.weights import ParameterSlots, stays_in_fp32
from burnish.runtime.files import write_json
from burnish.runtime.serialization import dtype_name

CARD = "README.md"
_PREFIX = "base_model.model."  # of every name in an adapter's file
_MAGNITUDE = re.compile(r"lora_magnitude_vector$")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ALIGNMENT = 64


def save_weights(model: Any, folder: str | os.PathLike[str], destination: Destination | None = None) -> None:
    """Save as `save_pretrained` does. An adapter is saved with whatever its base lacks, and without a model card."""
    folder, inner = Path(folder), base_model(model)
    dtype = destination.dtype if destination else None
    if not has_adapter(model):
        _repair_generation_config(inner)
        _save_model(model, folder, dtype)
        return
    folder.mkdir(parents=True, exist_ok=True)
    _save_adapter(model, folder)
    _complete_weights(model, folder / ADAPTER_WEIGHTS)
    if dtype is not None:
        _cast_file(inner, folder / ADAPTER_WEIGHTS, dtype)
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


def saved_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that transformers gives this parameter when it loads the model in `dtype`."""
    return torch.float32 if stays_in_fp32(model, name, dtype) else dtype


def cast_weight(model: Any, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a parameter on the CPU, as a model that is saved in `dtype` has it. An overflow is refused."""
    exact = tensor.detach().cpu()
    cast = exact.to(saved_dtype(model, name, dtype))
    if cast.dtype == torch.float16 and (lost := exact[cast.isinf()]).isfinite().any():
        raise InputError(
            f"{name} holds {float(lost[lost.isfinite()].abs().max()):.3g}, which is too large for float16, so "
            "nothing was saved. Save in bfloat16 or float32, with save_dtype or the --dtype of `burnish merge`."
        )
    return cast


def spilled(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> dict[str, Tensor]:
    """Move CPU tensors into a nameless file in `folder`, so that only one at a time takes memory.

    The file is written and only then mapped, since a full disk under a mapping kills the process.
    """
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, tensor in tensors:
            places[name] = file.tell(), tensor.dtype, tensor.shape
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
    return {
        name: torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        for name, (offset, dtype, shape) in places.items()
    }


def _save_model(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Save a model without an adapter. To save in another dtype, it holds cast copies for the length of the call."""
    changed = {
        name: parameter
        for name, parameter in model.named_parameters()
        if dtype and parameter.numel() and parameter.dtype in set(_FLOATS) - {saved_dtype(model, name, dtype)}
    }
    if dtype is None or not changed:
        model.save_pretrained(folder)
        return
    copies = spilled(((name, cast_weight(model, name, p, dtype)) for name, p in changed.items()), folder)
    swaps, own = {changed[name]: nn.Parameter(copy, False) for name, copy in copies.items()}, model.config.dtype
    try:
        with ParameterSlots(model, swaps).filled_with(swaps):
            model.save_pretrained(folder)
    finally:
        model.config.dtype = own  # which save_pretrained has set
    # transformers records the dtype of the first parameter, which may have stayed in fp32, and not that of any part.
    config = json.loads((folder / "config.json").read_bytes())
    for part in (config, *(config.get(name) for name in model.config.sub_configs)):
        if isinstance(part, dict):
            part["dtype"] = dtype_name(dtype)
    write_json(folder / "config.json", config, sort_keys=True)


def _cast_file(model: Any, file: Path, dtype: torch.dtype) -> None:
    tensors = load_file(file)
    cast = {name: cast_weight(model, name, t, dtype) for name, t in tensors.items() if t.dtype in _FLOATS}
    # The tensors may be views of the old file, so that is not written over.
    file.unlink()
    save_file(tensors | cast, file, metadata={"format": "pt"})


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
