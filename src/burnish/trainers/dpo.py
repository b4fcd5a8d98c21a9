"""Direct preference optimization under TRL's name."""

from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.dpo import DPO
from burnish.algorithms.precomputed import Precomputed
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.trainers.dpo_config import DPOConfig


class DPOTrainer(BaseTrainer[DPOConfig]):
    """Moves `model` towards each row's chosen completion and away from its rejected one.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class = DPOConfig
    _precomputed: Precomputed | None = None

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self._configure(
            model,
            args,
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            quantization_config=quantization_config,
        )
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
        self._load_reference(ref_model)

    def _algorithm(self) -> DPO:
        args, examples = self.args, self._examples
        if args.precompute_ref_log_probs and self._precomputed is None:
            self._precomputed = Precomputed(examples, self.learner, show_bar=not args.disable_tqdm)
        return DPO(self._precomputed.covering(examples) if self._precomputed else examples, self._order(), args._loss())
