"""Keeps fp32 master weights, the working copies that the model computes with, and frozen snapshots.

Between calls the model holds its masters, so optimizers, callbacks and `save_pretrained` see an ordinary fp32
model. For the length of a call its parameters are swapped for the working copies or for a snapshot. A working
copy keeps no gradient: as soon as autograd has one, it is added to the master's and freed.
"""

import copy
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import xxhash
from torch import nn

from burnish.errors import InputError
from burnish.model import hooks
from burnish.model.load import has_adapter
from burnish.model.overflow import LossScale
from burnish.model.parallel.shards import local, whole
from burnish.runtime.serialization import State

_Swaps = dict[nn.Parameter, nn.Parameter]
_SAMPLE = 1021  # a prime, so that the stride does not settle on one column
_ADDED_AT_ONCE = 2**20  # numbers


class Weights:
    """Owns a model's masters, and each named set of weights that the model can compute with."""

    def __init__(self, model: Any, dtype: torch.dtype, *, frozen: bool = False) -> None:
        keep_frozen = frozen or (has_adapter(model) and dtype != torch.float32)
        working: _Swaps = {}
        for name, parameter in model.named_parameters():
            if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                continue
            trained = parameter.requires_grad and not frozen
            # At a learning rate of 1e-6 an update is far below the spacing of bf16 numbers, and would be lost.
            if trained or not keep_frozen:
                parameter.data = parameter.data.float()
            wanted = torch.float32 if stays_in_fp32(model, name, dtype) else dtype
            # A card without bf16 has no room for both. fp16 holds every digit of bf16, down to numbers of 1e-5.
            if (parameter.dtype, wanted) == (torch.bfloat16, torch.float16):
                parameter.data = parameter.data.half()
            if trained or parameter.dtype != wanted:
                working[parameter] = nn.Parameter(parameter.detach().to(wanted), trained)
        self._dtype = dtype
        self._hold(model, working)
        for master in self.masters:
            _pass_gradients_on(working[master], master)

    def _hold(self, model: Any, copies: _Swaps) -> None:
        self._model, self._working = model, copies
        self.loss_scale = LossScale()  # used only in fp16
        self.changes = 0, 0  # how often any weights have changed, and how often the frozen ones
        # All that has ever been trainable, and so may differ from the model's files.
        self.masters = [master for master, working in self._working.items() if working.requires_grad]
        self._frozen_masters: set[nn.Parameter] = set()
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._all, self._outside = list(self._names), list[nn.Parameter]()
        self._sets = {"policy": self._working}
        self._averages: dict[str, list[torch.Tensor]] = {}  # fp32, since a small share would be lost in bf16
        self._slots = ParameterSlots(model, self._working)

    @property
    def with_working_copies(self) -> list[nn.Parameter]:
        """The fp32 parameters whose working copy has memory of its own. The model never computes with theirs."""
        return [parameter for parameter, working in self._working.items() if working.itemsize < parameter.itemsize]

    @property
    def learned(self) -> list[nn.Parameter]:
        """All whose gradients are kept from call to call: the masters, and what an optimizer holds beside them."""
        return self.masters + self._outside

    def follow_optimizer(self, parameters: Iterable[nn.Parameter]) -> None:
        """Take note of those that are outside the model, such as a temperature that a user's loss learns."""
        self._outside = [parameter for parameter in parameters if parameter not in self._names]

    def using(self, name: str) -> AbstractContextManager[None]:
        """Let the model compute with the working copies ("policy") or with a snapshot."""
        return self._slots.filled_with(self._named(name))

    def without_collectives(self) -> AbstractContextManager[None]:
        """Let passes run without the other ranks, to try their code. Weights that are not sharded always do."""
        return nullcontext()

    def follow_model(self, *, frozen: bool = True, tell_copies: bool = True) -> None:
        """Take up what a program has done to the model: edited weights, and parameters that it has unfrozen.

        Without `frozen`, other ranks' copies of the weights that were never trainable are left as they are. Without
        `tell_copies`, all copies elsewhere are, such as a server's.
        """
        present = {id(p): p for module in hooks.all_modules(self._model) for p in module._parameters.values()}
        is_whole = all(id(p) in present and p.shape == working.shape for p, working in self._working.items())
        trainable = [parameter for parameter in present.values() if parameter is not None and parameter.requires_grad]
        if not is_whole or any(parameter not in self._names for parameter in trainable):
            raise InputError(
                "Parameters of the model were added, resized or removed after it was handed over. "
                "Do that before building the trainer."
            )
        self.add_masters(trainable)
        if tell_copies:
            self._note_change(frozen=frozen)
        self._copy_to_working(self._working)

    def add_masters(self, parameters: Iterable[nn.Parameter]) -> None:
        """Make those of these parameters trainable that never were. Snapshots keep their present values."""
        known = set(self.masters)
        if added := [parameter for parameter in parameters if parameter not in known]:
            for parameter in added:
                self._add_master(parameter)
            self._slots = ParameterSlots(self._model, self._working)
            self._note_change(frozen=True)

    def _add_master(self, master: nn.Parameter) -> None:
        # The working copy takes over the memory that the model has computed with, which samplers may be reading.
        wanted = torch.float32 if stays_in_fp32(self._model, self._names[master], self._dtype) else self._dtype
        working = self._working.setdefault(master, nn.Parameter(master.detach().to(wanted))).requires_grad_()
        master.data = master.data.float()
        _pass_gradients_on(working, master)
        self.masters.append(master)
        for name in self._sets.keys() - {"policy"}:
            self._sets[name][master] = nn.Parameter(working.detach().clone())
            if name in self._averages:
                self._averages[name].append(master.data.clone())

    @contextmanager
    def taking_gradients(self, device: torch.device, room: float = math.inf) -> Iterator[None]:
        """Give the masters what autograd would: nothing for those that are frozen now, and their hooks' results.

        A hook is called once, on all that its master gains within this. So one that is not linear, such as a clamp,
        gives one update however the step is split or sharded. `room` is that of `all_or_nothing`.
        """
        frozen = {master for master in self.masters if not master.requires_grad}
        if len(frozen) == len(self.masters):
            raise InputError("Every parameter of the model is frozen, so nothing can be trained. Unfreeze some.")
        for master in frozen ^ self._frozen_masters:
            self._working[master].requires_grad_(master.requires_grad)
        self._frozen_masters = frozen
        with self.all_or_nothing(room):
            with hooks.without_gradient_hooks(self.masters):
                yield
            for master in frozen:  # a backend with working copies of its own has not noticed
                master.grad = None
            hooked = [master for master in self.masters if master.grad is not None and hooks.has_gradient_hooks(master)]
            for master in hooked:
                hooks.call_gradient_hooks(master, device)
        for master in hooked:
            hooks.call_post_accumulate_hooks(master)

    @contextmanager
    def all_or_nothing(self, room: float = math.inf) -> Iterator[None]:
        """Start this block without a gradient. Add the earlier one afterwards, or after an error put it back.

        The earlier tensors are never written to. They wait on the host if they would take more than `room` bytes.
        """
        earlier = {master: master.grad for master in self.learned if master.grad is not None}
        for master in earlier:
            master.grad = None
        if sum(local(gradient).nbytes for gradient in earlier.values()) > room:
            earlier = {master: gradient.cpu() for master, gradient in earlier.items()}
        try:
            yield
        except BaseException:
            self.clear_gradients()
            raise
        finally:
            for master in earlier:
                gradient = earlier[master].to(master.device)
                master.grad = gradient if master.grad is None else master.grad.add_(gradient)

    @contextmanager
    def unfrozen(self) -> Iterator[None]:
        """Mark all masters as trainable, for code that tells by that mark what has been trained."""
        frozen = [master for master in self.masters if not master.requires_grad]
        for master in frozen:
            master.requires_grad_()
        try:
            yield
        finally:
            for master in frozen:
                master.requires_grad_(False)

    def snapshot(self, name: str) -> None:
        """Freeze a copy of what is trainable. Under an adapter that is the adapter alone."""
        frozen = {master: nn.Parameter(self._working[master].detach().clone()) for master in self.masters}
        self.forget(name)
        self._sets[name] = self._working | frozen
        self._note_change()

    @torch.no_grad()
    def mix_into(self, name: str, share: float) -> None:
        """Move a snapshot this share of the way to the masters, in place."""
        kept = [self._named(name)[master].data for master in self.masters]
        if name not in self._averages:
            self._averages[name] = [tensor.float() for tensor in kept]
        _mix(self._averages[name], self.masters, share, kept)
        self._note_change()

    @torch.no_grad()
    def mix_from(self, model: nn.Module, share: float) -> None:
        """Move a frozen model's own weights this share of the way to those of another with the same shape."""
        ours, theirs = self._all, list(model.parameters())
        if [local(p).shape for p in ours] != [local(p).shape for p in theirs]:
            raise InputError("A model can follow only one of the same shape. Leave it out to use a frozen copy.")
        if "policy" not in self._averages:
            self._averages["policy"] = [parameter.data.float() for parameter in ours]
        _mix(self._averages["policy"], theirs, share, ours)
        self.refresh(frozen=True)

    def __contains__(self, name: str) -> bool:
        return name in self._sets

    def as_model(self, name: str) -> nn.Module:
        """Return a frozen copy of the model's modules, whose parameters share the memory of these weights."""
        swaps = self._named(name)
        shared = {id(p): nn.Parameter(swaps.get(p, p).data, False) for p in self._all}
        return copy.deepcopy(self._model, shared).eval()

    def export(self, name: str, device: torch.device, *, frozen: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each parameter whole, as the weights of this name have it. Without `frozen`, only the trained ones."""
        swaps = self._named(name)
        for parameter in self._all if frozen else self.masters:
            yield self._names[parameter], whole(swaps.get(parameter, parameter).detach(), device)

    def _note_change(self, *, frozen: bool = False) -> None:
        self.changes = self.changes[0] + 1, self.changes[1] + frozen

    def named_masters(self) -> dict[str, torch.Tensor]:
        return {self._names[master]: master.data for master in self.masters}

    def state_dict(self) -> State:
        """Return each snapshot by parameter name, in fp32 if it is an average. "policy" is a frozen model's average."""
        kept = {name: [swaps[m].data for m in self.masters] for name, swaps in self._sets.items() if name != "policy"}
        return {
            name: {
                "average": name in self._averages,
                "tensors": dict(zip(map(self._names.get, self._parameters_in(name)), tensors, strict=True)),
            }
            for name, tensors in (kept | self._averages).items()
        }

    @torch.no_grad()
    def load_state_dict(self, state: State, read: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        """Load in place, since samplers read these tensors. `read` shards a saved tensor as a parameter is sharded."""
        for name, saved in state.items():
            if name not in self._sets:
                self.snapshot(name)
            self._averages.pop(name, None)
            for parameter in self._parameters_in(name):
                tensor = read(saved["tensors"][self._names[parameter]], parameter)
                (parameter if name == "policy" else self._sets[name][parameter]).copy_(tensor)
                if saved["average"]:
                    self._averages.setdefault(name, []).append(tensor.to(parameter.device, copy=True))
        self.refresh(frozen=True)

    def _parameters_in(self, name: str) -> list[nn.Parameter]:
        return self._all if name == "policy" else self.masters

    def forget(self, name: str) -> None:
        self._sets.pop(name, None)
        self._averages.pop(name, None)

    def _named(self, name: str) -> _Swaps:
        if name not in self._sets:
            raise InputError(f"There are no weights called {name!r}: take them first with snapshot({name!r}).")
        return self._sets[name]

    def discard_gradients(self) -> None:
        """Forget what an interrupted backward pass has not yet passed on to the masters."""
        for master in self.masters:
            self._working[master].grad = None

    def clear_gradients(self) -> None:
        self.discard_gradients()
        for parameter in self.learned:
            parameter.grad = None

    def refresh(self, *, frozen: bool = False) -> None:
        """Bring the working copies up to date in place."""
        self._note_change(frozen=frozen)
        self._copy_to_working(self._working if frozen else self.masters)

    @torch.no_grad()
    def _copy_to_working(self, masters: Iterable[nn.Parameter]) -> None:
        """Copies in fp32 share their master's memory already."""
        stale = [master for master in masters if master.data_ptr() != self._working[master].data_ptr()]
        if stale:
            torch._foreach_copy_([self._working[master] for master in stale], list(stale))


class ShardedWeights(Weights):
    """Masters that are sharded over ranks. To compute with a snapshot, the masters and it swap their contents."""

    def __init__(self, model: Any) -> None:
        self._hold(model, {parameter: parameter for parameter in model.parameters() if parameter.requires_grad})

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        swaps = self._named(name)
        _swap_contents(swaps)
        try:
            yield
        finally:
            _swap_contents(swaps)

    def discard_gradients(self) -> None:
        """Do nothing, since the backend makes the working copies."""

    def _copy_to_working(self, masters: Iterable[nn.Parameter]) -> None:
        """Do nothing, since the backend reads the masters anew for each pass."""

    def _add_master(self, master: nn.Parameter) -> None:
        raise InputError(
            f"{self._names[master]} was frozen when the model was sharded, so it cannot be unfrozen. Leave it "
            "trainable until the trainer is built, and freeze it in on_train_begin."
        )


class ParameterSlots:
    """The places in a model that hold some parameters. `setattr` would be too slow to swap them for every pass."""

    def __init__(self, model: nn.Module, parameters: Container[nn.Parameter]) -> None:
        tables = [module._parameters for module in model.modules()]
        self._slots = [(table, key, p) for table in tables for key, p in table.items() if p in parameters]

    def fill(self, replacements: Mapping[Any, nn.Parameter]) -> None:
        for table, key, original in self._slots:
            table[key] = replacements[original]

    @contextmanager
    def filled_with(self, replacements: Mapping[Any, nn.Parameter]) -> Iterator[None]:
        before = [table[key] for table, key, _ in self._slots]
        self.fill(replacements)
        try:
            yield
        finally:
            for (table, key, _), parameter in zip(self._slots, before, strict=True):
                table[key] = parameter


def stays_in_fp32(model: nn.Module, name: str, dtype: torch.dtype = torch.bfloat16) -> bool:
    """Tell whether transformers keeps the parameter of this name in fp32, when the model is in `dtype`."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    return any(re.search(pattern, name) for each in lists for pattern in getattr(model, each, None) or ())


def digest(tensors: Iterable[torch.Tensor], device: torch.device) -> str:
    """Hash a sample of each tensor, which tells models apart whatever precision they are held in.

    There are two hashes, of the sample in bf16 and of the same by way of fp16. Equal weights agree in at least one.
    """
    states = {torch.bfloat16: xxhash.xxh3_64(), torch.float16: xxhash.xxh3_64()}
    for tensor in tensors:
        sample = whole(tensor.data, device).flatten()[:: tensor.numel() // _SAMPLE + 1].cpu()
        for dtype, state in states.items():
            state.update(sample.to(dtype).bfloat16().float().numpy().tobytes())
    return " ".join(state.hexdigest() for state in states.values())


def digests_agree(first: str, second: str) -> bool:
    """An older checkpoint has only the first of a digest's hashes."""
    return not set(first.split()).isdisjoint(second.split())


def _pass_gradients_on(working: torch.Tensor, master: nn.Parameter) -> None:
    working.register_post_accumulate_grad_hook(partial(_move_gradient, master))


def _move_gradient(master: nn.Parameter, working: Any) -> None:
    """Add in fp32, where the terms of many micro-batches are not lost."""
    part, working.grad = working.grad, None
    if part is None:  # an embedding that has added its own rows
        return
    if master.grad is None:
        master.grad = part.float()
    elif part.is_cpu and part.dtype != master.grad.dtype and part.dim() and not part.is_sparse:
        # A CPU first widens all that it is given to add, so a whole table would need an fp32 copy.
        rows = max(1, _ADDED_AT_ONCE * len(part) // max(part.numel(), 1))
        for total, piece in zip(master.grad.split(rows), part.split(rows), strict=True):
            total.add_(piece)
    else:
        master.grad.add_(part)


def _mix(
    averages: list[torch.Tensor], towards: Iterable[torch.Tensor], share: float, into: Iterable[torch.Tensor]
) -> None:
    parts = list(map(local, averages))
    torch._foreach_lerp_(parts, [local(tensor.data).float() for tensor in towards], share)
    torch._foreach_copy_([local(tensor.data) for tensor in into], parts)


@torch.no_grad()
def _swap_contents(swaps: dict[nn.Parameter, nn.Parameter]) -> None:
    for master, other in swaps.items():
        if other is not master:
            kept = local(master).clone()
            local(master).copy_(local(other))
            local(other).copy_(kept)
