"""Saves and loads a learner: its model, and beside that its optimizer and snapshots.

Everything is stored by parameter name, so any mesh of ranks can load what any other has saved.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from burnish.distributed.collectives import on_first
from burnish.distributed.world import World, world
from burnish.errors import InputError
from burnish.learner import offloading
from burnish.learner.memory import MemoryBudget
from burnish.learner.optimizer_step import needs_whole_tensors, owned, parameters_of
from burnish.learner.sharded_state import StoredState, extract_shards, merge_ranks, store
from burnish.model.adapter_base import Destination
from burnish.model.memory.host import view_on_cpu
from burnish.model.overflow import LossScale
from burnish.model.parallel.gathering import gathered
from burnish.model.parallel.shards import local, whole
from burnish.model.policy import Policy
from burnish.model.saving import save_weights
from burnish.model.weights import digest
from burnish.runtime.serialization import ShardRef, State, flatten

STATE_FILE = "learner.safetensors"


@dataclass(frozen=True)
class LearnerStorage:
    """Saves and restores what a learner has trained, and the choices that an exact resume must repeat."""

    policy: Policy
    attached: dict[str, Policy]
    optimizer: Optimizer
    memory: MemoryBudget
    is_offloaded: bool = False

    def save(
        self,
        folder: Path,
        world: World,
        *,
        optimizer: bool | None,
        destination: Destination | None = None,
        with_model: bool = True,
    ) -> None:
        """Save the learner. The first rank writes the model, and each rank its own shards of the rest.

        Without `with_model`, the folder may hold any model. The masters that this lacks are stored with the rest.
        """
        policy, trained = self.policy, _trained(self.policy)
        listed = {} if optimizer is None else trained

        def write_model() -> dict[str, str]:
            folder.mkdir(parents=True, exist_ok=True)
            if with_model:
                with offloading.seen_from_cpu(model):
                    save_weights(model, folder, destination)
            return _in_files({name: p for name, p in model.named_parameters() if name in listed}, folder)

        with policy.weights.unfrozen(), gathered(policy, folder, world) as model:
            in_files = on_first(world, write_model)
        if optimizer is None:
            return
        state: State = {
            "masters": trained | in_files,
            "shapes": {name: list(tensor.shape) for name, tensor in trained.items()},
        }
        if optimizer:
            state |= {
                "version": policy.version,
                "loss_scale": asdict(policy.weights.loss_scale),
                "optimizer": _optimizer_state(self.optimizer, policy.model),
                "snapshots": policy.weights.state_dict(),
                "attached": {name: other.weights.state_dict() for name, other in self.attached.items()},
            }
        if self.is_offloaded:  # or writing would copy all of it within the host's memory
            state = tree_map_only(Tensor, view_on_cpu, state)
        store(state, folder / STATE_FILE, world)

    @torch.no_grad()
    def load(self, folder: Path, *, optimizer: bool) -> None:
        """Load this rank's shards, without the help of any other rank."""
        if not (path := folder / STATE_FILE).is_file():
            raise InputError(
                f"{folder} holds no {path.name}. Save with optimizer=True or False, or give it as a model."
            )
        policy, stored = self.policy, StoredState(path)
        state = stored.tree
        # The saved run may have unfrozen some of its optimizer's parameters as it went.
        stepped = zip(_parameter_names(self.optimizer, policy.model), parameters_of(self.optimizer), strict=True)
        policy.weights.add_masters(parameter for name, parameter in stepped if name in state["shapes"])
        masters = _trained(policy)
        self._add_stop_rows(state, masters)
        if not optimizer:
            _add_from_files(state, masters, folder)
        _require_same(state["shapes"], masters)
        if optimizer:
            if "optimizer" not in state:
                raise InputError(f"{folder} holds no optimizer state. Load it with optimizer=False.")
            saved = _read_optimizer_state(self.optimizer, policy.model, stored)
            self.optimizer.state.clear()  # or it would be held twice
            if self.is_offloaded:
                offloading.load_state_dict(self.optimizer, saved, policy.device)
            else:
                self.optimizer.load_state_dict(saved)
            policy.weights.loss_scale = LossScale(**state.get("loss_scale", {}))
            policy.weights.load_state_dict(state["snapshots"], stored.read)
            for name, other in self.attached.items():
                other.weights.load_state_dict(state["attached"].get(name, {}), stored.read)
        for name, master in masters.items():
            if isinstance(saved := state["masters"][name], str):
                with safe_open(folder / Path(saved).name, "pt") as file:
                    saved = file.get_tensor(name)
            master.copy_(stored.read(saved, master))
        policy.version = state["version"] if optimizer else policy.version + 1

    def _add_stop_rows(self, state: State, masters: dict[str, Tensor]) -> None:
        """A checkpoint may be from before the rows of stops were trained. They then start from the base's."""
        for name in masters.keys() - state["shapes"].keys():
            if ".trainable_tokens_delta." not in name:
                continue
            rows = whole(masters[name], self.policy.device).clone()
            state["shapes"][name], state["masters"][name] = list(rows.shape), rows
            for snapshot in state.get("snapshots", {}).values():
                snapshot["tensors"][name] = rows
            built = _optimizer_state(self.optimizer, self.policy.model)["groups"]
            for saved, group in zip(state.get("optimizer", {}).get("groups", ()), built, strict=False):
                if name in group["params"]:
                    saved["params"].insert(group["params"].index(name), name)

    def require_storable(self) -> None:
        """Raises `UnstorableError` if the optimizer's state would need pickle."""
        flatten(extract_shards(_optimizer_state(self.optimizer, self.policy.model))[0])

    def digests(self) -> dict[str, str]:
        """Hash the trainable weights, as "initial", and the weights that `save` leaves out.

        The "replaced" ones are those of peft's `modules_to_save`, such as a new head, whose copies are trained.
        """
        weights = {name: list(other.model.parameters()) for name, other in self.attached.items()}
        weights["frozen"] = []
        for name, parameter in self.policy.model.named_parameters():
            if not parameter.requires_grad:
                weights.setdefault("replaced" if ".original_module." in name else "frozen", []).append(parameter)
        weights["initial"] = self.policy.weights.masters
        return {name: digest(tensors, self.policy.device) for name, tensors in weights.items()}

    def plan(self) -> State:
        """Return the automatic choices that decide the order of summation, and so the last bits of every result."""
        return self.memory.state_dict() | {
            "device": self.policy.device.type,
            "sharded": self.policy.sharded,
            "spare_memory": {name: policy.spare_memory for name, policy in self._policies.items()},
            "rows_for_media": [name for name, policy in self._policies.items() if policy.vision.needs_rows],
        }

    def follow(self, plan: State) -> None:
        """Make the choices of a saved `plan` again. Call this before building a sampler."""
        if (plan["device"], plan.get("sharded", False)) != (self.policy.device.type, self.policy.sharded):
            return
        self.memory.load_state_dict(plan)
        for name, policy in self._policies.items():
            policy.vision.needs_rows = name in plan["rows_for_media"] or policy.vision.needs_rows
            if plan["device"] == "cpu":  # a sampler on a GPU must not count on memory that is gone
                policy.spare_memory = plan["spare_memory"].get(name, policy.spare_memory)

    @property
    def _policies(self) -> dict[str, Policy]:
        return {"policy": self.policy} | self.attached


def _trained(policy: Policy) -> dict[str, Tensor]:
    """Return the masters, and the buffers that a forward pass changes, as in batch normalisation."""
    tracking = {name: m for name, m in policy.model.named_modules() if getattr(m, "track_running_stats", False)}
    statistics = {key: buffer for name, module in tracking.items() for key, buffer in module.named_buffers(name)}
    return policy.weights.named_masters() | statistics


def _require_same(saved: dict[str, list[int]], present: dict[str, Tensor]) -> None:
    """Refuse a checkpoint whose trained tensors have other names or shapes than the present ones."""
    shapes = {name: list(tensor.shape) for name, tensor in present.items()}
    for name in saved | shapes:
        if saved.get(name) != shapes.get(name):
            then, now = saved.get(name, "not trained"), shapes.get(name, "not trained")
            raise InputError(f"{name} was {then} and is {now}. Use the model and adapter of the saved run.")


def _add_from_files(state: State, masters: dict[str, Tensor], folder: Path) -> None:
    """Find in the saved model the masters that were unfrozen after it was saved."""
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in (masters.keys() - state["shapes"].keys()) & set(file.keys()):
                state["shapes"][name], state["masters"][name] = file.get_slice(name).get_shape(), path.name


def _in_files(masters: dict[str, Tensor], folder: Path) -> dict[str, str]:
    """Find the file of the saved model that holds each master under its own name, where there is one."""
    found = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in masters.keys() & set(file.keys()):
                saved = file.get_tensor(name)
                if saved.dtype == masters[name].dtype and torch.equal(saved, view_on_cpu(masters[name].data).cpu()):
                    found[name] = path.name
    return found


def _optimizer_state(optimizer: Optimizer, model: nn.Module) -> State:
    """Return the optimizer's state by parameter name. Settings that are functions are left to its builder."""
    by_index, saved = dict(enumerate(_parameter_names(optimizer, model))), optimizer.state_dict()
    groups = [{key: value for key, value in group.items() if not callable(value)} for group in saved["param_groups"]]
    state = {by_index.get(key, key): state for key, state in saved["state"].items()}
    return {
        "kind": type(optimizer).__name__,
        "state": merge_ranks(state, world()) if needs_whole_tensors(optimizer) else state,
        "groups": [group | {"params": [by_index[index] for index in group["params"]]} for group in groups],
        "more": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
    }


def _read_optimizer_state(optimizer: Optimizer, model: nn.Module, stored: StoredState) -> State:
    """Return the saved state as `load_state_dict` takes it, or refuse that of another optimizer."""
    saved = stored.tree["optimizer"]
    indices = {name: index for index, name in enumerate(_parameter_names(optimizer, model))}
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
    state = {indices.get(key, key): _read_tensors(each, held.get(key), stored) for key, each in wanted.items()}
    saved = _read_tensors({"groups": saved["groups"], "more": saved["more"]}, None, stored)
    groups = [
        built | group | {"params": [indices[name] for name in group["params"]]}
        for built, group in zip(optimizer.param_groups, saved["groups"], strict=True)
    ]
    return {**saved["more"], "state": state, "param_groups": groups}


def _read_tensors(tree: Any, parameter: Tensor | None, stored: StoredState) -> Any:
    def read(saved: Tensor | ShardRef) -> Tensor:
        like = parameter if parameter is not None and saved.shape else Tensor()  # a count of steps is never spread
        tensor = stored.read(saved, like)
        # What torch does not move to a GPU it keeps as it is, which would tie the run to a file that is soon deleted.
        return tensor.clone() if tensor is saved and like.is_cpu else tensor

    return tree_map_only((Tensor, ShardRef), read, tree)


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return [names.get(parameter, f"outside.{index}") for index, parameter in enumerate(parameters_of(optimizer))]
