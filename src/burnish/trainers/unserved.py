"""Ways of steering TRL's trainers that do not reach burnish's, refused by name so that none is ignored."""

from collections.abc import Mapping
from typing import Any

import transformers

from burnish.errors import InputError
from burnish.trainers.training_arguments import NO_EVALUATION, NO_RESUME

_OWN_LOSS = "Write the method as a loss on burnish.Learner."
_OWN_ROLLOUTS = "Write the rollouts on burnish.Chat, burnish.Sampler and burnish.Learner."
_REMEDIES = {
    "data_collator": "burnish builds its own batches. Prepare the rows beforehand, or give formatting_func.",
    "compute_loss_func": _OWN_LOSS,
    "compute_metrics": NO_EVALUATION,
    "preprocess_logits_for_metrics": NO_EVALUATION,
    "ignore_keys_for_eval": NO_EVALUATION,
    "quantization_config": "Leave it out; peft_config alone already saves most of the memory that training adds.",
    "reward_processing_classes": "Leave it out, and call the reward model inside a reward function.",
    "tools": _OWN_ROLLOUTS,
    "rollout_func": _OWN_ROLLOUTS,
    "environment_factory": _OWN_ROLLOUTS,
    "resume_from_checkpoint": NO_RESUME,
    "trial": "Build one trainer for each trial.",
}

# What TRL's trainers add to the methods of transformers' Trainer.
_TRL_METHODS = {
    "_calculate_rewards",
    "_compute_loss",
    "_generate",
    "_generate_and_score_completions",
    "_generate_single_turn",
    "_get_per_token_logps_and_entropies",
    "_get_tool_suffix_ids",
    "_log_completion_extra",
    "_log_metric",
    "_prepare_dataset",
    "_reject_skip_prepare_without_labels",
    "_tokenize_prompts",
    "_tool_call_loop",
    "get_gamma_weights",
    "get_high_entropy_mask",
    "get_off_policy_mask",
}


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if not (value is None or value is False or (isinstance(value, list | tuple) and not value)):
            raise InputError(f"{name} is not supported. {_REMEDIES[name]}")


def refuse_overrides(trainer_class: type, base: type) -> None:
    """Refuse a subclass with a method that TRL would call and `base` never will."""
    methods = _TRL_METHODS | {name for name, value in vars(transformers.Trainer).items() if callable(value)}
    for name in sorted(methods):
        if hasattr(trainer_class, name) and not hasattr(base, name):
            raise InputError(
                f"{trainer_class.__name__} overrides {name}, which burnish never calls. Write a change to the "
                "training as a loss on burnish.Learner, and logging as a TrainerCallback."
            )
