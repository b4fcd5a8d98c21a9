"""Distillation from a separate teacher: on the student's samples, or as GKD on answers from several sources."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from transformers import TrainingArguments

from burnish.algorithms.distillation import Distillation, DistillationRow
from burnish.chat import Chat
from burnish.configs.distillation import DistillationConfig, GKDConfig
from burnish.data import EncodeSettings, Examples, Order, PromptRow, Prompts, Rows, encode_rows
from burnish.data.encoding.prompts import read_prompt
from burnish.data.readers.rows import TakenRows
from burnish.data.schema.columns import column
from burnish.data.schema.recognition import FileSchemas
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives.distillation import DistillationLoss, Divergence
from burnish.rollouts.rollouts import Rollouts
from burnish.runtime.logs import log
from burnish.trainers.method import Models
from burnish.trainers.online import OnlineMethod, make_rollouts
from burnish.trainers.optimizers import Optimizers
from burnish.trainers.teachers import ONLY, Teachers, name_for
from burnish.trainers.trainer import Trainer
from burnish.training.predictions import PredictionSpec
from burnish.training.split import EvaluationSets, Split

Config = TypeVar("Config", DistillationConfig, GKDConfig)


class TeacherMethod(OnlineMethod[Config]):
    def __init__(self, args: Config, rollouts: Rollouts, teacher_model: Any) -> None:
        super().__init__(args, rollouts)
        self._teachers = Teachers(teacher_model, args)

    @property
    def given_models(self) -> dict[str, Any]:
        return self._teachers.models

    def load(self, learner: Learner, split: Split) -> Models:
        self._teachers.attach(learner)
        return Models(learner)


class DistillationMethod(TeacherMethod[DistillationConfig]):
    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        self._teachers.check_tokenizers(chat)
        split = super().prepare(rows, chat, settings)
        for row in range(len(split.prompts) if self._teachers.routed else 0):
            self._row(split.prompts, row)
        return split

    def algorithm(self, split: Split, models: Models) -> Distillation:
        collect = self.collector(split, models.learner)
        order = self.order(split) if split.held_out else self._whole_steps(len(split.prompts))
        measured = tuple(self._teachers.models) if self._teachers.routed else ()
        loss = DistillationLoss(Divergence(self.args.beta), collect.params.temperature, measured)
        correct = self.stale_correction(split, models.learner, collect)
        row_at, max_staleness = partial(self._row, split.prompts), self.max_staleness(split)
        return Distillation(row_at, order, loss, collect, max_staleness=max_staleness, correct=correct)

    def _row(self, prompts: Prompts, row: int) -> DistillationRow:
        prompt = prompts[row]
        if not self._teachers.routed:
            return DistillationRow(prompt, ONLY)
        teacher_id = column(prompt.columns, "teacher_id")
        if teacher_id is None or name_for(teacher_id) not in self._teachers.models:
            known = ", ".join(name.removeprefix(name_for("")) for name in self._teachers.models)
            raise InputError(f"In {prompt.label}: 'teacher_id' is {teacher_id!r:.40}. Set it to one of: {known}.")
        return DistillationRow(prompt, name_for(teacher_id))

    def _whole_steps(self, num_rows: int) -> Order:
        args = self.args
        size = min(args.rows_for_steps(1), num_rows)
        if left := num_rows % size:
            log.info(f"Each epoch leaves out {left} of {num_rows} prompts, too few for a step of {size}.")
        shuffle = bool(args.shuffle_dataset) and args.shuffles_epochs
        return Order(num_rows, size, seed=args.order_seed, shuffle=shuffle, drop_last=True, reseed=False)


class GKDMethod(TeacherMethod[GKDConfig]):
    """Generalised knowledge distillation (arXiv:2306.13649). Its rows have answers, which evaluation scores."""

    predictions = PredictionSpec("targets")

    def __init__(self, args: GKDConfig, rollouts: Rollouts, teacher_model: Any) -> None:
        super().__init__(args, rollouts, teacher_model)
        self.dropout = not args.disable_dropout
        if self._teachers.routed:
            raise InputError("GKDTrainer takes one teacher. DistillationTrainer takes a dict of them.")

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        self._teachers.check_tokenizers(chat)
        format = self.rollouts.with_tools(self.args.make_format(self.context_length), chat)
        if not self.rollouts.has_episodes:
            examples = encode_rows(rows, chat, format, settings)
            return self._checked_for_servers(Split(rows, chat, format, settings, examples))
        self.rollouts.check_columns(rows.first())
        schemas, taken = format.file_schemas(rows, chat, settings.media_loader), TakenRows()
        examples = encode_rows(rows, chat, format, settings, on_chunk=taken.keep if rows.is_stream else None)
        prompts = _UnansweredPrompts(taken if rows.is_stream else rows, schemas, chat, examples)
        return self._checked_for_servers(Split(rows, chat, format, settings, examples, prompts))

    def before_run(self, split: Split, held_out: EvaluationSets, models: Models) -> None:
        """Evaluation samples nothing, so the servers need not know its prompts."""

    def algorithm(self, split: Split, models: Models) -> Distillation:
        args, learner, row = self.args, models.learner, partial(_answered_row, split)
        order, loss = self.order(split, dataset_seed=args.dataset_order_seed), DistillationLoss(Divergence(args.beta))
        if split.held_out:  # as in TRL, on the dataset's own answers
            return Distillation(row, order, loss, student=None)
        student, teacher = self.collector(split, learner), None
        if args.seq_kd:  # a rollout_func knows only the student
            source = None if self.rollouts.rollout_func else student.source
            teacher = replace(self.collector(split, learner, ONLY), source=source)
        correct = self.stale_correction(split, learner, student)
        return Distillation(row, order, loss, student, args.lmbda, teacher, args.seed, args.max_staleness, correct)


class DistillationTrainer(Trainer[DistillationConfig]):
    """Trains `model` to match `teacher_model` on its own samples. A dict of teachers is routed by `teacher_id`."""

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: DistillationConfig | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        *,
        rollout_func: Any = None,
    ) -> None:
        args = self._config(DistillationConfig, model, args)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        method = DistillationMethod(args, rollouts, teacher_model)
        super().__init__(
            model,
            method,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            quantization_config=quantization_config,
        )


class GKDTrainer(Trainer[GKDConfig]):
    """Trains `model` to match `teacher_model` on answers that come from the student, the teacher or the dataset."""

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
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        if model is None:
            raise InputError("model is missing. Give the student's name, its folder or the model itself.")
        if formatting_func is not None:
            raise InputError("formatting_func gives text with no prompt to sample after. Give rows of messages.")
        args = self._config(GKDConfig, model, args, data_collator=data_collator)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        method = GKDMethod(args, rollouts, teacher_model)
        super().__init__(
            model,
            method,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )


@dataclass(frozen=True)
class _UnansweredPrompts:
    """Each example's row without its answer, for an episode to start from."""

    rows: Rows
    schemas: FileSchemas
    chat: Chat
    examples: Examples

    def __getitem__(self, index: int) -> PromptRow:
        return read_prompt(self.rows, int(self.examples.row_numbers[index]), self.schemas, self.chat)


def _answered_row(split: Split, index: int) -> DistillationRow:
    given = split.examples[index]
    if split.prompts is not None:
        return DistillationRow(split.prompts[index], ONLY, given)
    served = given[0].prompt  # no reward or environment reads the rest of the row
    prompt = PromptRow(label="", prompt="", tokens=served.tokens, columns={}, media=served.media)
    return DistillationRow(prompt, ONLY, given)
