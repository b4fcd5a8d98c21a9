"""Serves TRL's import paths under `burnish`, from one table, and says what to do about a name that is not served.

`from module import name` hides the message of an `AttributeError`, and any other error would break `hasattr`. But
where the module is a package, Python goes on to look for a submodule of that name, and shows that search's error. So
each path is a package, and the finder here raises the remedy.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from burnish.trl_helpers.remedies import INTERNAL, REMEDIES

_STABLE = {
    "async_grpo": "AsyncGRPO",
    "distillation": "Distillation",
    "dpo": "DPO",
    "grpo": "GRPO",
    "kto": "KTO",
    "reward": "Reward",
    "rloo": "RLOO",
    "sft": "SFT",
}
_EXPERIMENTAL = {
    "async_grpo": "AsyncGRPO",
    "cpo": "CPO",
    "distillation": "Distillation",
    "dppo": "DPPO",
    "gfpo": "GFPO",
    "gkd": "GKD",
    "grpo_with_replay_buffer": "GRPOWithReplayBuffer",
    "kto": "KTO",
    "online_dpo": "OnlineDPO",
    "orpo": "ORPO",
    "ppo": "PPO",
    "sdft": "SDFT",
    "sdpo": "SDPO",
    "ssd": "SSD",
}
_CALLBACKS = "BEMACallback LogCompletionsCallback RichProgressCallback SyncRefModelCallback"
_SCRIPTS = "DatasetMixtureConfig ScriptArguments TrlParser get_dataset init_zero_verbose"
_MODEL_SETUP = "disable_dropout_in_model get_peft_config get_quantization_config"
_TRAINERS = " ".join(f"{name}Config {name}Trainer" for name in _STABLE.values())

# The names at each of TRL's paths.
_TABLE = {
    "chat_template_utils": """add_response_schema clone_chat_template get_training_chat_template
        is_chat_template_prefix_preserving parse_response supports_tool_calling""",
    "data_utils": """apply_chat_template extract_prompt is_conversational is_conversational_from_value
        maybe_apply_chat_template maybe_convert_to_chatml maybe_extract_prompt maybe_unpair_preference_dataset
        pack_dataset prepare_multimodal_messages unpair_preference_dataset""",
    **{f"experimental.{path}": f"{name}Config {name}Trainer" for path, name in _EXPERIMENTAL.items()},
    "experimental.utils": "create_reference_model",
    "models": "create_reference_model",
    "models.utils": "create_reference_model",
    "rewards.accuracy_rewards": "accuracy_reward get_cosine_scaled_reward reasoning_accuracy_reward",
    "rewards.format_rewards": "think_format_reward",
    "rewards.other_rewards": "get_repetition_penalty_reward get_soft_overlong_punishment",
    "scripts": _SCRIPTS,
    "scripts.utils": f"DatasetConfig {_SCRIPTS}",
    "trainer": f"ModelConfig {_TRAINERS} {_CALLBACKS} {_MODEL_SETUP}",
    **{f"trainer.{path}_config": f"{name}Config" for path, name in _STABLE.items()},
    **{f"trainer.{path}_trainer": f"{name}Trainer" for path, name in _STABLE.items()},
    "trainer.sft_trainer": "DataCollatorForLanguageModeling SFTTrainer",
    "trainer.callbacks": _CALLBACKS,
    "trainer.model_config": "ModelConfig",
    "trainer.utils": f"entropy_from_logits pad selective_log_softmax {_MODEL_SETUP}",
}
PATHS = {f"burnish.{path}": names.split() for path, names in _TABLE.items()}

# Where those names are that `burnish` itself does not export.
_ELSEWHERE = {
    "burnish.data.collators": "DataCollatorForLanguageModeling",
    "burnish.rewards": " ".join(names for path, names in _TABLE.items() if path.startswith("rewards.")),
    "burnish.trl_helpers.models": "disable_dropout_in_model",
    "burnish.trl_helpers.templates": "is_chat_template_prefix_preserving parse_response",
    "burnish.trl_helpers.tensors": "entropy_from_logits pad selective_log_softmax",
}
_HOMES = {name: "burnish" for names in PATHS.values() for name in names} | {
    name: home for home, names in _ELSEWHERE.items() for name in names.split()
}


def install_finder() -> None:
    """Put the finder last, so that it is asked only about what is not a file."""
    sys.meta_path.append(_PathFinder())


def submodule(parent: str, name: str) -> ModuleType:
    """Return TRL's path of this name, as an attribute of its parent, or raise the `AttributeError`."""
    if f"{parent}.{name}" in PATHS:
        return import_module(f"{parent}.{name}")
    remedy = _remedy(parent, name)
    raise AttributeError(f"module {parent!r} has no attribute {name!r}" + (f". {remedy}" if remedy else ""))


class _PathFinder:
    """A finder and loader, in the sense of `importlib`."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname in PATHS:
            return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]
        parent, _, name = fullname.rpartition(".")
        if remedy := _remedy(parent, name):
            raise ImportError(f"{parent} has no {name}. {remedy}", name=fullname)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        vars(module).update(
            __all__=PATHS[path],
            __getattr__=partial(_attribute, path),
            __dir__=lambda: sorted({*vars(module), *PATHS[path]}),
        )


def _attribute(path: str, name: str) -> Any:
    """Any of the table's names is found at any path, since TRL's modules also hold what they import."""
    return getattr(import_module(_HOMES[name]), name) if name in _HOMES else submodule(path, name)


def _remedy(parent: str, name: str) -> str | None:
    if parent in PATHS and not name.startswith("__"):
        return REMEDIES.get(name, INTERNAL)
    return REMEDIES.get(name) if parent in ("burnish", "burnish.experimental") else None
