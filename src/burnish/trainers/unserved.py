"""Ways of steering TRL's trainers that do not reach burnish's, refused by name so that none is ignored."""

from collections.abc import Mapping
from typing import Any

import transformers

from burnish.errors import InputError

_OWN_LOSS = "Write the method as a loss on burnish.Learner."
_REMEDIES = {
    "data_collator": "burnish builds its own batches. Prepare the rows beforehand, or give formatting_func.",
    "compute_loss_func": _OWN_LOSS,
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
_SELF_DISTILLATION = """_compute_rollout_logps _compute_self_distillation_loss _compute_server_distillation_loss
    _compute_teacher_student_logits _dispatch_self_distillation_callback _forward_logits _generate_transformers
    _generate_vllm _get_completion_ids_list _get_teacher_context_for_self_distillation
    _get_teacher_token_logprobs_from_server _log_self_distillation_metric _prepare_training_batch
    _record_completion_metrics _setup_teacher_model _use_peft_ema_teacher_adapter sample_rollouts"""
_OLDER_GRPO = "_get_last_hidden_state compute_liger_loss"
# Kept apart, so that a subclass of another trainer is free to use these names.
_OWN_METHODS = {
    "DPOTrainer": "_precompute_ref_logps compute_ref_log_probs",
    "KTOTrainer": "_compute_kl_logps _precompute_ref_logps compute_ref_log_probs",
    "OnlineDPOTrainer": """_calculate_rewards_from_functions _enable_gradient_checkpointing _fix_param_name_to_vllm
        _forward _generate_vllm _generate_vllm_colocate _generate_vllm_server _move_model_to_vllm
        _move_model_to_vllm_inner _sync_fsdp1_params_to_vllm _sync_fsdp2_params_to_vllm tokenize_row""",
    "DPPOTrainer": f"{_OLDER_GRPO} _compute_divergence_mask _get_per_token_logps_with_topk",
    "GFPOTrainer": _OLDER_GRPO,
    "GRPOWithReplayBufferTrainer": f"""{_OLDER_GRPO} sample_from_replay_buffer slice_group_data update_replay_buffer
        update_with_replay_buffer""",
    "PPOTrainer": "generate_completions null_ref_context",
    "SSDTrainer": """_apply_prompt_template _build_buffered_batch _generate_completion_ids
        _generate_completion_ids_transformers _generate_completion_ids_vllm""",
    "DistillationTrainer": "_get_last_hidden_state",
    "GKDTrainer": "_maybe_generate generalized_jsd_loss generate_on_policy_outputs",
    "SDFTTrainer": _SELF_DISTILLATION,
    "SDPOTrainer": f"""{_SELF_DISTILLATION} _compute_policy_loss _record_reward_diagnostics
        _tokenize_prompts_untruncated _warn_on_degenerate_diagnostics _warn_on_inactive_self_distillation""",
}


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if not (value is None or value is False or (isinstance(value, list | tuple) and not value)):
            raise InputError(f"{name} is not supported. {_REMEDIES[name]}")


def refuse_overrides(trainer_class: type) -> None:
    """Refuse a subclass with a method that TRL would call and burnish never will."""
    ours = next(cls for cls in trainer_class.__mro__ if cls.__module__.startswith("burnish."))
    for name in sorted(trl_methods(ours)):
        if hasattr(trainer_class, name) and not hasattr(ours, name):
            raise InputError(
                f"{trainer_class.__name__} overrides {name}, which burnish never calls. Write a change to the "
                "training as a loss on burnish.Learner, and logging as a TrainerCallback."
            )


def trl_methods(trainer_class: type) -> set[str]:
    """The names of the methods that TRL's trainer of the same name has."""
    inherited = {name for name, value in vars(transformers.Trainer).items() if callable(value)}
    return inherited | _TRL_METHODS | set(_OWN_METHODS.get(trainer_class.__name__, "").split())
