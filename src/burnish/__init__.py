"""Exact, fast post-training of language models, with TRL's interface.

Names are imported when first used, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.chat import Chat as Chat
    from burnish.chat.examples import apply_chat_template as apply_chat_template
    from burnish.chat.examples import maybe_apply_chat_template as maybe_apply_chat_template
    from burnish.errors import InputError as InputError
    from burnish.learner import Learner as Learner
    from burnish.objectives import Batch as Batch
    from burnish.objectives import Head as Head
    from burnish.objectives import Mean as Mean
    from burnish.objectives import Scores as Scores
    from burnish.sampling import Sampler as Sampler
    from burnish.sampling import SamplingParams as SamplingParams
    from burnish.sequence import Completion as Completion
    from burnish.sequence import Sequence as Sequence
    from burnish.trainers.dpo import DPOTrainer as DPOTrainer
    from burnish.trainers.dpo_config import DPOConfig as DPOConfig
    from burnish.trainers.grpo import GRPOTrainer as GRPOTrainer
    from burnish.trainers.grpo_config import GRPOConfig as GRPOConfig
    from burnish.trainers.sft import SFTTrainer as SFTTrainer
    from burnish.trainers.sft_config import SFTConfig as SFTConfig

    __version__: str

_HOMES = {
    "Batch": "objectives",
    "Chat": "chat",
    "Completion": "sequence",
    "DPOConfig": "trainers.dpo_config",
    "DPOTrainer": "trainers.dpo",
    "GRPOConfig": "trainers.grpo_config",
    "GRPOTrainer": "trainers.grpo",
    "Head": "objectives",
    "InputError": "errors",
    "Learner": "learner",
    "Mean": "objectives",
    "SFTConfig": "trainers.sft_config",
    "SFTTrainer": "trainers.sft",
    "Sampler": "sampling",
    "SamplingParams": "sampling",
    "Scores": "objectives",
    "Sequence": "sequence",
    "apply_chat_template": "chat.examples",
    "maybe_apply_chat_template": "chat.examples",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_HOMES, "__version__"])
