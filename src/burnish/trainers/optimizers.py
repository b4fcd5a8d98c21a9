"""Optimizers and schedules, built by transformers' own factories so that their names mean what they mean there."""

from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from burnish.configs.base import BaseConfig
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.hub_kernels import import_bitsandbytes
from burnish.model.parallel.shards import is_spread
from burnish.runtime.logs import warn_once
from burnish.runtime.serialization import State
from burnish.training.schedule import Schedule, follows_metric, group_settings, scheduler_state

Recipe = tuple[Any, dict[str, Any]]  # an optimizer's class, and its keyword arguments
Optimizers = tuple[Optimizer | None, LRScheduler | None]
# These libraries' optimizers need whole tensors, and count their steps or keep their state by group.
_NEVER_SHARDED = ("optimi", "grokadamw")


class Optimization:
    """One model's optimizer and scheduler, from run to run. Whichever the user does not give follows from the config.

    `rate_option` names an option that, if it is set, stands in for `learning_rate`.
    """

    def __init__(
        self,
        args: BaseConfig,
        optimizer: Optimizer | None = None,
        scheduler: LRScheduler | None = None,
        *,
        recipe: Recipe | None = None,
        rate_option: str | None = None,
    ) -> None:
        if optimizer is not None and recipe is not None:
            raise InputError("optimizers and optimizer_cls_and_kwargs both choose the optimizer. Give only one.")
        if optimizer is None and recipe is None:
            named_recipe(args)  # a mistake in it shows before the model is loaded
        self.optimizer, self.scheduler, self.recipe, self._rate_option = optimizer, scheduler, recipe, rate_option
        self._built_optimizer: Optimizer | None = None
        self._built_scheduler: LRScheduler | None = None
        # Each as it was first seen, with its settings or its state before it took a step.
        self._first_groups: tuple[Optimizer | None, list[State]] = None, []
        self._first_state: tuple[LRScheduler | None, State | None] = None, None

    @property
    def own_kind(self) -> str | None:
        """A name in the style of `optim` for an optimizer that the user has chosen otherwise."""
        if self.optimizer is not self._built_optimizer:
            kind, settings = type(self.optimizer), getattr(self.optimizer, "defaults", {})
        elif self.recipe:
            kind, settings = self.recipe
        else:
            return None
        return str(getattr(kind, "__name__", "")).lower() + "_fused" * bool(settings.get("fused"))

    def schedule(self, learner: Learner, args: BaseConfig, max_steps: int) -> Schedule:
        """Give the learner its optimizer for a new run, building whichever of the two is missing."""
        if self.optimizer is None:
            self.optimizer = self.create_optimizer(learner.model, args, self.recipe or named_recipe(args))
        _check_optimizer(self.optimizer, learner.model)
        if self.scheduler is None:
            self.scheduler = self.create_scheduler(args, max_steps)
        if getattr(self.scheduler, "optimizer", self.optimizer) is not self.optimizer:
            raise InputError(
                "The scheduler belongs to another optimizer. Give both: optimizers=(optimizer, scheduler)."
            )
        learner.optimizer = self.optimizer

        if self._first_groups[0] is not self.optimizer:
            self._first_groups = self.optimizer, group_settings(self.optimizer)
        if self._first_state[0] is not self.scheduler:
            self._first_state = self.scheduler, scheduler_state(self.scheduler)
        shape = {"type": args.lr_scheduler_type, "options": args.lr_scheduler_kwargs}
        if follows_metric(self.scheduler):
            shape |= {"metric": args.metric_for_best_model}
        else:
            shape |= {"warmup_steps": args.warmup_steps, "max_steps": max_steps}
        is_users = self.optimizer is not self._built_optimizer
        return Schedule(self.optimizer, self.scheduler, self._first_groups[1], self._first_state[1], shape, is_users)

    def begin_run(self, *, resumed: bool) -> None:
        """Drop a scheduler that follows from the options, so that it starts afresh. An optimizer keeps its state.

        A resumed run loads that state, so its optimizer too follows the present options.
        """
        if self.scheduler is None or self.scheduler is self._built_scheduler:
            self.scheduler = None
            if resumed and self.optimizer is self._built_optimizer:
                self.optimizer = None

    def create_scheduler(self, args: BaseConfig, max_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        if (optimizer := optimizer or self.optimizer) is None:
            raise InputError("create_scheduler needs an optimizer. Give one, or have create_optimizer make it first.")
        self.scheduler = self._built_scheduler = build_scheduler(optimizer, args, max_steps)
        return self.scheduler

    def create_optimizer(
        self, model: torch.nn.Module, args: BaseConfig, recipe: Recipe, decayed: Collection[str] | None = None
    ) -> Optimizer:
        optimizer_class, options = recipe
        if self._rate_option and (rate := getattr(args, self._rate_option, None)) is not None:
            options = options | {"lr": rate}
        self.optimizer = build_optimizer(model, (optimizer_class, options), args.weight_decay, decayed)
        self._built_optimizer = self.optimizer
        return self.optimizer


def named_recipe(args: BaseConfig) -> Recipe:
    """What `optim` and `optim_args` ask for."""
    name = OptimizerNames(args.optim).value
    if any(word in name for word in ("8bit", "32bit", "bnb", "ademamix")):
        import_bitsandbytes()
    try:
        optimizer_class, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot use optim={name!r} with optim_args={args.optim_args!r}: {error}") from error
    for setting in filter(None, (args.optim_args or "").split(",")):
        if (key := setting.partition("=")[0].strip()) not in options:
            raise InputError(f"optim={name!r} would ignore {key} in optim_args. Use optimizer_cls_and_kwargs for it.")
    parallel = args.parallelism
    if parallel.shard or parallel.tensor > 1 or parallel.engine == "megatron":
        _require_shardable(optimizer_class)
    return optimizer_class, options


def _require_shardable(optimizer_class: type) -> None:
    if optimizer_class.__module__.partition(".")[0] in _NEVER_SHARDED:
        raise InputError(
            f"{optimizer_class.__name__} cannot step sharded weights. Use adamw_torch_fused, adamw_8bit or adafactor, "
            'or keep the model whole with fsdp="no_shard".'
        )


def decay_parameter_names(model: torch.nn.Module) -> list[str]:
    """All but biases and norms."""
    return list(transformers.Trainer.get_decay_parameter_names(None, model))


def build_optimizer(
    model: torch.nn.Module, recipe: Recipe, weight_decay: float, decayed: Collection[str] | None = None
) -> Optimizer:
    optimizer_class, options = recipe[0], dict(recipe[1])
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise InputError("optimizer_cls_and_kwargs needs a subclass of torch.optim.Optimizer and a dict of options.")
    decayed = set(decay_parameter_names(model) if decayed is None else decayed)
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [p for name, p in trainable.items() if name in decayed], "weight_decay": weight_decay},
        {"params": [p for name, p in trainable.items() if name not in decayed], "weight_decay": 0.0},
    ]
    if "weight_decay" in options and options["weight_decay"] != weight_decay and "params" not in options:
        warn_once(f"As in transformers, the config's weight_decay={weight_decay} overrides the optimizer's own.")
    try:
        optimizer = optimizer_class(options.pop("params", groups), **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot build {optimizer_class.__name__}: {error}") from error
    if options.get("optim_bits") == 8 and optimizer_class.__module__.startswith("bitsandbytes"):
        _keep_embedding_states_wide(model, optimizer)
    return optimizer


def _keep_embedding_states_wide(model: torch.nn.Module, optimizer: Any) -> None:
    """Embeddings are unstable with 8-bit moments, so transformers' Trainer exempts them too."""
    manager = import_module("bitsandbytes.optim").GlobalOptimManager.get_instance()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            manager.register_module_override(module, "weight", {"optim_bits": 32})
    optimizer.check_overrides()  # now, since a step on sharded weights shows it other tensors than the model's


def _check_optimizer(optimizer: Optimizer, model: torch.nn.Module) -> None:
    """Refuse an optimizer that would leave the model as it is, or needs to be told when training starts."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not any(id(parameter) in held for parameter in model.parameters() if parameter.requires_grad):
        raise InputError(
            "The optimizer holds none of the model's trainable parameters. Build it on trainer.model.parameters() "
            "and assign it to trainer.optimizer."
        )
    if any(map(is_spread, model.parameters())):  # a model that does not fit is sharded unasked
        _require_shardable(type(optimizer))
    if callable(getattr(optimizer, "eval", None)):
        raise InputError(f"{type(optimizer).__name__} keeps separate weights for evaluation. Use another optimizer.")


def is_greater_better(args: TrainingArguments) -> bool:
    if args.greater_is_better is not None:
        return bool(args.greater_is_better)
    return bool(args.metric_for_best_model) and not args.metric_for_best_model.endswith("loss")


def build_scheduler(optimizer: Optimizer, args: TrainingArguments, max_steps: int) -> LRScheduler:
    name = transformers.SchedulerType(args.lr_scheduler_type).value
    warmup_steps, options = args.get_warmup_steps(max_steps), args.lr_scheduler_kwargs
    if name == "constant" and warmup_steps:
        warn_once('warmup_steps has no effect on the "constant" schedule. Use "constant_with_warmup".')
    if name.startswith("constant") and options:
        raise InputError(f"lr_scheduler_type={name!r} takes no lr_scheduler_kwargs. Leave them out.")
    if name in ("reduce_lr_on_plateau", "greedy"):
        options = {"mode": "max" if is_greater_better(args) else "min"} | (options or {})
    try:
        return transformers.get_scheduler(name, optimizer, warmup_steps, max_steps, options)
    except (TypeError, ValueError) as error:
        raise InputError(f"lr_scheduler_kwargs do not suit lr_scheduler_type={name!r}: {error}") from error
