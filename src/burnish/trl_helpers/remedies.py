"""What to write in place of each of TRL's names and modules that burnish does not have."""

INTERNAL = (
    "`burnish` itself exports every trainer and config, and none of the parts that TRL builds them from. "
    "To change how one trains, write a burnish.Method or a TrainerCallback."
)

_BY_GROUP = {
    # What TRL has.
    "WeaveCallback": 'Use LogCompletionsCallback with report_to="wandb", or call Weave from a TrainerCallback.',
    "async_distillation server_distillation gold iw_opd": (
        "Use DistillationTrainer, with a teacher that has the student's tokenizer and runs beside it."
    ),
    "gmpo": "Use GRPOTrainer, and return GMPO's loss from make_surrogate in a subclass of GRPOConfig.",
    "bema_for_ref_model": "Use DPOTrainer with sync_ref_model=True, which moves the reference by a plain average.",
    "openreward": "Give GRPOTrainer a class of your own as environment_factory.",
    "merge_model_callback": "Run mergekit on the saved checkpoints. `burnish merge` merges an adapter into its base.",
    "AsyncRolloutLoop Rollout": "Give GRPOTrainer your own loop as rollout_func or agent, and set max_staleness.",
    "common_prefix_length": "Use len(os.path.commonprefix([ids, other_ids])).",
    "get_dataset_column_names": "Use dataset.column_names, or the keys of a stream's first row.",
    "has_generation_markers is_chat_template_stop_token_trained": (
        "Leave the check out: assistant_only_loss needs no markers in the template, and always trains the stop token."
    ),
    "get_chat_template_end_of_turn_token_id": "Use burnish.Chat(tokenizer).turn_stops.",
    """DataCollatorForPreference DataCollatorForVisionPreference DataCollatorForUnpairedPreference
    DataCollatorForVisionUnpairedPreference DataCollatorForVisionLanguageModeling DPODataCollatorWithPadding
    DataCollatorForChatML DataCollatorForVisionLanguageChatML""": (
        "Leave data_collator out: the trainer builds its own batches, also from rows with images."
    ),
    "prepare_deepspeed prepare_fsdp": "Set fsdp in the config, and the trainer shards every model that it is given.",
    "unwrap_model_for_generation": "Use trainer.model, which is never wrapped, or burnish.Sampler if it is sharded.",
    """activation_offloading get_act_offloading_ctx_manager selective_activation_checkpointing
    enable_selective_activation_checkpointing""": (
        "Leave it out: the trainer recomputes and offloads as much as memory demands."
    ),
    "add_fused_lm_head": "Leave it out: the trainer always computes the head a chunk at a time.",
    "ensure_master_addr_port": "Leave it out, and start several processes with torchrun or --num_processes.",
    "create_model_from_path": "Give the trainer the model's name, or use AutoModelForCausalLM.from_pretrained.",
    "prepare_peft_model": "Give the trainer peft_config.",
    "print_prompt_completions_sample": "Set log_completions=True in the config.",
    "import_utils": "Use importlib.util.find_spec to tell whether a package is installed.",
    "extras": "Leave the profiling out: each log entry has the time of sampling, rewards and training.",
    "generation": "Use burnish.VLLMSampler, or set use_vllm=True in the config.",
    # What TRL has removed.
    "DataCollatorForCompletionOnlyLM": (
        "Leave data_collator out. Give rows of `prompt` and `completion`, or set assistant_only_loss=True in SFTConfig."
    ),
    "setup_chat_format": "Use clone_chat_template(model, tokenizer, name), with the name of a chat model.",
    "SIMPLE_CHAT_TEMPLATE": "Set chat_template_path in the config, to a Jinja file or the name of a chat model.",
    "AutoModelForCausalLMWithValueHead AutoModelForSeq2SeqLMWithValueHead PreTrainedModelWrapper": (
        "Give PPOTrainer a plain causal language model, and as value_model a classifier with one label."
    ),
    "ConstantLengthDataset": 'Give the trainer the dataset, and set packing=True and packing_strategy="wrapped".',
    "truncate_dataset": "Set max_length in the config.",
    "get_kbit_device_map": "Leave device_map out, and the trainer puts the model on each process's device.",
    "core LengthSampler": "Draw lengths with random.randrange, and take set_seed from transformers.",
    "set_seed": "Import it from transformers.",
    "BCOConfig BCOTrainer bco": "Use KTOTrainer, which takes the same rows.",
    "NashMDConfig NashMDTrainer XPOConfig XPOTrainer nash_md xpo": "Use OnlineDPOTrainer, which takes the same rows.",
    "BasePairwiseJudge HfPairwiseJudge OpenAIPairwiseJudge PairRMJudge judges": (
        "Write the judge as a function, and give it as reward_funcs."
    ),
}
REMEDIES = {name: remedy for names, remedy in _BY_GROUP.items() for name in names.split()}
