"""What a trainer needs to keep a critic beside its model: loading it, its optimizer and schedule, and saving it."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from burnish.algorithms.critic import Critic
from burnish.configs.loading import load_options
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.load import has_scalar_head
from burnish.objectives.policy_gradient import ValueLoss
from burnish.objectives.reductions import Reduction
from burnish.trainers import optimizers as optimization
from burnish.trainers.loading import load_learner
from burnish.trainers.online import Config, OnlineTrainer
from burnish.training.schedule import follows_metric


class CriticTrainer(OnlineTrainer[Config]):
    _critic: Critic | None = None

    def _load_critic(self, source: Any, peft_config: Any) -> None:
        """Call this after `_load`. Without a `source`, the critic is a copy of the model under a new head."""
        args, policy = self.args, self.learner.policy
        self._refuse_media()
        if isinstance(source, nn.Module):
            peft_config = None  # an object is trained as it comes
        source = policy.whole().model if source is None else source
        if isinstance(source, nn.Module) and not has_scalar_head(source):
            source = _under_new_head(source, load_options(args)[1], aside=policy.sharded)
        if isinstance(source, nn.Module) and not set(source.parameters()).isdisjoint(self.model.parameters()):
            raise InputError("The critic shares weights with the model. Give a model of its own, or leave it out.")
        if getattr(peft_config, "modules_to_save", None):
            peft_config = copy.deepcopy(peft_config)
            peft_config.modules_to_save = None  # these name the model's own head and embeddings
        # The model's revision and its other loading options say nothing about the critic.
        own = copy.copy(args)
        own.model_init_kwargs, own.trust_remote_code = None, load_options(args)[1]
        learner = load_learner(source, own, peft_config, dropout=False, scalar_head=True)
        if learner.policy.vocab_size != policy.vocab_size:
            raise InputError(
                f"The critic has {learner.policy.vocab_size} tokens and the model {policy.vocab_size}. "
                "Give a critic with the model's tokenizer, or leave it out to start from a copy of the model."
            )
        self._give_optimizer(learner)
        self._critic = Critic(learner, ValueLoss(), "sequence")

    def _fit_to_model(self) -> None:
        super()._fit_to_model()
        if self._critic:
            self._refuse_media()

    def _refuse_media(self) -> None:
        if found := self._examples.first_with_media():
            raise InputError(
                f"A critic reads only text, and {self._rows.label(found[0])} has images or videos. "
                "Use a method without a critic, such as GRPO with its default advantages."
            )

    def _give_optimizer(self, critic: Learner) -> None:
        args: Any = self.args
        optimizer_class, options = optimization.named_recipe(args)
        options = options if args.critic_learning_rate is None else options | {"lr": args.critic_learning_rate}
        critic.optimizer = optimization.build_optimizer(critic.model, (optimizer_class, options), args.weight_decay)

    def _forget_optimizers(self) -> None:
        super()._forget_optimizers()
        if self._critic:
            self._give_optimizer(self._critic.learner)

    def _ready_critic(self, loss: ValueLoss, reduction: Reduction = "sequence") -> Critic:
        """The critic, at step 0 of a new run."""
        assert self._critic is not None
        self._critic = Critic(self._critic.learner, loss, reduction, self.args.max_grad_norm or None)
        self._critic.learner.refresh()
        self._critic.learner.zero_grad()
        return self._critic

    def _prepare_optimizer(self, max_steps: int) -> LRScheduler:
        if self._critic:
            scheduler = optimization.build_scheduler(self._critic.learner.optimizer, self.args, max_steps)
            self._critic_scheduler, self._critic.scheduler = scheduler, None if follows_metric(scheduler) else scheduler
        return super()._prepare_optimizer(max_steps)

    @property
    def _schedulers(self) -> dict[str, Any]:
        return super()._schedulers | ({"critic": self._critic_scheduler} if self._critic else {})

    @property
    def _learners(self) -> dict[str, Learner]:
        return super()._learners | ({"critic": self._critic.learner} if self._critic else {})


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
