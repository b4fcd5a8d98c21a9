"""What a learner keeps beside its model's files: the optimizer and the snapshots, by parameter name."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from burnish.errors import InputError
from burnish.state import State

STATE_FILE = "learner.safetensors"


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> State:
    """A setting that is a function is left out: it comes from the code that builds the optimizer."""
    by_index, saved = dict(enumerate(_names(optimizer, model))), optimizer.state_dict()
    groups = [{key: value for key, value in group.items() if not callable(value)} for group in saved["param_groups"]]
    return {
        "kind": type(optimizer).__name__,
        "state": {by_index.get(key, key): state for key, state in saved["state"].items()},
        "groups": [group | {"params": [by_index[index] for index in group["params"]]} for group in groups],
        "more": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
    }


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, saved: State) -> None:
    indices = {name: index for index, name in enumerate(_names(optimizer, model))}
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"The saved optimizer is {saved['kind']}, not {type(optimizer).__name__}. Use the same one.")
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["groups"], optimizer.param_groups)]
    if [name for group in saved["groups"] for name in group["params"]] != list(indices) or sizes[0] != sizes[1]:
        raise InputError("The saved optimizer holds other parameters, or groups them otherwise. Build it as before.")
    # What torch does not move to a GPU it keeps as it is, which would tie the run to a file that is soon deleted.
    on_cpu = next(model.parameters()).is_cpu
    saved = tree_map_only(Tensor, lambda tensor: tensor.clone() if on_cpu or not tensor.ndim else tensor, saved)
    state = {indices.get(key, key): state for key, state in saved["state"].items()}
    groups = [
        built | group | {"params": [indices[name] for name in group["params"]]}
        for built, group in zip(optimizer.param_groups, saved["groups"], strict=True)
    ]
    optimizer.load_state_dict(saved["more"] | {"state": state, "param_groups": groups})


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [names.get(parameter, f"outside.{index}") for index, parameter in enumerate(held)]


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a forward pass moves, as in batch normalisation."""
    tracking = {name: module for name, module in model.named_modules() if getattr(module, "track_running_stats", False)}
    return {key: buffer for name, module in tracking.items() for key, buffer in module.named_buffers(name)}


def require_same(saved: dict[str, list[int]], present: dict[str, Tensor]) -> None:
    """`saved` holds shapes."""
    shapes = {name: list(tensor.shape) for name, tensor in present.items()}
    for name in saved | shapes:
        if saved.get(name) != shapes.get(name):
            then, now = saved.get(name, "not trained"), shapes.get(name, "not trained")
            raise InputError(f"{name} was {then} and is {now}. Use the model and adapter of the saved run.")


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
