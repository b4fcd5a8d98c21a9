"""Supervised fine-tuning."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.sft import SFT
from burnish.chat import Chat
from burnish.configs.sft import SFTConfig
from burnish.data import EncodeSettings, Examples, Rows, encode_rows
from burnish.data.formats.packing import PackedFormat
from burnish.objectives import CrossEntropy
from burnish.runtime.logs import log
from burnish.trainers.method import Method, Models
from burnish.trainers.optimizers import Optimizers, Recipe
from burnish.trainers.trainer import Trainer
from burnish.training.predictions import PredictionSpec
from burnish.training.split import Split


class SFTMethod(Method[SFTConfig]):
    dropout = True
    predictions = PredictionSpec("targets")

    def __init__(self, args: SFTConfig, formatting_func: Callable[[dict[str, Any]], str] | None = None) -> None:
        super().__init__(args)
        self._formatting_func = formatting_func

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        format = self.args.make_format(self.context_length, held_out=settings.held_out)
        format = replace(format, formatting_func=self._formatting_func)
        examples = encode_rows(rows, chat, format, settings)
        if isinstance(format, PackedFormat):
            unpacked, examples = examples, format.pack(examples)
            if not settings.held_out:
                _report_packs(examples, unpacked, format)
        return Split(rows, chat, format, settings, examples)

    def algorithm(self, split: Split, models: Models) -> SFT:
        order = self.order(split, dataset_seed=self.args.dataset_order_seed)
        return SFT(split.examples, order, CrossEntropy(dynamic=self.args.loss_type == "dft"))


class SFTTrainer(Trainer[SFTConfig]):
    """Trains `model` (a name, a folder or an object) to predict text, conversations or completions."""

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
        args = self._config(SFTConfig, model, args, data_collator=data_collator, compute_loss_func=compute_loss_func)
        method = SFTMethod(args, formatting_func)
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
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )


def _report_packs(packs: Examples, unpacked: Examples, format: PackedFormat) -> None:
    size, lengths = format.pack_size, unpacked.lengths
    longer = lengths[lengths > size] if format.strategy == "bfd" else lengths[:0]
    full = (packs.report.num_tokens - (longer - size).sum()) / (len(packs) * size)
    alone = f" Of those, {len(longer):,} hold one longer row, whole." if len(longer) else ""
    log.info(f"The batch size counts packs: {len(packs):,} of {size} tokens, {full:.1%} full.{alone}")
