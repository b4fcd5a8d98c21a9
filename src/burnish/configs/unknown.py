"""Says what to write in place of an option that does not exist: an older release's spelling, a habit or a typing slip.

Configs, trainers, flags and config files all refuse such options with these words, and all of one call's at once.
"""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any, Self, get_args

from burnish.configs.options import refused_values
from burnish.configs.rules import one_message, table
from burnish.errors import InputError

# Each remedy names options in braces. Of several remedies, the first is given whose options all exist.
_REMEDIES: dict[str, str | tuple[str, ...]] = table(
    {
        # Those of TrainingArguments before transformers 5.
        "warmup_ratio": "Give its value to {warmup_steps}, which below 1 is a share of the run.",
        "evaluation_strategy": "Use {eval_strategy}.",
        "group_by_length": 'Leave it out, or set {train_sampling_strategy} to "group_by_length".',
        "logging_dir": "Leave it out, or set the environment variable TENSORBOARD_LOGGING_DIR.",
        "adafactor": 'Set {optim} to "adafactor".',
        "no_cuda": "Use {use_cpu}.",
        "per_gpu_train_batch_size": "Use {per_device_train_batch_size}.",
        "per_gpu_eval_batch_size": "Use {per_device_eval_batch_size}.",
        "include_inputs_for_metrics": 'Add "inputs" to {include_for_metrics}.',
        "include_tokens_per_second": "Use {include_num_input_tokens_seen}.",
        "push_to_hub_model_id push_to_hub_organization": "Give the repository's full name to {hub_model_id}.",
        "push_to_hub_token": "Use {hub_token}.",
        "split_batches dispatch_batches": "Make it a key of {accelerator_config}.",
        "torchdynamo": "Use {torch_compile}.",
        """overwrite_output_dir save_safetensors half_precision_backend fp16_backend fp16_opt_level use_mps_device
        use_ipex jit_mode_eval past_index use_legacy_prediction_loop fsdp_min_num_params
        fsdp_transformer_layer_cls_to_wrap""": "Leave it out.",
        # Those of older releases of TRL.
        "tokenizer": "Use {processing_class}.",
        "max_seq_length": "Use {max_length}.",
        "max_prompt_length": (
            "Leave it out. {max_length} limits the prompt and the completion together.",
            "Leave it out, and filter long prompts out of the dataset.",
        ),
        "max_completion_length max_target_length": (
            "Use {max_completion_length}.",
            "Use {max_new_tokens}.",
            "Leave it out. {max_length} limits the prompt and the completion together.",
        ),
        "torch_dtype": ("Use {dtype}.", 'Give it as the key "dtype" of {model_init_kwargs}.'),
        "use_flash_attention_2": "Leave it out, or use {attn_implementation}.",
        "trust_remote_code": "Give it to the trainer's config.",
        "model_init": "Give the model or its name as {model}.",
        "ref_model_init_kwargs": "Load the reference yourself, and give it to the trainer as ref_model.",
        "model_adapter_name ref_adapter_name": "Leave it out. The reference is the adapter as it is before training.",
        "rpo_alpha": 'Add "sft" to {loss_type}, and give it this weight in {loss_weights}.',
        "vllm_max_model_len": "Use {vllm_max_model_length}.",
        "vllm_guided_decoding_regex": "Use {vllm_structured_outputs_regex}.",
        "wandb_log_unique_prompts": "Use {log_unique_prompts}.",
        "rloo_k": "Use {num_generations}.",
        "kl_coef": "Use {beta}.",
        "cliprange": "Use {epsilon}.",
        "response_length": "Use {max_completion_length}.",
        "normalize_advantage": "Use {normalize_advantages}.",
        "policy": "Use {model}.",
        "reward_model": "Use {reward_funcs}.",
        "reference_free is_encoder_decoder generate_during_eval": "It has no successor. Leave it out.",
        """chars_per_token num_of_sequences dataset_batch_size infinite use_liger use_liger_loss force_use_ref_model
        label_pad_token_id padding_value use_logits_to_keep use_num_logits_to_keep base_model_attribute_name
        vllm_device vllm_dtype gradient_checkpointing_use_reentrant""": "Leave it out.",
        # Habits, for which the nearest spelling would point at the wrong option.
        "lr": "Did you mean {learning_rate}?",
        "lora use_lora": "Did you mean {use_peft}?",
        "max_new_tokens": "Did you mean {max_completion_length}?",
        "dataset_mixer dataset_mixture": "Did you mean {datasets}, a list whose entries each have a path?",
        "preprocessing_num_workers": "Did you mean {dataset_num_proc}?",
    }
)


class UnknownOptionError(InputError, TypeError):
    """A keyword that does not exist. Programs that run on several releases of TRL catch it as a `TypeError`."""


class CheckedKeywords:
    """A base for dataclasses, whose constructors then explain unknown keywords. Their signatures stay as they are."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        known = _keywords_of(cls.__init__)
        if known is not None and (unknown := [name for name in given if name not in known]):
            spellings = {name: name for name in known}
            faults = [f"{cls.__name__} has no option {name}.{remedy(name, spellings)}" for name in unknown]
            raise UnknownOptionError(one_message([*faults, *refused_values(cls, given)]))
        return super().__new__(cls)


def checking_keywords(constructor: Callable[..., None]) -> Callable[..., None]:
    """Has a trainer's constructor explain unknown keywords, among them those that belong in its config."""
    known = _keywords_of(constructor)

    @wraps(constructor)
    def checked(self: Any, *arguments: Any, **given: Any) -> None:
        if known is not None and (unknown := [name for name in given if name not in known]):
            trainer, in_config = type(self).__name__, _config_options(type(self))
            spellings = in_config | {name: name for name in known}
            faults = [f"{trainer} takes no argument {name}.{remedy(name, spellings)}" for name in unknown]
            raise UnknownOptionError(one_message(faults))
        constructor(self, *arguments, **given)

    return checked


def remedy(name: str, spellings: Mapping[str, str]) -> str:
    """Returns a sentence, with a space before it, or nothing. `spellings` says how to write each known option."""
    if name in spellings:  # it exists, but elsewhere
        return f" Use {spellings[name]}."
    remedies = _REMEDIES.get(name, ())
    for each in [remedies] if isinstance(remedies, str) else remedies:
        if all(option in spellings for option in re.findall(r"{(\w+)}", each)):
            return f" {each.format_map(spellings)}"
    return f" Did you mean {spellings[found]}?" if (found := _nearest(name, spellings)) else ""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a space before it, that offers the nearest of `known`, or nothing if none is near."""
    return f" Did you mean {found}?" if (found := _nearest(word, known)) else ""


def _nearest(word: str, known: Iterable[str]) -> str | None:
    known, word = list(known), word.lower()
    nearest = (
        difflib.get_close_matches(word, known, 1, 0.85)
        or [name for name in known if len(word) > 2 and word in name]
        or difflib.get_close_matches(word, known, 1)
    )
    return nearest[0] if nearest else None


def _keywords_of(constructor: Callable[..., None]) -> list[str] | None:
    """Returns None for a constructor that takes any keyword."""
    _, *parameters = inspect.signature(constructor).parameters.values()
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters) else [each.name for each in parameters]


def _config_options(trainer_class: type) -> dict[str, str]:
    """Spells the options of the config that a trainer class is declared with, as in `Trainer[SFTConfig]`."""
    bases = [base for cls in trainer_class.__mro__ for base in vars(cls).get("__orig_bases__", ())]
    config = next((argument for base in bases for argument in get_args(base) if is_dataclass(argument)), None)
    return {field.name: f"the config's {field.name}" for field in fields(config)} if config else {}
