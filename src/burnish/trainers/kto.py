"""Kahneman-Tversky optimization under TRL's name."""

from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.precomputed import Units
from burnish.algorithms.preference import KTO, KTOSettings
from burnish.configs.preference import KTOConfig
from burnish.data.formats.preferences import Labelled
from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.training.predictions import PredictionSpec

_BALANCED = (1, 1.33)  # the desirable rows' total weight over the undesirable ones' (arXiv:2402.01306, eq. 9)


class KTOTrainer(BaseTrainer[KTOConfig]):
    """Moves `model` towards the completions labelled true and away from those labelled false.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class = KTOConfig
    _shown = PredictionSpec("tokens")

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
        self._configure(model, args, data_collator=data_collator, quantization_config=quantization_config)
        self.compute_metrics = compute_metrics
        self._block_size()  # refused here, not in the config, which `burnish inspect` reads too
        given = (model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._load(*given, dropout=not self.args.disable_dropout)
        self._load_reference(ref_model)

    def _block_size(self) -> int | None:
        """How many rows share a KL estimate, if the loss has one."""
        if self.args.loss_type != "kto":
            return None
        if self.args.batch_size_over_ranks < 2:
            raise InputError(
                "KTO estimates the KL from other rows of the batch, so per_device_train_batch_size must be 2 or more. "
                'Raise it, which takes no memory, or set loss_type="apo_zero_unpaired".'
            )
        return self.args.batch_size_over_ranks

    def _prepare(self) -> None:
        super()._prepare()
        if not self._split.held_out:
            labels = self._examples.column("label")
            _check_balance(int((labels > 0).sum()), int((labels == 0).sum()), self.args)

    def _algorithm(self) -> KTO:
        args, held_out = self.args, self._split.held_out
        rows: Units = Labelled(
            self._examples,
            seed=None if held_out or self._rows.is_stream else args.order_seed,
            block_size=self._block_size(),
            max_length=min(
                filter(None, (args.resolve_max_length(self._context), self.learner.policy.max_positions)), default=None
            ),
            apart=held_out,
        )
        if args.precompute_ref_log_probs or self._freed_reference:
            rows = self._precomputed(rows)
        settings = KTOSettings(
            beta=args.beta,
            desirable_weight=args.desirable_weight,
            undesirable_weight=args.undesirable_weight,
            block_size=args.batch_size_over_ranks,
        )
        return KTO(rows, self._order(len(rows)), self.learner, settings)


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
