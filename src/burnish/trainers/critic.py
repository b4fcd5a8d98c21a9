"""Loads the critic of PPO, and of GRPO with GAE."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from burnish.configs.base import BaseConfig
from burnish.configs.loading import load_options
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.load import has_scalar_head
from burnish.trainers.loading import load_learner
from burnish.training.split import Split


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
    critic = load_learner(source, own, peft_config, dropout=False, scalar_head=True)
    if critic.policy.vocab_size != policy.vocab_size:
        raise InputError(
            f"The critic has {critic.policy.vocab_size} tokens and the model {policy.vocab_size}. "
            "Give a critic with the model's tokenizer, or leave it out to start from a copy of the model."
        )
    return critic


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
