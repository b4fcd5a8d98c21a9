"""Takes off a model the layers of an adapter that has learnt nothing, so that another can take its place."""

from typing import Any

import torch
from torch import nn

from burnish.errors import InputError


def remove_untrained_adapter(model: Any) -> None:
    """Undo what `get_peft_model` or `add_adapter` did to a model of transformers, unless that would lose weights."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    added = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
    }
    if (path := next((path for path, module in added.items() if not _is_untrained(module)), None)) is not None:
        raise InputError(
            f"The model already has an adapter, whose weights in {path} peft_config would replace. Drop peft_config "
            "to go on training it, or call merge_and_unload() or unload() on its PeftModel first."
        )
    for path, module in added.items():
        if not any(path[:end] in added for end, letter in enumerate(path) if letter == "."):
            is_layer = isinstance(module, BaseTunerLayer)
            model.set_submodule(path, module.get_base_layer() if is_layer else module.original_module)
    del model.peft_config
    model._hf_peft_config_loaded = False


@torch.no_grad()
def _is_untrained(module: Any) -> bool:
    """Tell whether it is known to compute what the layer under it does."""
    from peft.tuners import lora, trainable_tokens
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, lora.LoraLayer):  # these factors start at zero, and the first step moves them
        return not any(factor.any() for factor in (*module.lora_B.parameters(), *module.lora_embedding_A.values()))
    if isinstance(module, ModulesToSaveWrapper):
        return all(_has_same_weights(copy, module.original_module) for copy in module.modules_to_save.values())
    if isinstance(module, trainable_tokens.TrainableTokensLayer):
        table, ids = module.get_base_layer().weight, module.token_indices
        return all(_equal(rows, table[ids[name]]) for name, rows in module.trainable_tokens_delta.items())
    return isinstance(module, TrainableTokensWrapper)  # whose weights are in a layer of the kind above


def _has_same_weights(one: nn.Module, other: nn.Module) -> bool:
    return all(map(_equal, one.parameters(), other.parameters()))


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.float(), other.to(one.device).float())
