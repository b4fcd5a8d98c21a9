"""Generalised knowledge distillation under TRL's name."""

from functools import partial
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.distillation import CompletionSources, Distillation, DistillationRow
from burnish.configs.distillation import GKDConfig
from burnish.configs.sampling import sampling_params
from burnish.data import EncodeSettings, Examples, PromptRow, encode_rows
from burnish.data.formats.file_schemas import FileSchemas
from burnish.data.formats.prompts import unanswered
from burnish.data.readers.rows import TakenRows
from burnish.errors import InputError
from burnish.objectives.distillation import DistillationLoss, Divergence
from burnish.rollouts.collector import Collector
from burnish.trainers.base import Optimizers
from burnish.trainers.episodes import EpisodeTrainer
from burnish.trainers.split import Split
from burnish.trainers.teachers import ONLY, Teachers
from burnish.training.predictions import PredictionSpec


class GKDTrainer(EpisodeTrainer[GKDConfig]):
    """Trains `model` to match `teacher_model` on answers that come from the student, the teacher or the dataset."""

    _config_class = GKDConfig
    _shown = PredictionSpec("targets")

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
        self._configure(model, args, data_collator=data_collator)
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self._teachers = Teachers(teacher_model, self.args)
        if self._teachers.routed:
            raise InputError("GKDTrainer takes one teacher. DistillationTrainer takes a dict of them.")
        self._use_episodes(tools, environment_factory, rollout_func)
        given = (model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._load(*given, dropout=not self.args.disable_dropout)
        self._teachers.attach(self.learner, self._examples.longest()[1])
        self._require_sight(*self._teachers.models)

    def _prepare(self) -> None:
        self._teachers.check_tokenizers(self.chat)
        super()._prepare()

    def _encode(self, effort: EncodeSettings) -> Examples:
        if not self._has_episodes:
            return super()._encode(effort)
        rows, format, taken = self._rows, self._format(), TakenRows()
        self._check_columns(rows.first())
        layouts = FileSchemas(rows, self.chat, format, effort.finder)
        self._split.readable = taken if rows.is_stream else rows, layouts
        return encode_rows(rows, self.chat, format, effort, on_chunk=taken.keep if rows.is_stream else None)

    def _lesson(self, split: Split, row: int) -> DistillationRow:
        given = split.examples[row]
        if self._has_episodes:
            (rows, layouts), number = split.readable, int(split.examples.row_numbers[row])
            return DistillationRow(unanswered(rows, number, layouts, self.chat), ONLY, given)
        served = given[0].prompt
        unread = PromptRow(label="", prompt="", tokens=served.tokens, columns={}, media=served.media)  # by any reward
        return DistillationRow(unread, ONLY, given)

    def _algorithm(self) -> Distillation:
        args, lesson = self.args, partial(self._lesson, self._split)
        order, loss = self._order(dataset_seed=args.dataset_order_seed), DistillationLoss(Divergence(args.beta))
        if self._split.held_out:  # as in TRL, on the dataset's own answers
            return Distillation(lesson, order, CompletionSources(None), loss)
        params = sampling_params(args.sampling_options(), self.chat)
        student = Collector(self.chat, self._sampler(), None, params, self._writer())
        if student.sampler.is_remote:
            student.sampler.check_prompt_length(self._examples.longest_prompt(), params)
        writer = None if self._rollout_func else student.writer  # a rollout_func knows only the student
        teacher = Collector(self.chat, self._sampler(ONLY), None, params, writer) if args.seq_kd else None
        sources = CompletionSources(
            student, args.lmbda, teacher, args.seed, self._max_staleness, self._stale_correction(student)
        )
        return Distillation(lesson, order, sources, loss)
