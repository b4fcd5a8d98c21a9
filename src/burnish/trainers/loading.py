"""Loads the models that a config describes, and checks that they can take the rows."""

import copy
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

import torch
import transformers
from torch import nn

from burnish.chat import Chat
from burnish.configs.base import BaseConfig, ReferenceOptions
from burnish.configs.deepspeed import deepspeed_keys
from burnish.configs.loading import load_options
from burnish.configs.workload import memory_options
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.layouts import Layout
from burnish.model.load import has_scalar_head
from burnish.model.memory.workload import OtherModel, Workload
from burnish.model.quantized import asks_to_quantize
from burnish.rollouts.rollouts import Rollouts
from burnish.runtime.hub import pick_hub_options, portable
from burnish.runtime.logs import warn_once
from burnish.sequence import Prompt
from burnish.trainers.method import Models
from burnish.training.split import Split


def load_learner(
    model: Any,
    args: BaseConfig,
    peft_config: Any,
    quantization_config: Any = None,
    *,
    workload: Workload,
    dropout: bool,
    scalar_head: bool = False,
    stop_tokens: Collection[int] = (),
) -> Learner:
    options, trust_remote_code = load_options(args)
    if quantization_config is not None:
        if options.get("quantization_config") is not None:
            raise InputError("quantization_config is given both to the trainer and in model_init_kwargs. Keep one.")
        options["quantization_config"] = quantization_config
    if options and not isinstance(model, str | os.PathLike):
        if options.get("quantization_config") is not None:
            raise InputError("quantization_config cannot apply to a model that is already loaded. Give its name.")
        warn_once("model_init_kwargs do not apply to a model that is already loaded.")
        options = {}
    # Before the load, because a new adapter starts from random weights.
    (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
    parallel = args.parallelism
    is_quantized = getattr(model, "is_quantized", False) or asks_to_quantize(options)
    if is_quantized and parallel.shard and deepspeed_keys(args.deepspeed) is not None:
        warn_once("A quantized model cannot be sharded or offloaded, so each rank holds all of it.")
        parallel = replace(parallel, shard=False, cpu_offload=False)
    return Learner(
        model,
        peft_config=peft_config,
        model_init_kwargs=options or None,
        trust_remote_code=trust_remote_code,
        device="cpu" if args.use_cpu else None,
        bf16=args.bf16,
        fp16=args.fp16,
        dropout=dropout,
        layout=cast(Layout | None, args.layout),
        router_aux_loss_coef=args.router_aux_loss_coef,
        scalar_head=scalar_head,
        parallel=parallel,
        stop_tokens=stop_tokens,
        workload=workload,
        **vars(memory_options(args)),
    )


def load_reference(learner: Learner, args: BaseConfig, ref_model: Any = None) -> None:
    """Give the learner its "reference": `ref_model`, or else its own weights as they are now."""
    if ref_model is None:
        learner.snapshot("reference")
        return
    is_mixed = isinstance(args, ReferenceOptions) and args.sync_ref_model and args.ref_model_mixup_alpha < 1
    # A moving average starts from the exact weights, and not from those that it computes with.
    options = {"dtype": torch.float32} if is_mixed and not isinstance(ref_model, nn.Module) else None
    learner.attach("reference", ref_model, trust_remote_code=load_options(args)[1], model_init_kwargs=options)
    if is_mixed:
        try:  # a move of no length, so that a misfit shows now and not at the first sync
            learner.snapshot("reference", mix=0)
        except InputError as error:
            raise InputError(
                "sync_ref_model needs a ref_model with the model's shape, adapter included. "
                "Leave ref_model out to start from a copy of the model."
            ) from error


def set_rewards(rollouts: Rollouts, args: BaseConfig, reward_funcs: Any, tokenizers: Any = None) -> None:
    """Give `rollouts` its reward functions, loading any reward models among them."""
    options, trust_remote_code = load_options(args)
    hub = portable(pick_hub_options(options)) | {"trust_remote_code": trust_remote_code}
    hardware = {"use_cpu": args.use_cpu, "bf16": args.bf16, "fp16": args.fp16}
    rollouts.set_rewards(reward_funcs, tokenizers, args.reward_weights, **hardware, **hub)


def check_fit(split: Split, learner: Learner, args: BaseConfig) -> None:
    """Refuse rows with a token, an image or a length that the model, or one attached to it, cannot take."""
    rows, examples, policy = split.rows, split.examples, learner.policy
    _check_vocabulary(split.chat, policy.vocab_size, examples.highest_token)
    if found := examples.first_with_media():
        row, sequence = found
        for name, each in ({"policy": policy} | learner.attached).items():
            each.vision.check(Prompt(sequence.tokens, sequence.media), f"For the {name} model, {rows.label(row)}")
    row, length = examples.longest()
    for name, other in learner.attached.items():
        other.check_length(length, f"For the {name} model, {rows.label(row)}")
    if policy.max_positions is not None:
        with rows.blame(row):
            args.make_format().check_length(length, policy.max_positions)


def _check_vocabulary(chat: Chat, model_size: int, highest_in_data: int) -> None:
    """Refuse ids that the model has no embedding for.

    Some published tokenizers list a few special tokens beyond their own model's vocabulary, so tokens that
    neither the data nor the stops use get a warning only.
    """
    if chat.vocab_size <= model_size:
        return
    mismatch = f"The tokenizer has {chat.vocab_size} tokens and the model only {model_size}"
    highest = max(highest_in_data, *chat.stop_tokens, 0)
    if highest >= model_size:
        raise InputError(
            f"{mismatch}, but id {highest} is needed. Use the model's own tokenizer, or call "
            f"model.resize_token_embeddings({chat.vocab_size}) and give the trainer that model."
        )
    warn_once(f"{mismatch}. The data uses none of the others, and the model cannot write them.")


def load_critic(source: Any, actor: Learner, split: Split, args: BaseConfig, peft_config: Any) -> Learner:
    """A learner with a scalar head. Without a `source`, it is a copy of the actor's model under a new head."""
    refuse_media(split)
    policy = actor.policy
    if isinstance(source, nn.Module):
        peft_config = None  # an object is trained as it comes
    source = policy.whole().model if source is None else source
    if isinstance(source, nn.Module) and not has_scalar_head(source):
        source = _under_new_head(source, load_options(args)[1], aside=policy.sharded)
    if isinstance(source, nn.Module) and not set(source.parameters()).isdisjoint(actor.model.parameters()):
        raise InputError("The critic shares weights with the model. Give a model of its own, or leave it out.")
    if getattr(peft_config, "modules_to_save", None):
        peft_config = copy.deepcopy(peft_config)
        peft_config.modules_to_save = None  # these name the model's own head and embeddings
    # The model's revision and its other loading options say nothing about the critic.
    own = copy.copy(args)
    own.model_init_kwargs, own.trust_remote_code = None, load_options(args)[1]
    work = _beside(actor, actor.memory.planner.workload)
    critic = load_learner(source, own, peft_config, workload=work, dropout=False, scalar_head=True)
    if critic.policy.vocab_size != policy.vocab_size:
        raise InputError(
            f"The critic has {critic.policy.vocab_size} tokens and the model {policy.vocab_size}. "
            "Give a critic with the model's tokenizer, or leave it out to start from a copy of the model."
        )
    return critic


def plan_memory(models: Models, workload: Workload) -> None:
    """Plan a run, now that all of its models are loaded. Only the averages of their weights are yet to come."""
    learner, critic = models.learner, models.critic
    averages = tuple(OtherModel(is_average=True, is_counted=True) for other in workload.others if other.is_average)
    workload = replace(workload, others=averages, other_bytes=critic.unallocated_bytes() if critic else 0)
    learner.plan_memory(workload)
    if critic:
        critic.plan_memory(_beside(learner, workload))


def _beside(actor: Learner, workload: Workload) -> Workload:
    """A critic's work: the actor's examples, in what the actor's optimizer leaves."""
    return replace(workload, others=(), other_bytes=actor.unallocated_bytes(), sampled_rows=0)


def refuse_media(split: Split) -> None:
    if found := split.examples.first_with_media():
        raise InputError(
            f"A critic reads only text, and {split.rows.label(found[0])} has images or videos. "
            "Use a method without a critic, such as GRPO with its default advantages."
        )


def _under_new_head(model: Any, trust_remote_code: bool, *, aside: bool) -> Any:
    """A classifier on a copy of a language model's layers. Its head starts at 0, so that it adds no noise at first.

    With `aside` the copy is made on the CPU, from where it is sharded a layer at a time.
    """
    if getattr(model, "is_quantized", False):
        raise InputError("A quantized model cannot be copied as the critic. Name one in critic_model_name_or_path.")
    moved = {id(p): nn.Parameter(p.detach().to("cpu", copy=True), False) for p in model.parameters() if aside}
    model = copy.deepcopy(model, moved).cpu() if aside else copy.deepcopy(model)
    if hasattr(model, "merge_and_unload"):
        model = model.merge_and_unload()
    model.config.num_labels = 1
    try:
        with torch.device("meta"):
            critic = transformers.AutoModelForSequenceClassification.from_config(
                model.config, trust_remote_code=trust_remote_code
            )
    except ValueError:
        critic = None
    if critic is None or not has_scalar_head(critic):
        raise InputError(f"{type(model).__name__} has no form with one score. Give another model as the critic.")
    setattr(critic, critic.base_model_prefix, model.base_model)
    for parameter in critic.score.to_empty(device=model.device).parameters():
        nn.init.zeros_(parameter)
    critic.score.to(model.dtype)
    return critic.requires_grad_(True)
