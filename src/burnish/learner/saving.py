"""What a learner keeps beside its model's files: the optimizer and the snapshots, by parameter name."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from burnish.errors import InputError
from burnish.state import State

STATE_FILE = "learner.safetensors"


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> State:
    names, saved = _names(optimizer, model), optimizer.state_dict()
    return {
        "kind": type(optimizer).__name__,
        "state": {names[index]: state for index, state in saved["state"].items()},
        "groups": [group | {"params": [names[index] for index in group["params"]]} for group in saved["param_groups"]],
    }


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, saved: State) -> None:
    indices = {name: index for index, name in enumerate(_names(optimizer, model))}
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"The saved optimizer is {saved['kind']}, not {type(optimizer).__name__}. Use the same one.")
    if [name for group in saved["groups"] for name in group["params"]] != list(indices):
        raise InputError("The saved optimizer holds other parameters, or groups them otherwise. Build it as before.")
    state = {indices[name]: state for name, state in saved["state"].items()}
    groups = [group | {"params": [indices[name] for name in group["params"]]} for group in saved["groups"]]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [names.get(parameter, f"outside.{index}") for index, parameter in enumerate(held)]


def without_copies(masters: dict[str, Tensor], folder: Path) -> dict[str, Any]:
    """A master that a file of the saved model holds under the same name is given as that file's name."""
    found: dict[str, Any] = dict(masters)
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in masters.keys() & set(file.keys()):
                if torch.equal(file.get_tensor(name), masters[name].cpu()):
                    found[name] = path.name
    return found


def read_master(name: str, saved: Tensor | str, folder: Path) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    with safe_open(folder / Path(saved).name, "pt") as file:
        return file.get_tensor(name)
