"""Supervised fine-tuning."""

import inspect
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from burnish.algorithms.base import Algorithm
from burnish.algorithms.collated import CollatedSFT, OwnLoss
from burnish.algorithms.collation import Collation, Collator, SurveyedExamples
from burnish.algorithms.sft import SFT
from burnish.chat import Chat
from burnish.configs.sft import SFTConfig
from burnish.data import EncodeSettings, Examples, Rows, SupervisedFormat, encode_rows
from burnish.data.collators import DataCollatorForLanguageModeling
from burnish.data.encoding.encode import named_stops
from burnish.data.formats.packing import PackedFormat, Packs
from burnish.distributed.mesh import Mesh
from burnish.errors import InputError
from burnish.learner.model_proxy import likelihood_loss, outputs_with_metrics
from burnish.model.load import base_model
from burnish.runtime.logs import log, warn_once
from burnish.trainers.method import Method, Models
from burnish.trainers.optimizers import Optimizers, Recipe
from burnish.trainers.trainer import Trainer
from burnish.training.predictions import PredictionSpec
from burnish.training.split import Split

_MASKING_OPTIONS = ("assistant_only_loss", "completion_only_loss")


@dataclass(frozen=True, eq=False, kw_only=True)
class CollatedSplit(Split):
    collation: Collation  # by the user's collator


class SFTMethod(Method[SFTConfig]):
    dropout = True
    predictions = PredictionSpec("targets")
    _padder: DataCollatorForLanguageModeling | None = None

    def __init__(
        self,
        args: SFTConfig,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        collator: Collator | None = None,
        own_loss: Callable[[], OwnLoss | None] = lambda: None,
    ) -> None:
        super().__init__(args)
        self._formatting_func, self.collator, self._own_loss = formatting_func, collator, own_loss

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        args, collator = self.args, self.collator
        passes_columns = collator is not None and not args.remove_unused_columns
        format = args.make_format(self.context_length, held_out=settings.held_out)
        format = replace(format, formatting_func=self._formatting_func, passes_columns=passes_columns)
        if rows.is_prepared:
            cut = format.max_length, format.truncation_mode
            format = SupervisedFormat(*cut, prepared=True, passes_columns=passes_columns)
        if collator is not None and not self.shows_tokens(rows):
            return self._leave_to(collator, rows, chat, format, settings)
        # A pack has many rows, so a collator is given only its tokens.
        is_one_row = collator is not None and not isinstance(format, PackedFormat)
        keeps_columns = is_one_row and passes_columns
        is_tokenized = is_one_row and not isinstance(rows.first().get("input_ids", ""), str)  # as it is in a CSV file
        taken = rows.holder() if rows.is_stream and (keeps_columns or is_tokenized) else None
        examples = encode_rows(rows, chat, format, settings, on_chunk=None if taken is None else taken.keep)
        if isinstance(format, PackedFormat):
            unpacked, examples = examples, format.pack(examples)
            if not settings.held_out:
                _report_packs(examples, unpacked, format)
        if collator is None:
            return Split(rows, chat, format, settings, examples)
        if examples.media_rows:
            raise InputError(
                "data_collator would not be given the images in these rows' messages. To give it the rows as they "
                'are, set dataset_kwargs={"skip_prepare_dataset": True}.'
            )
        length = (format.max_length or math.inf) if is_tokenized else None
        collation = Collation(collator, rows if taken is None else taken, examples, keeps_columns, length)
        return CollatedSplit(rows, chat, format, settings, examples, collation=collation)

    def shows_tokens(self, rows: Rows) -> bool:
        leaves_images = self.collator is not None and rows.first().keys() & {"image", "images"}
        return not (self.args.skips_preparation or leaves_images)

    def algorithm(self, split: Split, models: Models) -> Algorithm:
        args, own_loss = self.args, self._own_loss()
        noise = 0.0 if split.held_out else args.neftune_noise_alpha or 0.0
        if not (isinstance(split, CollatedSplit) or own_loss or noise):
            return SFT(split.examples, self.order(split, dataset_seed=args.dataset_order_seed), args.make_loss())
        batch_size = self._batch_size(split.settings)
        split = replace(split, step_rows=split.step_rows or batch_size * models.learner.mesh.data_size)
        by_row = isinstance(split.examples, SurveyedExamples) and split.examples.by_row
        return CollatedSFT(
            collation=self._collation(split),
            order=self.order(split, dataset_seed=args.dataset_order_seed),
            batch_size=batch_size,
            loss=args.make_loss(),
            stop_tokens=split.chat.stop_tokens,
            own_loss=own_loss,
            neftune_alpha=noise,
            placeholders=models.learner.policy.vision.placeholders if by_row else None,
            held_out=split.held_out,
        )

    def dataloader(self, split: Split, mesh: Mesh) -> DataLoader[Any]:
        """This rank's padded batches of the first epoch."""
        args, collation, size = self.args, self._collation(split), self._batch_size(split.settings)
        if split.examples.media_rows:
            raise InputError("Rows with images have a dataloader only if you give a data_collator.")
        order = self.order(split, dataset_seed=args.dataset_order_seed)
        rows = [row for number in range(order.batches_per_epoch) for row in order.batch(number)]
        batches = [rows[start : start + size] for start in range(0, len(rows), size)][mesh.data_rank :: mesh.data_size]
        numbers: Any = range(len(split.examples))
        return DataLoader(numbers, batch_sampler=batches, collate_fn=lambda indices: collation(indices).inputs)

    def default_collator(self, chat: Chat) -> DataCollatorForLanguageModeling:
        """Always the same one, so that a program can change its settings."""
        self._padder = self._padder or DataCollatorForLanguageModeling(chat.pad_token_id, self.args.padding_free)
        return self._padder

    def _batch_size(self, settings: EncodeSettings) -> int:
        return self.args.per_device_eval_batch_size if settings.held_out else self.args.per_device_train_batch_size

    def _collation(self, split: Split) -> Collation:
        if isinstance(split, CollatedSplit):
            return split.collation
        collator, examples = self.default_collator(split.chat), split.examples
        if examples.media_rows:  # each row keeps its own images
            return Collation(replace(collator, padding_free=False), split.rows, examples)
        return Collation(collator, split.rows, examples, joins_packs=isinstance(examples, Packs))

    def _leave_to(
        self, collator: Collator, rows: Rows, chat: Chat, format: SupervisedFormat, settings: EncodeSettings
    ) -> Split:
        """Prepare nothing, since the collator makes the tokens and the labels."""
        args, reason = self.args, "data_collator is given these rows as they are"
        if isinstance(format, PackedFormat) or format.formatting_func:
            raise InputError(f"{reason}, so they can be neither packed nor formatted. Leave that option out.")
        unread = [name for name in _MASKING_OPTIONS if getattr(args, name)]
        for name in unread + ["max_length"] * (isinstance(args.max_length, int) and not format.prepared):
            warn_once(f"{name} has no effect, since {reason}.")
        collation = Collation(collator, rows.by_number(settings.stream_rows), None, not args.remove_unused_columns)
        examples = collation.survey(self._batch_size(settings), named_stops(chat))
        return CollatedSplit(rows, chat, format, settings, examples, collation=collation)


class SFTTrainer(Trainer[SFTConfig]):
    """Trains `model` (a name, a folder or an object) to predict text, conversations or completions."""

    _method: SFTMethod
    _overridable = Trainer._overridable | {"compute_loss"}
    compute_loss_func: Callable[..., Tensor] | None = None
    loss_is_scaled_for_ga: bool | None = None  # whether a step's losses are added. None: if they are given a count
    model_accepts_loss_kwargs = True  # whether they are given one. The constructor asks the model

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
        args = self._config(SFTConfig, model, args)
        self.compute_loss_func = compute_loss_func
        # Losses append their figures to TRL's `_metrics`. A subclass that replaces it keeps them for itself.
        self._metrics = self._appended = {mode: defaultdict[str, list[float]](list) for mode in ("train", "eval")}
        _check_loss_function(compute_loss_func, args)
        trainer = weakref.proxy(self)  # so that deleting the trainer frees its memory at once
        method = SFTMethod(args, formatting_func, _checked(data_collator), lambda: trainer._own_loss())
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
        self.model_accepts_loss_kwargs = _accepts_loss_kwargs(base_model(self.model))

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return a padded batch's loss. Unless this is overridden or `compute_loss_func` is set, no batch is padded."""
        count, func = None if num_items_in_batch is None else float(num_items_in_batch), self.compute_loss_func
        if func is None:
            loss, outputs = likelihood_loss(model, inputs, self.args.make_loss(), count, needs_outputs=return_outputs)
        else:
            outputs = outputs_with_metrics(model, inputs, self.args.make_loss())
            loss = func(outputs, inputs.get("labels"), num_items_in_batch=num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    @property
    def data_collator(self) -> Collator:
        return self._method.collator or self._method.default_collator(self.chat)

    @data_collator.setter
    def data_collator(self, collator: Collator | None) -> None:
        earlier, self._method.collator = self._method.collator, _checked(collator)
        try:
            self.train_dataset = self._splits.train_dataset
        except BaseException:
            self._method.collator = earlier
            raise
        self._splits.held_out.forget()

    def get_train_dataloader(self) -> DataLoader[Any]:
        """This rank's batches of the first epoch, as `data_collator` pads them. Training does not read it."""
        if self._splits.train is None:
            raise InputError("train_dataset is missing, so there are no batches to load. Assign it first.")
        return self._method.dataloader(self._splits.train, self.learner.mesh)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        return self._method.dataloader(self._splits.one_held_out(eval_dataset), self.learner.mesh)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self.get_eval_dataloader(test_dataset)

    def _own_loss(self) -> OwnLoss | None:
        _check_loss_function(func := self.compute_loss_func, self.args)
        if func is None and getattr(self.compute_loss, "__func__", None) is SFTTrainer.compute_loss:
            return None
        is_scaled = True if self.loss_is_scaled_for_ga is None and func else self.loss_is_scaled_for_ga
        return OwnLoss(self.compute_loss, self.model_accepts_loss_kwargs or func is not None, is_scaled, self._appended)


def _checked(collator: Any) -> Collator | None:
    if not (collator is None or callable(collator)):
        raise InputError("data_collator cannot be called. Give a function that makes a batch of a list of rows.")
    return collator


def _check_loss_function(func: Any, args: SFTConfig) -> None:
    if func is not None and not callable(func):
        raise InputError("compute_loss_func cannot be called. Give a function of outputs, labels, num_items_in_batch.")
    if func is not None and (args.loss_type == "dft" or args.label_smoothing_factor):
        option = "loss_type" if args.loss_type == "dft" else "label_smoothing_factor"
        raise InputError(f"compute_loss_func replaces the loss that {option} chooses. Leave one of them out.")


def _accepts_loss_kwargs(model: Any) -> bool:
    """Tell whether transformers would give this model's loss `num_items_in_batch`."""
    parameters = inspect.signature(model.forward).parameters.values()
    return bool(getattr(model, "accepts_loss_kwargs", any(each.kind is each.VAR_KEYWORD for each in parameters)))


def _report_packs(packs: Examples, unpacked: Examples, format: PackedFormat) -> None:
    size, lengths = format.pack_size, unpacked.lengths
    longer = lengths[lengths > size] if format.strategy == "bfd" else lengths[:0]
    full = (packs.report.num_tokens - (longer - size).sum()) / (len(packs) * size)
    alone = f" Of those, {len(longer):,} hold one longer row, whole." if len(longer) else ""
    log.info(f"The batch size counts packs: {len(packs):,} of {size} tokens, {full:.1%} full.{alone}")
