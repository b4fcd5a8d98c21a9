"""Puts LoRA on the kinds of layer that are asked for, whatever the architecture, drawn from a seed of its own."""

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.layers import decoder_layers
from burnish.model.load import add_adapter

ALPHA = 32
_MIXES_TOKENS = re.compile(r"attn|attention|mixer|mamba|conv")  # the roles that transformers gives a layer's parts
_ROUTES = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


@dataclass(frozen=True)
class Lora:
    rank: int
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise InputError(f"rank={self.rank} is out of range: make it at least 1.")
        if not (self.train_attn or self.train_mlp or self.train_unembed):
            raise InputError("Nothing would be trained. Turn on train_attn, train_mlp or train_unembed.")


@dataclass(frozen=True)
class Adapter:
    """A copy in memory of what peft would save for an adapter."""

    config: Any  # a LoraConfig
    tensors: dict[str, Tensor]  # fp32 on the CPU, named as in the folder


def lora_config(model: Any, lora: Lora) -> Any:
    """Build a config for the language model alone. A mixture's experts count as its MLP, and its router is left out."""
    import peft

    paths = {module: path for path, module in model.named_modules()}
    modules, experts = [paths[model.get_output_embeddings()]] if lora.train_unembed else [], list[str]()
    for layer in decoder_layers(model):
        for role, module in layer.named_modules():
            mixes = _MIXES_TOKENS.search(role)
            if not (lora.train_attn if mixes else lora.train_mlp) or _ROUTES.search(role):
                continue
            if isinstance(module, nn.Linear | Conv1D):
                modules.append(paths[module])
            elif not mixes:
                experts += [name for name, p in module.named_parameters(paths[module], recurse=False) if p.ndim == 3]
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=lora.rank, lora_alpha=ALPHA, target_modules=modules, target_parameters=experts or None
    )


def with_lora(model: Any, config: Any, seed: int | None, revision: str | None = None) -> Any:
    """Wrap `model`. One seed gives one adapter, on any device and in any precision."""
    # peft warns of Conv1D's orientation, which it corrects, and of a tied head, whose adapter is rightly its own.
    with warnings.catch_warnings(action="ignore", category=UserWarning), torch.random.fork_rng(devices=[]):
        adapted = add_adapter(model, config, revision)
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed % 2**64)
    for name, parameter in adapted.named_parameters():
        if ".lora_A." in name:
            bound = 1 / math.sqrt(parameter.shape[1])  # as peft draws it
            parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))
    return adapted
