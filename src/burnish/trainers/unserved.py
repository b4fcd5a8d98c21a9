"""Ways of steering TRL's trainers that do not reach burnish's, refused by name so that none is ignored.

A trainer class serves one of TRL's attributes by defining it, as a property with a setter or as a plain value. It
serves an override of one of TRL's methods by calling that method, and listing it in `_overridable`.
"""

from inspect import signature
from typing import Any

import transformers

from burnish.configs.base import ReferenceOptions
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

_OWN_LOSS = "Only SFTTrainer serves it. Write the loss as a burnish.Method, or as a loop on burnish.Learner."
_OWN_TRAINING = "Write a change to the training as a burnish.Method or on burnish.Learner, or as a TrainerCallback."
_REMEDIES = {
    "data_collator": "Only SFTTrainer serves it, since other trainers pad no batches. Prepare the rows beforehand.",
    "compute_loss": _OWN_LOSS,
    "compute_loss_func": _OWN_LOSS,
    "hyperparameter_search": "Build one trainer for each trial.",
    "trial": "Build one trainer for each trial.",
}
_REMEDIES |= dict.fromkeys(
    ["get_eval_dataloader", "get_test_dataloader", "get_train_dataloader"],
    "Training reads no dataloader. Prepare the rows beforehand, and see their tokens with `burnish inspect`.",
)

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
_REFERENCE_FREE = """_shift_right build_tokenized_answer concatenated_forward concatenated_inputs generate_from_model
    get_batch_logps get_batch_loss_metrics store_metrics tokenize_row"""
# Kept apart, so that a subclass of another trainer is free to use these names.
_OWN_METHODS = {
    "DPOTrainer": "_precompute_ref_logps compute_ref_log_probs",
    "KTOTrainer": "_compute_kl_logps _precompute_ref_logps compute_ref_log_probs",
    "ORPOTrainer": f"{_REFERENCE_FREE} odds_ratio_loss",
    "CPOTrainer": f"{_REFERENCE_FREE} cpo_loss",
    "AsyncGRPOTrainer": """_init_lora_sync _log_step_metrics _streaming_iter _sync_weight _sync_weight_lora
        _sync_weight_merged loop_cls""",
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


# The attributes that TRL's trainers read as they train, beside their methods.
_ATTRIBUTES = """aux_loss_coef aux_loss_enabled calculate_KL chat_template compute_loss_func current_flos data_collator
    gather_function label_smoother loss_is_scaled_for_ga loss_types maybe_activation_offload_context
    place_model_on_device precompute_ref_logps"""
# Those that tell of features which burnish never uses, so that their values are known.
_CONSTANTS: dict[str, Any] = {"model_accepts_loss_kwargs": True}
_CONSTANTS |= dict.fromkeys(["deepspeed", "hp_name", "hp_search_backend", "model_init"])
_CONSTANTS |= dict.fromkeys(["is_deepspeed_enabled", "is_distributed_loading_by_transformers"], False)
_CONSTANTS |= dict.fromkeys(["is_fsdp_xla_enabled", "is_fsdp_xla_v1_enabled", "is_fsdp_xla_v2_enabled"], False)
_CONSTANTS |= {"is_model_parallel": False}
# Programs set these to get an evaluation loss, which burnish always gives.
_NEEDLESS = {"can_return_loss": True, "label_names": ("labels",)}
# Those that only some read: if they sample, if their constructor takes one of that name, or if their config has one.
_OF_SAMPLING = """continuous_batching_config environment_factories environments eos_token_ids epsilon_low
    generation_config num_generations ref_model rollout_queue rollout_worker teacher_context_builder teacher_models
    vllm_generation weight_transfer"""
_OF_THE_CONSTRUCTOR = """group_filter_func processing_class ref_model reward_model reward_processing_classes
    rollout_func teacher_model tools value_model"""
_OF_THE_CONFIG = """alpha beta chat_template_kwargs completion_only_loss cpo_alpha desirable_weight entropy_coef
    epsilon_high f_alpha_divergence_coef f_divergence_type generate_during_eval generate_from_teacher generation_kwargs
    importance_sampling_level is_encoder_decoder label_smoothing ld_alpha lmbda log_completions log_multimodal
    log_unique_prompts loss_type loss_weights mask_truncated_completions max_completion_length max_length
    max_prompt_length max_tool_calling_iterations min_p multi_objective_aggregation neftune_noise_alpha
    normalize_advantages num_completions_to_print num_generations num_generations_eval num_iterations
    num_loss_tokens_to_skip off_policy_mask_threshold pad_to_multiple_of padding_free padding_value repetition_penalty
    reward_clip_range reward_weights router_aux_loss_coef scale_rewards seq_kd shuffle_dataset simpo_gamma temperature
    top_entropy_quantile top_k top_p undesirable_weight use_adaptive_entropy use_teacher_server
    use_transformers_continuous_batching use_vllm use_weighting vllm_gpu_memory_utilization
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_mode vllm_tensor_parallel_size"""
# Of those, the ones that TRL's attribute holds in another form than the option, or with its default filled in.
_RESOLVED = """chat_template_kwargs completion_only_loss epsilon_high generation_kwargs is_encoder_decoder loss_weights
    max_length max_tool_calling_iterations num_generations_eval pad_to_multiple_of padding_value reward_weights
    router_aux_loss_coef"""
# The methods that every trainer calls wherever TRL's does, or that neither calls.
OVERRIDABLE = """add_callback create_model_card create_optimizer create_optimizer_and_scheduler create_scheduler end
    evaluate get_decay_parameter_names get_learning_rates get_num_trainable_parameters get_optimizer_cls_and_kwargs
    get_optimizer_group is_local_process_zero is_world_process_zero log log_metrics metrics_format pop_callback predict
    push_to_hub remove_callback save_metrics save_model save_state train"""
READ_AS_A_RUN_BEGINS = "args data_collator lr_scheduler model model_wrapped optimizer reward_funcs train_dataset"
_OF_THE_LOSS = ("compute_loss", "compute_loss_func", "loss_is_scaled_for_ga", "model_accepts_loss_kwargs")
# The options that are read once, as the models, the tokenizer and the trackers are set up.
_READ_BY_THE_CONSTRUCTOR = """activation_checkpointing activation_offloading bf16 chat_template_kwargs
    chat_template_path disable_dropout deepspeed eos_token fp16 fsdp fsdp_config gradient_checkpointing layout
    learner_backend micro_batch_tokens model_init_kwargs optimizer_offloading pipeline_parallel_size report_to
    router_aux_loss_coef tensor_parallel_size torch_compile use_cpu"""


class MemberError(InputError, AttributeError):
    """A member of TRL's trainer was read that burnish's lacks, or assigned where burnish would not read it."""


def refuse_arguments(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not (value is None or value is False or (isinstance(value, list | tuple) and not value)):
            raise InputError(f"{name} is not supported. {_REMEDIES[name]}")


def refuse_overrides(trainer_class: type, overridable: frozenset[str]) -> None:
    """Refuse a subclass with a method that TRL would call and burnish never will."""
    ours = _our_base(trainer_class)
    for name in sorted(trl_methods(ours) - overridable):
        if getattr(trainer_class, name, None) is not getattr(ours, name, None):
            remedy = _REMEDIES.get(name, _OWN_TRAINING)
            raise InputError(f"{trainer_class.__name__} overrides {name}, which this trainer never calls. {remedy}")


def read(trainer_class: type, args: Any, name: str) -> Any:
    """Answer for an attribute that the trainer does not define: with an option or a constant, or with the remedy."""
    ours = _our_base(trainer_class)
    if name in _CONSTANTS | _NEEDLESS:
        return (_CONSTANTS | _NEEDLESS)[name]
    if name in _OF_THE_CONFIG.split() and hasattr(args, name):
        if name not in _RESOLVED.split():
            return getattr(args, name)
        remedy = f"Read trainer.args.{name}."
    elif name in trl_methods(ours):
        remedy = _REMEDIES.get(name, _OWN_TRAINING)
    elif name in _OF_THE_CONSTRUCTOR.split() and _takes(ours, name):
        remedy = "Keep what you gave to the constructor."
    elif _is_attribute(ours, name):
        remedy = _REMEDIES.get(name, "Read the options in trainer.args, or the run's progress in trainer.state.")
    else:
        raise AttributeError(f"{trainer_class.__name__!r} object has no attribute {name!r}")
    raise MemberError(f"trainer.{name} is not served. {remedy}")


def has_reference(trainer_class: type, args: Any) -> bool:
    """Whether TRL's trainer has a `ref_model`. On any other, a program may keep its own under that name."""
    return _takes(_our_base(trainer_class), "ref_model") or isinstance(args, ReferenceOptions)


def refuse_assignment(
    trainer_class: type, overridable: frozenset[str], args: Any, name: str, value: Any, *, during_run: bool
) -> None:
    """Refuse an assignment to a built trainer that TRL would act on and burnish would ignore."""
    ours = _our_base(trainer_class)
    if during_run and name in (*READ_AS_A_RUN_BEGINS.split(), *_OF_THE_LOSS) and hasattr(ours, name):
        remedy = "A run reads it as it begins. Assign it between two calls of train()."
    elif name in overridable or _is_assignable(ours, name) or (name in _CONSTANTS and value is _CONSTANTS[name]):
        remedy = ""
    elif name in trl_methods(ours):
        remedy = _REMEDIES.get(name, f"burnish never calls it. {_OWN_TRAINING}")
    elif name in _REMEDIES.keys() & _ATTRIBUTES.split():
        remedy = "" if value is None else _REMEDIES[name]
    elif name in _OF_THE_CONFIG.split() and hasattr(args, name):
        remedy = "" if value is getattr(args, name) else f"Set {name} in the config of a new trainer."
    elif name in _OF_THE_CONSTRUCTOR.split() and _takes(ours, name):
        remedy = "Give it to a new trainer."
    elif _is_attribute(ours, name) or name in _CONSTANTS or isinstance(getattr(ours, name, None), property):
        remedy = "burnish does not read it. Use the config, the trainer's arguments or a TrainerCallback."
    else:
        remedy = ""
    if remedy:
        raise MemberError(f"trainer.{name} cannot be assigned. {remedy}")


def warn_of_late_options(built_with: Any, args: Any) -> None:
    """Warn of each option that has changed since the trainer was built, and that only the constructor reads."""
    for name in _READ_BY_THE_CONSTRUCTOR.split():
        if getattr(args, name, None) != getattr(built_with, name, None):
            warn_once(f"{name} was changed after the trainer was built, which has no effect. Build a new trainer.")


def trl_methods(trainer_class: type) -> set[str]:
    """The names of the methods that TRL's trainer of the same name has."""
    inherited = {name for name, value in vars(transformers.Trainer).items() if callable(value) and "__" not in name}
    return inherited | _TRL_METHODS | set(_OWN_METHODS.get(trainer_class.__name__, "").split())


def _is_assignable(ours: Any, name: str) -> bool:
    if not hasattr(ours, name):
        return False
    if isinstance(member := getattr(ours, name), property):
        return member.fset is not None
    return not callable(member)


def _is_attribute(ours: Any, name: str) -> bool:
    return name in _ATTRIBUTES.split() or (name in _OF_SAMPLING.split() and _takes(ours, "rollout_func"))


def _our_base(trainer_class: type) -> Any:
    return next(cls for cls in trainer_class.__mro__ if cls.__module__.startswith("burnish."))


def _takes(trainer_class: type, argument: str) -> bool:
    """Whether its constructor, or one that it passes its arguments on to, has this parameter."""
    return any(
        argument in signature(cls).parameters
        for cls in trainer_class.__mro__
        if "__init__" in vars(cls) and cls is not object
    )
