"""The rules of the options that every config inherits from `TrainingArguments`, whose fields cannot carry them."""

from collections.abc import Mapping
from pathlib import Path

from transformers.training_args import OptimizerNames

from burnish.configs.rules import (
    ANY,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    NoEffect,
    Refused,
    Rule,
    Values,
    at_least,
    integer,
    number,
    one_of,
    table,
    text,
)

UNKNOWN = Refused("This version of burnish does not know what it does. Leave it at its default.")

# These step inside the backward pass, are set up module by module, swap weights to evaluate, or drive other hardware.
_NEEDS_HOOKS = ("galore", "apollo", "lomo", "schedule_free", "xla", "npu")
_OPTIMIZERS = [name.value for name in OptimizerNames if not any(mark in name.value for mark in _NEEDS_HOOKS)]
_SEED = integer(lambda value: 0 <= value < 2**32, "a whole number from 0 to 2**32 - 1")

_HONOURED: dict[str, Rule] = {
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps": at_least(1),
    "num_train_epochs learning_rate weight_decay warmup_steps save_steps": NON_NEGATIVE,
    "max_grad_norm eval_steps eval_delay": NON_NEGATIVE.or_none(),
    "max_steps": integer(lambda value: value != 0, "a whole number above 0, or -1 to count epochs"),
    "seed": _SEED,
    "data_seed": _SEED.or_none(),
    "adam_beta1 adam_beta2": number(lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "adam_epsilon": POSITIVE,
    "fsdp_config deepspeed": Values(
        lambda value: isinstance(value, Mapping | str | Path), "a dict or a JSON file"
    ).or_none(),
    "train_sampling_strategy": one_of("random", "sequential", "group_by_length", "batch_rebalance"),
    "logging_strategy eval_strategy": one_of("no", "steps", "epoch"),
    "log_level": one_of("passive", "detail", "debug", "info", "warning", "error", "critical"),
    "include_for_metrics": Values(
        lambda value: isinstance(value, list | tuple) and all(name in ("inputs", "loss") for name in value),
        'a list of "inputs", "loss" or both',
    ).or_none(),
    "output_dir": Values(lambda value: value != "", "the name of a folder"),
    "save_strategy": one_of("no", "steps", "epoch", "best"),
    "save_total_limit": at_least(0).or_none(),
    "metric_for_best_model": text("a metric's name").or_none(),
    "hub_model_id hub_revision": Values(
        lambda value: isinstance(value, str) and bool(value.strip()), "a name"
    ).or_none(),
    "hub_strategy": one_of("end", "every_save", "checkpoint", "all_checkpoints"),
    "dataloader_drop_last full_determinism use_cpu tf32 logging_first_step disable_tqdm": SWITCH,
    "eval_on_start prediction_loss_only batch_eval_metrics eval_do_concat_batches": SWITCH,
    "save_only_model load_best_model_at_end greater_is_better restore_callback_states_from_checkpoint": SWITCH,
    "push_to_hub hub_always_push hub_private_repo": SWITCH,
    "optim_args lr_scheduler_type lr_scheduler_kwargs parallelism_config include_num_input_tokens_seen": ANY,
    "report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id": ANY,
    "hub_token": ANY,  # A complaint about its value would quote it.
}

_REFUSED: dict[str, Rule] = {
    "label_smoothing_factor neftune_noise_alpha": Refused("Only SFT has it. Leave it out."),
    "optim": Refused(
        "Use an optimizer that needs no hooks in the trainer, such as adamw_torch_fused, adafactor or sgd.",
        unless=lambda value: value in _OPTIMIZERS,
    ),
    "torch_compile_backend": Refused("Leave it out.", unless=lambda value: value in (None, "inductor")),
    "accelerator_config": Refused(
        "Set gradient_accumulation_steps in place of its num_steps.", unless=lambda value: "num_steps" not in str(value)
    ),
    "debug": Refused("Leave it out; a gradient that is not finite is always reported."),
    "do_predict": Refused("Leave it out, and give the test rows to evaluate()."),
}

_WITHOUT_EFFECT: dict[str, Rule] = {
    """do_train do_eval dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names
    length_column_name optim_target_modules activation_checkpointing_kwargs gradient_checkpointing_kwargs
    torch_compile_mode use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps
    average_tokens_across_devices local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout log_on_each_node log_level_replica logging_nan_inf_filter
    eval_use_gather_object eval_accumulation_steps""": NoEffect(),
    # SIGTERM always saves, and a resumed run always goes straight to its place in the data.
    "enable_jit_checkpoint ignore_data_skip save_on_each_node": NoEffect(),
    "auto_find_batch_size": NoEffect("Micro-batches always shrink until they fit, and the batch size stays."),
    "skip_memory_metrics": NoEffect("burnish logs no memory metrics."),
    "bf16_full_eval fp16_full_eval": NoEffect("Evaluation has the precision of training."),
}

RULES = table(_HONOURED | _REFUSED | _WITHOUT_EFFECT)
