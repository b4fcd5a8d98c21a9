"""Kahneman-Tversky optimization under TRL's name."""

from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.kto import KTO, KTOSettings
from burnish.algorithms.precomputed import Precomputed, Units
from burnish.data import Order
from burnish.data.labelled import Labelled
from burnish.errors import InputError
from burnish.notices import warn_once
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.trainers.kto_config import KTOConfig

_BALANCED = (1, 1.33)  # the desirable rows' total weight over the undesirable ones' (arXiv:2402.01306, eq. 9)


class KTOTrainer(BaseTrainer[KTOConfig]):
    """Moves `model` towards the completions labelled true and away from those labelled false.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class = KTOConfig
    _precomputed: Precomputed | None = None

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: KTOConfig | TrainingArguments | None = None,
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
        self._block_size()  # refused here, not in the config, which `burnish inspect` reads too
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

    def _block_size(self) -> int | None:
        """How many rows share a KL estimate, if the loss has one."""
        if self.args.loss_type != "kto":
            return None
        if self.args.per_device_train_batch_size < 2:
            raise InputError(
                "KTO estimates the KL from other rows of the batch, so per_device_train_batch_size must be 2 or more. "
                'Raise it, which takes no memory, or set loss_type="apo_zero_unpaired".'
            )
        return self.args.per_device_train_batch_size

    def _prepare(self) -> None:
        super()._prepare()
        labels = self._examples.column("label")
        _check_balance(int((labels > 0).sum()), int((labels == 0).sum()), self.args)

    def _algorithm(self) -> KTO:
        args, is_stream = self.args, self._rows.is_stream
        rows: Units = Labelled(
            self._examples,
            seed=None if is_stream else args._order_seed,
            block_size=self._block_size(),
            max_length=min(filter(None, (args.max_length, self.learner.policy.max_positions)), default=None),
        )
        if args.precompute_ref_log_probs and self._precomputed is None:
            self._precomputed = Precomputed(rows, self.learner, show_bar=not args.disable_tqdm)
        order = Order(
            len(rows),
            args.per_device_train_batch_size * args.gradient_accumulation_steps,
            seed=args._order_seed,
            shuffle=args.train_sampling_strategy == "random" and not is_stream,
            drop_last=args.dataloader_drop_last,
            micro_batch_size=args.per_device_train_batch_size,
        )
        settings = KTOSettings(
            beta=args.beta,
            desirable_weight=args.desirable_weight,
            undesirable_weight=args.undesirable_weight,
            block_size=args.per_device_train_batch_size,
        )
        return KTO(self._precomputed.covering(rows) if self._precomputed else rows, order, self.learner, settings)


def _check_balance(good: int, bad: int, args: KTOConfig) -> None:
    if not (good and bad):
        warn_once(f"Every completion is labelled {'true' if good else 'false'}. KTO works best with both labels.")
        return
    low, high = (ratio * args.undesirable_weight * bad / good for ratio in _BALANCED)
    if good != bad and not round(low, 2) <= args.desirable_weight <= round(high, 2):
        least, most = (args.desirable_weight * good / bad / ratio for ratio in reversed(_BALANCED))
        warn_once(
            f"{good:,} completions are desirable and {bad:,} undesirable, and their weights do not make up for it. "
            f"Set desirable_weight between {low:.2f} and {high:.2f}, or undesirable_weight between {least:.2f} and "
            f"{most:.2f}."
        )
