"""Optimizers and schedules, built by transformers' own factories so that their names mean what they mean there."""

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
from burnish.model.hub_kernels import import_bitsandbytes
from burnish.model.parallel.shards import is_spread
from burnish.runtime.logs import warn_once

Recipe = tuple[Any, dict[str, Any]]  # an optimizer's class, and its keyword arguments
# These libraries' optimizers need whole tensors, and count their steps or keep their state by group.
_NEVER_SHARDED = ("optimi", "grokadamw")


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


def build_optimizer(model: torch.nn.Module, recipe: Recipe, weight_decay: float) -> Optimizer:
    optimizer_class, options = recipe[0], dict(recipe[1])
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise InputError("optimizer_cls_and_kwargs needs a subclass of torch.optim.Optimizer and a dict of options.")
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))  # all but biases and norms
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


def check_optimizer(optimizer: Optimizer, model: torch.nn.Module) -> None:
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


def check_scheduler(scheduler: LRScheduler, optimizer: Optimizer) -> None:
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise InputError("The scheduler belongs to another optimizer. Give both: optimizers=(optimizer, scheduler).")


def _is_greater_better(args: TrainingArguments) -> bool:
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
        options = {"mode": "max" if _is_greater_better(args) else "min"} | (options or {})
    try:
        return transformers.get_scheduler(name, optimizer, warmup_steps, max_steps, options)
    except (TypeError, ValueError) as error:
        raise InputError(f"lr_scheduler_kwargs do not suit lr_scheduler_type={name!r}: {error}") from error
