"""Decides which adapters vLLM can serve as they are, and writes those in the one form that it reads."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import pad

from burnish.model.layers import decoder_layers
from burnish.model.load import ADAPTER_WEIGHTS, base_model
from burnish.model.merging import adapted_modules
from burnish.model.saving import saved_parameters

_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations change its weights
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes


def obstacle(model: Any) -> str | None:
    """Say why the server cannot put this model's adapter on a base of its own, if it cannot."""
    import peft

    (config, *others), adapted = model.peft_config.values(), adapted_modules(base_model(model))
    if others or not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        return "it is not one LoRA adapter"
    if config.init_lora_weights not in _LEAVE_THE_BASE or config.layer_replication:
        return "it has changed the model under it"
    inside = {module for layer in decoder_layers(base_model(model)) for module in layer.modules()}
    for path, module in adapted.items():
        if module not in inside or not isinstance(getattr(module, "base_layer", None), nn.Linear):
            return f"it changes {path}, which is not a linear map in a decoder layer"
        if getattr(module, "lora_variant", None) or module.merged:
            return "it is a variant of LoRA"
    if unexpected := sorted(name for name in saved_parameters(model) if not _is_factor(name)):
        return f"it brings {unexpected[0].removeprefix('base_model.model.')}"
    return f"its rank is above {_RANKS[-1]}" if rank_of(model) > _RANKS[-1] else None


def _is_factor(name: str) -> bool:
    return name.endswith(".weight") and name.split(".")[-3] in ("lora_A", "lora_B")


def rank_of(model: Any) -> int:
    return max(rank for module in adapted_modules(base_model(model)).values() for rank in module.r.values())


def rank_flag(model: Any) -> str:
    return f"--max-lora-rank {next(allowed for allowed in _RANKS if allowed >= rank_of(model))}"


def write_adapter(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """Write the adapter with one rank and a scale of 1, so that the server has no pattern or rule to interpret."""
    (name,), rank, adapted = model.peft_config, rank_of(model), adapted_modules(base_model(model))
    factors = {}
    for path, module in adapted.items():
        down, up = (tensors[f"{path}.lora_{side}.{name}.weight"].float().cpu() for side in "AB")
        missing = rank - len(down)
        factors[path] = pad(down, (0, 0, 0, missing)), pad(up * module.scaling[name], (0, missing))
    _write(factors, rank, folder)


def adapted_kinds(model: Any) -> list[str]:
    """List the last parts of the adapted modules' names, such as q_proj."""
    return sorted(set(map(_kind, adapted_modules(base_model(model)))))


def write_random_adapter(model: Any, kind: str | None, folder: Path) -> None:
    """Write an adapter that adds as much as the input to each module of this kind, and nothing to the others."""
    generator, factors = torch.Generator().manual_seed(0), {}
    for path, module in adapted_modules(base_model(model)).items():
        down = torch.randn(1, module.in_features, generator=generator) / module.in_features**0.5
        factors[path] = down, torch.randn(module.out_features, 1, generator=generator) * (_kind(path) == kind)
    _write(factors, 1, folder)


def _kind(path: str) -> str:
    return path.rpartition(".")[2]


def _write(factors: dict[str, tuple[Tensor, Tensor]], rank: int, folder: Path) -> None:
    import peft

    tensors = {
        f"base_model.model.{path}.lora_{side}.weight": factor
        for path, pair in factors.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(factors)).save_pretrained(str(folder))
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
