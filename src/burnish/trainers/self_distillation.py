"""What the trainers share in which a model learns from itself."""

from abc import abstractmethod
from typing import Any, TypeVar

from transformers import TrainingArguments

from burnish.algorithms.base import WeightSync
from burnish.algorithms.self_distillation import SelfDistillationSetup
from burnish.configs.self_distillation import OwnSamplesConfig, SelfDistillationConfig
from burnish.objectives import Loss
from burnish.objectives.distillation import Divergence, SelfDistillationLoss
from burnish.runtime.logs import warn_once
from burnish.trainers.base import Optimizers
from burnish.trainers.online import OnlineTrainer

Config = TypeVar("Config", bound=OwnSamplesConfig)
TaughtConfig = TypeVar("TaughtConfig", bound=SelfDistillationConfig)


class OwnSamplesTrainer(OnlineTrainer[Config]):
    """The teacher is the live weights, or a snapshot that starts as the initial ones."""

    def __init__(
        self,
        model: Any,
        args: Config | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._configure(model, args)
        self._use_episodes(tools, environment_factory, rollout_func)
        self._load(model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)

    def _load(self, *given: Any, **options: Any) -> None:
        super()._load(*given, **options)
        if self._teacher != "policy":
            self.learner.snapshot(self._teacher)

    @property
    @abstractmethod
    def _teacher(self) -> str:
        """The name of its weights."""

    def _prepare(self) -> None:
        super()._prepare()
        row, length = self._examples.longest()
        if length > (limit := self.args.max_prompt_length or length):
            warn_once(
                f"Prompts have up to {length} tokens ({self._rows.label(row)}), more than max_prompt_length={limit}. "
                "They are kept whole, since a cut would lose the question."
            )


class SelfDistillationTrainer(OwnSamplesTrainer[TaughtConfig]):
    @property
    def _teacher(self) -> str:
        return "policy" if self.args.teacher_model_kind == "live" else "teacher"

    def _syncs(self) -> tuple[WeightSync, ...]:
        args = self.args
        average = WeightSync(self._teacher, args.teacher_sync_steps, args.teacher_update_rate)
        return super()._syncs() + ((average,) if args.teacher_model_kind == "ema" else ())

    def _self_teaching(self, policy: Loss | None = None, share: float = 1.0) -> SelfDistillationSetup:
        args, collect, divergence = self.args, self._collector(), None
        if args.distillation_mode != "sampled_token":
            top_k = args.distillation_topk if args.distillation_mode == "topk_logits" else None
            divergence = Divergence(args.distillation_alpha, top_k, args.distillation_add_tail)
        temperature, is_stale = collect.params.temperature, self._max_staleness > 0
        return SelfDistillationSetup(
            prompts=self._prompts,
            learner=self.learner,
            collect=collect,
            schedule=self._schedule(),
            loss=SelfDistillationLoss(divergence, temperature, args.distillation_is_clip, policy, share, is_stale),
            teacher=self._teacher,
            correct=self._stale_correction(collect),
        )
