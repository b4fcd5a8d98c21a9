"""An optimizer's state by parameter name, which holds however the parameters are laid out."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner.gradients import needs_whole_tensors, owned, parameters_of
from burnish.learner.sharded_state import Stored, united
from burnish.model.parallel.shards import local
from burnish.runtime.serialization import ShardRef, State


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> State:
    """A setting that is a function is left out: it comes from the code that builds the optimizer."""
    by_index, saved = dict(enumerate(_names(optimizer, model))), optimizer.state_dict()
    groups = [{key: value for key, value in group.items() if not callable(value)} for group in saved["param_groups"]]
    state = {by_index.get(key, key): state for key, state in saved["state"].items()}
    return {
        "kind": type(optimizer).__name__,
        "state": united(state, world()) if needs_whole_tensors(optimizer) else state,
        "groups": [group | {"params": [by_index[index] for index in group["params"]]} for group in groups],
        "more": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
    }


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, stored: Stored) -> None:
    saved = stored.tree["optimizer"]
    indices = {name: index for index, name in enumerate(_names(optimizer, model))}
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"The saved optimizer is {saved['kind']}, not {type(optimizer).__name__}. Use the same one.")
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["groups"], optimizer.param_groups)]
    if [name for group in saved["groups"] for name in group["params"]] != list(indices) or sizes[0] != sizes[1]:
        raise InputError("The saved optimizer holds other parameters, or groups them otherwise. Build it as before.")
    held, wanted = dict(zip(indices, parameters_of(optimizer), strict=True)), saved["state"]
    if needs_whole_tensors(optimizer):
        own = owned(optimizer, world())
        held = {name: local(parameter) for name, parameter in held.items() if parameter in own}
        wanted = {name: each for name, each in wanted.items() if name in held}
    state = {indices.get(key, key): _read(each, held.get(key), stored) for key, each in wanted.items()}
    saved = _read({"groups": saved["groups"], "more": saved["more"]}, None, stored)
    groups = [
        built | group | {"params": [indices[name] for name in group["params"]]}
        for built, group in zip(optimizer.param_groups, saved["groups"], strict=True)
    ]
    optimizer.load_state_dict(saved["more"] | {"state": state, "param_groups": groups})


def _read(tree: Any, parameter: Tensor | None, stored: Stored) -> Any:
    def read(saved: Tensor | ShardRef) -> Tensor:
        like = parameter if parameter is not None and saved.shape else Tensor()  # a count of steps is never spread
        tensor = stored.read(saved, like)
        # What torch does not move to a GPU it keeps as it is, which would tie the run to a file that is soon deleted.
        return tensor.clone() if tensor is saved and like.is_cpu else tensor

    return tree_map_only((Tensor, ShardRef), read, tree)


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return [names.get(parameter, f"outside.{index}") for index, parameter in enumerate(parameters_of(optimizer))]
