"""Supervised fine-tuning under TRL's name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.sft import SFT
from burnish.configs.sft import SFTConfig
from burnish.data import EncodeSettings, Examples, encode_rows
from burnish.data.formats.packing import PackedFormat
from burnish.objectives import CrossEntropy
from burnish.runtime.logs import log
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.trainers.optimizers import Recipe
from burnish.training.predictions import PredictionSpec


class SFTTrainer(BaseTrainer[SFTConfig]):
    """Trains `model` (a name, a folder or an object) to predict text, conversations or completions."""

    _config_class = SFTConfig
    _shown = PredictionSpec("targets")

    def __init__(
        self,
        model: Any,
        args: SFTConfig | TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: Recipe | None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        self._configure(
            model,
            args,
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            quantization_config=quantization_config,
        )
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self._formatting_func = formatting_func
        given = (model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._load(*given, recipe=optimizer_cls_and_kwargs, dropout=True)

    def _encode(self, effort: EncodeSettings) -> Examples:
        format = self.args.make_format(self._context, held_out=self._split.held_out)
        format = replace(format, formatting_func=self._formatting_func)
        examples = encode_rows(self._rows, self.chat, format, effort)
        if not isinstance(format, PackedFormat):
            return examples
        packs = format.pack(examples)
        if not self._split.held_out:
            size, lengths = format.pack_size, examples.lengths
            longer = lengths[lengths > size] if format.strategy == "bfd" else lengths[:0]
            full = (packs.report.num_tokens - (longer - size).sum()) / (len(packs) * size)
            alone = f" Of those, {len(longer):,} hold one longer row, whole." if len(longer) else ""
            log.info(f"The batch size counts packs: {len(packs):,} of {size} tokens, {full:.1%} full.{alone}")
        return packs

    def _algorithm(self) -> SFT:
        order = self._order(dataset_seed=self.args.dataset_order_seed)
        return SFT(self._examples, order, CrossEntropy(dynamic=self.args.loss_type == "dft"))
