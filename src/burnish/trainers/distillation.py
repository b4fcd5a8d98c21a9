"""On-policy distillation under TRL's name."""

from functools import partial
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.distillation import CompletionSources, Distillation, DistillationRow
from burnish.configs.distillation import DistillationConfig
from burnish.data import Order, Prompts
from burnish.data.schema.columns import column
from burnish.errors import InputError
from burnish.objectives.distillation import DistillationLoss, Divergence
from burnish.runtime.logs import log
from burnish.trainers.base import Optimizers
from burnish.trainers.online import OnlineTrainer
from burnish.trainers.teachers import ONLY, Teachers, name_for


class DistillationTrainer(OnlineTrainer[DistillationConfig]):
    """Trains `model` to match `teacher_model` on its own samples. A dict of teachers is routed by `teacher_id`."""

    _config_class = DistillationConfig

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
        self._configure(model, args, quantization_config=quantization_config)
        self._teachers = Teachers(teacher_model, self.args)
        self._use_episodes(tools, environment_factory, rollout_func)
        self._load(model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._teachers.attach(self.learner, self._examples.longest()[1])
        self._require_sight(*self._teachers.models)

    def _prepare(self) -> None:
        self._teachers.check_tokenizers(self.chat)
        super()._prepare()
        for row in range(len(self._prompts) if self._teachers.routed else 0):
            self._lesson(self._prompts, row)

    def _lesson(self, prompts: Prompts, row: int) -> DistillationRow:
        prompt = prompts[row]
        if not self._teachers.routed:
            return DistillationRow(prompt, ONLY)
        teacher_id = column(prompt.columns, "teacher_id")
        if teacher_id is None or name_for(teacher_id) not in self._teachers.models:
            known = ", ".join(name.removeprefix(name_for("")) for name in self._teachers.models)
            raise InputError(f"In {prompt.label}: 'teacher_id' is {teacher_id!r:.40}. Set it to one of: {known}.")
        return DistillationRow(prompt, name_for(teacher_id))

    def _algorithm(self) -> Distillation:
        collect, order = self._collector(), self._order() if self._split.held_out else self._whole_steps()
        measured = tuple(self._teachers.models) if self._teachers.routed else ()
        loss = DistillationLoss(Divergence(self.args.beta), collect.params.temperature, measured)
        sources = CompletionSources(collect, max_staleness=self._max_staleness, correct=self._stale_correction(collect))
        return Distillation(partial(self._lesson, self._prompts), order, sources, loss)

    def _whole_steps(self) -> Order:
        args, num_rows = self.args, len(self._prompts)
        size = min(args.rows_for_steps(1), num_rows)
        if left := num_rows % size:
            log.info(f"Each epoch leaves out {left} of {num_rows} prompts, too few for a step of {size}.")
        shuffle = bool(args.shuffle_dataset) and args.train_sampling_strategy == "random"
        return Order(num_rows, size, seed=args.order_seed, shuffle=shuffle, drop_last=True, reseed=False)
