"""What programs read from and assign to a TRL trainer, answered from the parts of burnish's."""

from typing import Any, Generic

from torch import nn
from torch.optim import Optimizer
from transformers import TrainerControl, TrainerState, trainer_pt_utils
from transformers.trainer_callback import CallbackHandler

from burnish.chat import Chat
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.load import has_adapter
from burnish.model.parallel.shards import is_spread
from burnish.trainers import unserved
from burnish.trainers.accelerator import Accelerator
from burnish.trainers.loading import set_rewards
from burnish.trainers.method import Config, Method
from burnish.trainers.optimizers import Optimization, Recipe, decay_parameter_names, named_recipe
from burnish.trainers.splits import Splits
from burnish.training.callbacks import Callbacks
from burnish.training.export.publisher import Publisher
from burnish.training.export.writer import taught_stops, taught_variables


class TrainerMembers(Generic[Config]):
    """TRL's attributes and small methods. One that is not here is refused by name, and so is any without a setter."""

    _is_built = _is_training = False
    _overridable = frozenset(unserved.OVERRIDABLE.split())  # TRL's methods that a program may override or assign
    chat: Chat
    learner: Learner
    _method: Method[Config]
    _splits: Splits
    _callbacks: Callbacks
    _publisher: Publisher
    _optimizations: dict[str, Optimization]  # by the subfolder of each model
    _stops: set[int]  # those that the first rows teach

    def __getattr__(self, name: str) -> Any:
        if name == "ref_model" and self._is_built and unserved.has_reference(type(self), self.args):
            return self._reference()
        if not self._is_built or hasattr(type(self), name):  # a property that failed raises its own error again
            return super().__getattribute__(name)
        return unserved.read(type(self), self.args, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built:
            kind, during_run = type(self), self._is_training
            unserved.refuse_assignment(kind, self._overridable, self.args, name, value, during_run=during_run)
        elif name in f"{unserved.READ_AS_A_RUN_BEGINS} eval_dataset processing_class optimizer_cls_and_kwargs".split():
            return  # A subclass sets it before the constructor, which replaces it, as in TRL.
        super().__setattr__(name, value)

    @property
    def args(self) -> Config:
        return self._method.args

    @args.setter
    def args(self, args: Any) -> None:
        self._method.args = self._callbacks.args = type(self.args).from_arguments(args)

    # The models.

    @property
    def model(self) -> Any:
        return self._publisher.writer.model if self._is_built else self.learner.model

    @model.setter
    def model(self, model: Any) -> None:
        """Another model, as `merge_and_unload` returns, is saved and pushed in place of the trained one."""
        if model is not self.learner.model:
            if not (isinstance(model, nn.Module) and hasattr(model, "save_pretrained")):
                raise unserved.MemberError(
                    "trainer.model cannot be assigned that, nor can model_wrapped. Give a model of transformers."
                )
            if any(map(is_spread, model.parameters())):
                raise unserved.MemberError(
                    "trainer.model cannot be assigned a sharded model. Save the adapter, and run `burnish merge`."
                )
        self._publisher.writer.replacement = None if model is self.learner.model else model

    model_wrapped = model  # burnish wraps no model

    @property
    def processing_class(self) -> Any:
        return self.chat.processing_class

    def get_num_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    def _reference(self) -> Any:
        """As in TRL, None if there is no reference, or if it is the model without its adapter."""
        learner = self.learner
        if attached := learner.attached.get("reference"):
            return attached.model
        if has_adapter(learner.model) or "reference" not in learner.policy.weights:
            return None
        if learner.policy.sharded:
            raise unserved.MemberError(
                'trainer.ref_model is sharded. Score with trainer.learner.forward(sequences, weights="reference").'
            )
        return learner.policy.weights.as_model("reference")

    # The data and the rewards.

    @property
    def train_dataset(self) -> Any:
        return self._splits.shown_train()

    @train_dataset.setter
    def train_dataset(self, dataset: Any) -> None:
        dataset = self._splits.source_of(dataset)
        split = None if dataset is None else self._splits.prepare_assigned(dataset)
        if split and has_adapter(self.model) and not taught_stops(self.chat, split.examples) <= self._stops:
            raise InputError(
                "train_dataset ends its answers with another stop token than the rows that the adapter was made for. "
                "Build a new trainer with it."
            )
        if split and not split.rows.is_prepared:  # tokens no longer tell how they were rendered
            self._publisher.writer.template_variables = taught_variables(split)
        self._splits.train_dataset, self._splits.train = dataset, split

    @property
    def eval_dataset(self) -> Any:
        return self._splits.shown_held_out()

    @eval_dataset.setter
    def eval_dataset(self, datasets: Any) -> None:
        self._splits.held_out.datasets = datasets

    @property
    def reward_funcs(self) -> tuple[Any, ...]:
        """A tuple, since a change in place would go unnoticed."""
        rewards = self._method.rollouts.rewards
        return tuple(rewards.funcs) if rewards else ()

    @reward_funcs.setter
    def reward_funcs(self, reward_funcs: Any) -> None:
        rollouts = self._method.rollouts
        if (earlier := rollouts.rewards) is None:
            raise InputError(f"reward_funcs cannot be assigned, since {self._method.name} learns from no reward.")
        try:
            set_rewards(rollouts, self.args, reward_funcs)
            for split in filter(None, (self._splits.train, *self._splits.held_out.prepared.values())):
                rollouts.check_rewards(split.prompts)
        except BaseException:
            rollouts.rewards = earlier
            raise

    @property
    def reward_func_names(self) -> tuple[str, ...]:
        rewards = self._method.rollouts.rewards
        return tuple(rewards.names) if rewards else ()

    # The optimizer. A run calls these as it begins, so a subclass may override them.

    @property
    def optimizer(self) -> Any:
        return self._optimizations[""].optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._optimizations[""].optimizer = optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self._optimizations[""].scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self._optimizations[""].scheduler = scheduler

    @property
    def optimizer_cls_and_kwargs(self) -> Recipe | None:
        return self._optimizations[""].recipe

    @optimizer_cls_and_kwargs.setter
    def optimizer_cls_and_kwargs(self, recipe: Recipe | None) -> None:
        if self.optimizer is not None:
            raise unserved.MemberError(
                "trainer.optimizer_cls_and_kwargs cannot be assigned while there is an optimizer. "
                "Set trainer.optimizer to None first."
            )
        self._optimizations[""].recipe = recipe

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        returned = self.create_optimizer()
        if self.optimizer is None:  # an override may leave it to its caller to keep the result
            self.optimizer = returned
        returned = self.create_scheduler(num_training_steps=num_training_steps)
        if self.lr_scheduler is None:
            self.lr_scheduler = returned

    def create_optimizer(self, model: Any = None) -> Optimizer:
        """Build `optimizer` over the parameters that are trainable now, unless there is one."""
        if self.optimizer is None:
            model = self.model if model is None else model
            recipe = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, model)
            self._optimizations[""].create_optimizer(model, self.args, recipe, self.get_decay_parameter_names(model))
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        """Build `lr_scheduler`, unless there is one. A run builds it anew, for its own number of steps."""
        if self.lr_scheduler is None:
            self._optimizations[""].create_scheduler(self.args, num_training_steps, optimizer)
        return self.lr_scheduler

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Recipe:
        return named_recipe(args)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        return decay_parameter_names(model)

    def get_learning_rates(self) -> list[float]:
        return trainer_pt_utils.get_learning_rates(self)

    def get_optimizer_group(self, param: Any = None) -> Any:
        return trainer_pt_utils.get_optimizer_group(self, param)

    # Callbacks and logs.

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    @property
    def control(self) -> TrainerControl:
        return self._callbacks.control

    @control.setter
    def control(self, control: TrainerControl) -> None:
        self._callbacks.control = control

    @property
    def callback_handler(self) -> CallbackHandler:
        return self._callbacks.handler

    @property
    def is_in_train(self) -> bool:
        return self._is_training

    @property
    def hub_model_id(self) -> str | None:
        return self._publisher.hub_model_id

    def add_callback(self, callback: Any) -> None:
        """Add a `TrainerCallback`, or an instance of a class of them."""
        self._callbacks.handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Remove and return this callback, or the first of this class. None if there is none."""
        return self._callbacks.handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self._callbacks.handler.remove_callback(callback)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add an entry to `state.log_history`, and give it to the callbacks and trackers. All entries pass here."""
        self._callbacks.report(logs)

    def metrics_format(self, metrics: dict[str, float]) -> dict[str, Any]:
        return trainer_pt_utils.metrics_format(metrics)

    # The processes.

    @property
    def accelerator(self) -> Accelerator:
        return Accelerator(self.learner.policy.device, self.learner.policy.dtype, self.is_fsdp_enabled)

    @property
    def is_fsdp_enabled(self) -> bool:
        """Whether the weights are sharded, by either backend, so that all ranks must save together."""
        return self.learner.policy.sharded

    def is_world_process_zero(self) -> bool:
        return world().is_first

    def is_local_process_zero(self) -> bool:
        return world().local_rank == 0
