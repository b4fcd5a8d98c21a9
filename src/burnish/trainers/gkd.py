"""Generalised knowledge distillation under TRL's name."""

from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.distillation import Distillation, Lesson, Sources
from burnish.data import PromptRow
from burnish.errors import InputError
from burnish.objectives.distillation import DistillationLoss
from burnish.objectives.divergences import Divergence
from burnish.rollouts.episodes import Collector
from burnish.sampling import SamplingParams
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.trainers.gkd_config import GKDConfig
from burnish.trainers.teachers import ONLY, Teachers


class GKDTrainer(BaseTrainer[GKDConfig]):
    """Trains `model` to match `teacher_model` on answers that come from the student, the teacher or the dataset."""

    _config_class = GKDConfig

    def __init__(
        self,
        model: Any = None,
        teacher_model: Any = None,
        args: GKDConfig | TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        preprocess_logits_for_metrics: Any = None,
        peft_config: Any = None,
        formatting_func: Any = None,
    ) -> None:
        if model is None:
            raise InputError("model is missing. Give the student's name, its folder or the model itself.")
        if formatting_func is not None:
            raise InputError("formatting_func gives text with no prompt to sample after. Give rows of messages.")
        self._configure(
            model,
            args,
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self._teachers = Teachers(teacher_model, self.args)
        if self._teachers.routed:
            raise InputError("GKDTrainer takes one teacher. DistillationTrainer takes a dict of them.")
        self._load(
            model,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            dropout=not self.args.disable_dropout,
        )
        self._teachers.attach(self.learner, self._examples.longest()[1])

    def _prepare(self) -> None:
        self._teachers.check_tokenizers(self.chat)
        super()._prepare()

    def _lesson(self, row: int) -> Lesson:
        given = self._examples[row]
        tokens = given[0].tokens[: given[0].at[0] + 1]
        return Lesson(PromptRow(label="", prompt="", tokens=tokens, columns={}), ONLY, given)  # no reward reads it

    def _algorithm(self) -> Distillation:
        args = self.args
        params = SamplingParams(args.max_new_tokens, args.temperature, stop_tokens=self.chat.stop_tokens)
        student = Collector(self.chat, self._sampler(), None, params)
        teacher = Collector(self.chat, self._sampler(ONLY), None, params) if args.seq_kd else None
        order = self._order(dataset_seed=args._dataset_seed)
        sources = Sources(student, args.lmbda, teacher, args.seed)
        return Distillation(self._lesson, order, sources, DistillationLoss(Divergence(args.beta)))
