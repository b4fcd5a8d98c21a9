"""Undoes transformers' `device_map`, which spreads one process's model over several devices. A rank has only one."""

from typing import Any

import torch
from torch import nn

from burnish.errors import InputError
from burnish.model.hardware import free_memory
from burnish.runtime.logs import note_once

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def take_device_map(options: dict[str, Any]) -> bool:
    """Remove `device_map` from the options of `from_pretrained`, and tell whether it might have spread the model."""
    device_map = options.pop("device_map", None)
    return _spreads(device_map) if isinstance(device_map, dict) else device_map in _AUTOMATIC


def is_spread(model: nn.Module) -> bool:
    return any(_spreads(vars(module).get("hf_device_map", {})) for module in model.modules())


def gather(model: nn.Module, device: torch.device) -> None:
    """Make a model ready for `to(device)`, or refuse one whose weights will not fit there.

    The model's offloaded weights return to the CPU, and it loses the hooks that move inputs between devices.
    """
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import find_tied_parameters, retie_parameters

    _require_room(model, device)
    if device.type == "cuda" and (torch.cuda.device_count() > 1 or is_spread(model)):
        note_once(f"The model is put on {device} alone, whatever device_map says. torchrun uses several GPUs.")
    tied = find_tied_parameters(model)
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        if hook := vars(module).get("_hf_hook"):  # a peft model would answer `getattr` with its base's hook
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "offload", False):  # what was loaded straight to disk has no device to return to
                    each.original_devices = dict.fromkeys(each.original_devices, torch.device("cpu"))
            remove_hook_from_module(module)
            # That leaves the class's own method on the instance, where the fast paths would take it for a user's.
            if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
                del module.forward
    retie_parameters(model, tied)


def too_large(model_name: str, device: torch.device, *, quantized: bool) -> InputError:
    instead = "leave out the quantization and " if quantized else ""
    return InputError(
        f"{model_name} does not fit on {device}, and burnish does not follow a device_map over several devices. To use "
        f'several GPUs, {instead}give the trainer the model\'s name, set fsdp="full_shard", and start one process for '
        "each with `torchrun --nproc_per_node gpu`."
    )


def _require_room(model: nn.Module, device: torch.device) -> None:
    if sum(p.nbytes for p in model.parameters() if p.device != device) > free_memory(device):
        name = f"The model, at {sum(p.nbytes for p in model.parameters()) / 1e9:.1f} GB,"
        raise too_large(name, device, quantized=getattr(model, "is_quantized", False))


def _spreads(device_map: dict[str, Any]) -> bool:
    return len(places := set(device_map.values())) > 1 or "disk" in places
