"""What becomes of each option that the configs inherit from transformers' `TrainingArguments`."""

from transformers.training_args import OptimizerNames

from burnish.configs.options import (
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Values,
    at_least,
    honoured,
    integer,
    number,
    one_of,
    refused,
    without_effect,
)
from burnish.configs.parallel import PARALLEL

_INCLUDED = Values(
    lambda value: isinstance(value, list | tuple) and all(name in ("inputs", "loss") for name in value),
    'a list of "inputs", "loss" or both',
)

EVALUATION = (
    honoured("eval_strategy", one_of("no", "steps", "epoch"))
    | honoured("eval_steps eval_delay", NON_NEGATIVE.or_none())
    | honoured("eval_on_start prediction_loss_only batch_eval_metrics eval_do_concat_batches", SWITCH)
    | honoured("per_device_eval_batch_size", at_least(1))
    | honoured("include_for_metrics", _INCLUDED.or_none())
    | refused("do_predict", "Leave it out, and give the test rows to evaluate().")
    | without_effect("do_eval eval_use_gather_object eval_accumulation_steps")
    | without_effect("bf16_full_eval fp16_full_eval", "Evaluation has the precision of training.")
)
_NAME = Values(lambda value: isinstance(value, str) and bool(value.strip()), "a name").or_none()

HUB = (
    honoured("push_to_hub hub_always_push hub_private_repo", SWITCH)
    | honoured("hub_model_id hub_revision", _NAME)
    | honoured("hub_strategy", one_of("end", "every_save", "checkpoint", "all_checkpoints"))
    | honoured("hub_token")  # with no values, since a complaint would quote it
)
SAVING = (
    honoured("output_dir", Values(lambda value: value != "", "the name of a folder"))
    | honoured("save_steps", NON_NEGATIVE)
    | honoured("save_total_limit", at_least(0).or_none())
    | honoured("save_strategy", one_of("no", "steps", "epoch", "best"))
    | honoured("save_only_model load_best_model_at_end restore_callback_states_from_checkpoint", SWITCH)
    | honoured("greater_is_better", SWITCH)
    | honoured("metric_for_best_model", Values(lambda value: isinstance(value, str), "a metric's name").or_none())
    | honoured("resume_from_checkpoint")
    # SIGTERM always saves, and a resumed run always goes straight to its place in the data.
    | without_effect("enable_jit_checkpoint ignore_data_skip save_on_each_node")
)
# These step inside the backward pass, are set up module by module, swap weights to evaluate, or drive other hardware.
_NEEDS_HOOKS = ("galore", "apollo", "lomo", "schedule_free", "xla", "npu")
_OPTIMIZERS = [name.value for name in OptimizerNames if not any(mark in name.value for mark in _NEEDS_HOOKS)]
_SEED = integer(lambda value: 0 <= value < 2**32, "a whole number from 0 to 2**32 - 1")

_STEPS = (
    honoured("per_device_train_batch_size gradient_accumulation_steps", at_least(1))
    | honoured("num_train_epochs", NON_NEGATIVE)
    | honoured("max_steps", integer(lambda value: value != 0, "a whole number above 0, or -1 to count epochs"))
    | honoured("seed", _SEED)
    | honoured("data_seed", _SEED.or_none())
    | honoured("dataloader_drop_last full_determinism", SWITCH)
    | refused(
        "train_sampling_strategy",
        'Use "random" or "sequential"; burnish needs no help to batch rows of unequal length.',
        unless=lambda value: value in ("random", "sequential"),
    )
    | refused("auto_find_batch_size", "Memory follows micro_batch_tokens, not the batch size. Leave it out.")
    | refused("label_smoothing_factor neftune_noise_alpha", "Leave it out.")
    | without_effect(
        """dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names length_column_name
        do_train"""
    )
)

_OPTIMIZER = (
    honoured("learning_rate weight_decay warmup_steps", NON_NEGATIVE)
    | honoured("max_grad_norm", NON_NEGATIVE.or_none())
    | honoured("adam_beta1 adam_beta2", number(lambda value: 0 <= value < 1, "at least 0 and below 1"))
    | honoured("adam_epsilon", POSITIVE)
    | honoured("optim_args lr_scheduler_type lr_scheduler_kwargs")
    | refused(
        "optim",
        "Use an optimizer that needs no hooks in the trainer, such as adamw_torch_fused, adafactor or sgd.",
        unless=lambda value: value in _OPTIMIZERS,
    )
    | without_effect("optim_target_modules")
)

_HARDWARE = (
    honoured("use_cpu bf16 tf32 activation_checkpointing gradient_checkpointing torch_compile", SWITCH)
    | refused("fp16", "Leave it out to have the precision chosen, or set bf16 to True or False.")
    | refused("torch_compile_backend", "Leave it out.", unless=lambda value: value in (None, "inductor"))
    | refused(
        "accelerator_config",
        "Set gradient_accumulation_steps in place of its num_steps.",
        unless=lambda value: "num_steps" not in str(value),
    )
    | without_effect(
        """activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_compile_mode use_liger_kernel
        liger_kernel_config use_cache torch_empty_cache_steps average_tokens_across_devices local_rank
        ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout"""
    )
)

_LOGGING = (
    honoured("logging_strategy", one_of("no", "steps", "epoch"))
    | honoured("logging_steps", NON_NEGATIVE)
    | honoured("logging_first_step disable_tqdm", SWITCH)
    | honoured("log_level", one_of("passive", "detail", "debug", "info", "warning", "error", "critical"))
    | honoured(
        """report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
        include_num_input_tokens_seen"""
    )
    | refused("debug", "Leave it out; a gradient that is not finite is always reported.")
    | without_effect("log_on_each_node log_level_replica logging_nan_inf_filter")
    | without_effect("skip_memory_metrics", "burnish logs no memory metrics.")
)

INHERITED = _STEPS | _OPTIMIZER | _HARDWARE | PARALLEL | _LOGGING | EVALUATION | SAVING | HUB
