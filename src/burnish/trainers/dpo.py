"""Direct preference optimization under TRL's name."""

from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.preference import DPO
from burnish.configs.preference import DPOConfig
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.training.predictions import PredictionSpec


class DPOTrainer(BaseTrainer[DPOConfig]):
    """Moves `model` towards each row's chosen completion and away from its rejected one.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class = DPOConfig
    _shown = PredictionSpec("tokens", paired=True)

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
        self._configure(model, args, data_collator=data_collator, quantization_config=quantization_config)
        self.compute_metrics = compute_metrics
        given = (model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._load(*given, dropout=not self.args.disable_dropout)
        self._load_reference(ref_model)

    def _algorithm(self) -> DPO:
        args, examples = self.args, self._examples
        pairs = self._precomputed(examples) if args.precompute_ref_log_probs or self._freed_reference else examples
        chosen_length = float(examples.num_targets[0::2].mean()) if self._split.held_out else None
        return DPO(pairs, self._order(), args.make_loss(), chosen_length)
