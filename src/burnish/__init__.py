"""Exact, fast post-training of language models, with TRL's interface.

Names are imported when first used, so that importing the package does not import torch. To export a name, add
it to the imports below: type checkers read them as they are, and `_HOMES` is made from their text.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.trl_helpers.paths import install_finder, submodule

if TYPE_CHECKING:
    from burnish.algorithms.base import Algorithm as Algorithm
    from burnish.algorithms.base import Step as Step
    from burnish.chat import Chat as Chat
    from burnish.cli.arguments import ModelConfig as ModelConfig
    from burnish.cli.arguments import ScriptArguments as ScriptArguments
    from burnish.cli.arguments import get_peft_config as get_peft_config
    from burnish.cli.arguments import get_quantization_config as get_quantization_config
    from burnish.cli.mixture import DatasetConfig as DatasetConfig
    from burnish.cli.mixture import DatasetMixtureConfig as DatasetMixtureConfig
    from burnish.cli.mixture import get_dataset as get_dataset
    from burnish.cli.parser import TrlParser as TrlParser
    from burnish.configs.async_grpo import AsyncGRPOConfig as AsyncGRPOConfig
    from burnish.configs.distillation import DistillationConfig as DistillationConfig
    from burnish.configs.distillation import GKDConfig as GKDConfig
    from burnish.configs.grpo import DPPOConfig as DPPOConfig
    from burnish.configs.grpo import GFPOConfig as GFPOConfig
    from burnish.configs.grpo import GRPOConfig as GRPOConfig
    from burnish.configs.grpo import GRPOWithReplayBufferConfig as GRPOWithReplayBufferConfig
    from burnish.configs.grpo import RLOOConfig as RLOOConfig
    from burnish.configs.ppo import PPOConfig as PPOConfig
    from burnish.configs.preference import CPOConfig as CPOConfig
    from burnish.configs.preference import DPOConfig as DPOConfig
    from burnish.configs.preference import KTOConfig as KTOConfig
    from burnish.configs.preference import OnlineDPOConfig as OnlineDPOConfig
    from burnish.configs.preference import ORPOConfig as ORPOConfig
    from burnish.configs.preference import RewardConfig as RewardConfig
    from burnish.configs.self_distillation import SDFTConfig as SDFTConfig
    from burnish.configs.self_distillation import SDPOConfig as SDPOConfig
    from burnish.configs.self_distillation import SSDConfig as SSDConfig
    from burnish.configs.sft import SFTConfig as SFTConfig
    from burnish.distributed.mesh import Parallel as Parallel
    from burnish.errors import InputError as InputError
    from burnish.learner import Learner as Learner
    from burnish.objectives import Batch as Batch
    from burnish.objectives import Head as Head
    from burnish.objectives import Mean as Mean
    from burnish.objectives import Scores as Scores
    from burnish.rollouts.environments import responder as responder
    from burnish.sampling import Sampler as Sampler
    from burnish.sampling import SamplingParams as SamplingParams
    from burnish.sampling import VLLMSampler as VLLMSampler
    from burnish.sampling.params import StopStrings as StopStrings
    from burnish.sequence import Completion as Completion
    from burnish.sequence import Sequence as Sequence
    from burnish.sequence import Teacher as Teacher
    from burnish.trainers.distillation import DistillationTrainer as DistillationTrainer
    from burnish.trainers.distillation import GKDTrainer as GKDTrainer
    from burnish.trainers.grpo import AsyncGRPOTrainer as AsyncGRPOTrainer
    from burnish.trainers.grpo import DPPOTrainer as DPPOTrainer
    from burnish.trainers.grpo import GFPOTrainer as GFPOTrainer
    from burnish.trainers.grpo import GRPOTrainer as GRPOTrainer
    from burnish.trainers.grpo import GRPOWithReplayBufferTrainer as GRPOWithReplayBufferTrainer
    from burnish.trainers.grpo import RLOOTrainer as RLOOTrainer
    from burnish.trainers.method import Method as Method
    from burnish.trainers.method import Models as Models
    from burnish.trainers.online_dpo import OnlineDPOTrainer as OnlineDPOTrainer
    from burnish.trainers.ppo import PPOTrainer as PPOTrainer
    from burnish.trainers.preference import CPOTrainer as CPOTrainer
    from burnish.trainers.preference import DPOTrainer as DPOTrainer
    from burnish.trainers.preference import KTOTrainer as KTOTrainer
    from burnish.trainers.preference import ORPOTrainer as ORPOTrainer
    from burnish.trainers.reward import RewardTrainer as RewardTrainer
    from burnish.trainers.self_distillation import SDFTTrainer as SDFTTrainer
    from burnish.trainers.self_distillation import SDPOTrainer as SDPOTrainer
    from burnish.trainers.self_distillation import SSDTrainer as SSDTrainer
    from burnish.trainers.sft import SFTTrainer as SFTTrainer
    from burnish.trainers.trainer import Trainer as Trainer
    from burnish.trl_helpers.bema import BEMACallback as BEMACallback
    from burnish.trl_helpers.callbacks import RichProgressCallback as RichProgressCallback
    from burnish.trl_helpers.callbacks import SyncRefModelCallback as SyncRefModelCallback
    from burnish.trl_helpers.datasets import maybe_unpair_preference_dataset as maybe_unpair_preference_dataset
    from burnish.trl_helpers.datasets import pack_dataset as pack_dataset
    from burnish.trl_helpers.datasets import unpair_preference_dataset as unpair_preference_dataset
    from burnish.trl_helpers.log_completions import LogCompletionsCallback as LogCompletionsCallback
    from burnish.trl_helpers.models import clone_chat_template as clone_chat_template
    from burnish.trl_helpers.models import create_reference_model as create_reference_model
    from burnish.trl_helpers.rows import extract_prompt as extract_prompt
    from burnish.trl_helpers.rows import is_conversational as is_conversational
    from burnish.trl_helpers.rows import is_conversational_from_value as is_conversational_from_value
    from burnish.trl_helpers.rows import maybe_convert_to_chatml as maybe_convert_to_chatml
    from burnish.trl_helpers.rows import maybe_extract_prompt as maybe_extract_prompt
    from burnish.trl_helpers.rows import prepare_multimodal_messages as prepare_multimodal_messages
    from burnish.trl_helpers.templates import add_response_schema as add_response_schema
    from burnish.trl_helpers.templates import apply_chat_template as apply_chat_template
    from burnish.trl_helpers.templates import get_training_chat_template as get_training_chat_template
    from burnish.trl_helpers.templates import maybe_apply_chat_template as maybe_apply_chat_template
    from burnish.trl_helpers.templates import supports_tool_calling as supports_tool_calling
    from burnish.trl_helpers.verbosity import init_zero_verbose as init_zero_verbose

    __version__: str

_HOMES = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
install_finder()

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("burnish.runtime").VERSION
        return getattr(import_module(_HOMES[name]), name) if name in _HOMES else submodule(__name__, name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_HOMES, "__version__"])
