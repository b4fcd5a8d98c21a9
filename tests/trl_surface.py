"""What TRL shows of each method, as plain data, and how burnish's classes are held to it."""

import dataclasses
import inspect
from importlib import import_module

import pytest

import burnish
from burnish.trainers.unserved import trl_methods

# Each method's module under `trl`, in the installed release or else in an older one.
CURRENT = dict.fromkeys(["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "AsyncGRPO", "Distillation"], "") | {
    "CPO": ".experimental.cpo",
    "GKD": ".experimental.gkd",
    "OnlineDPO": ".experimental.online_dpo",
    "ORPO": ".experimental.orpo",
    "SDFT": ".experimental.sdft",
    "SDPO": ".experimental.sdpo",
}
REMOVED = {
    "DPPO": (".experimental.dppo", "1.8.0"),
    "GFPO": (".experimental.gfpo", "1.7.1"),
    "GRPOWithReplayBuffer": (".experimental.grpo_with_replay_buffer", "1.12.0"),
    "PPO": (".experimental.ppo", "1.12.0"),
    "SSD": (".experimental.ssd", "1.15.0"),
}
PATHS = CURRENT | {method: path for method, (path, _) in REMOVED.items()}


def defaults(config_class):
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(config_class)
    }


def differing(ours, theirs):
    """Those of TRL's fields that burnish lacks, or gives another default."""
    return {name for name, default in theirs.items() if name not in ours or ours[name] != default}


def signature(function):
    return [(p.name, p.default, p.kind) for p in as_in_trl(inspect.signature(function).parameters.values())]


def as_in_trl(parameters):
    """Of `inspect.Parameter`s, all but the keyword-only ones that burnish adds for episodes and evaluation."""
    added = ("tools", "rollout_func", "environment_factory", "eval_dataset")
    return [p for p in parameters if not (p.kind is p.KEYWORD_ONLY and p.name in added)]


def surface(method, library="trl"):
    module = import_module(library + PATHS[method])
    config, trainer = (getattr(module, method + kind) for kind in ("Config", "Trainer"))
    own = {name for cls in trainer.__mro__ if cls.__module__.startswith(library) for name in vars(cls)}
    return {
        "defaults": defaults(config),
        "signature": signature(trainer.__init__),
        "methods": {name for name in own if inspect.isfunction(getattr(trainer, name, None)) and name[:2] != "__"},
    }


def assert_overrides_are_refused(method, names):
    """Each of TRL's methods is either one that burnish has too, or one that a subclass may not override."""
    trainer = getattr(burnish, f"{method}Trainer")
    names = names - {"_send_telemetry"}  # an override can only mean to send none, and burnish sends none
    assert names <= trl_methods(trainer)
    served = {"train", "evaluate", "save_model", "push_to_hub", "create_model_card", "log", "predict"}
    served |= {"create_optimizer", *(["compute_loss"] if method == "SFT" else [])}
    assert {name for name in names if hasattr(trainer, name)} <= served
    parameters = inspect.signature(trainer).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    for name in sorted(name for name in names if not hasattr(trainer, name)):
        with pytest.raises(burnish.InputError, match=f"Mine overrides {name},"):
            type("Mine", (trainer,), {name: print})(**dict.fromkeys(required) | {"model": "some/model"})
