"""The methods that learn from judged completions in the data: DPO, KTO, ORPO and CPO."""

from typing import Any, TypeVar

from transformers import TrainingArguments

from burnish.algorithms.preference import DPO, KTO, PrecomputedReference, Units
from burnish.chat import Chat
from burnish.configs.preference import CPOConfig, DPOConfig, KTOConfig, ORPOConfig
from burnish.data import EncodeSettings, Rows, as_rows
from burnish.data.formats.preferences import LabelledSequences
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.logs import warn_once
from burnish.trainers.loading import load_reference
from burnish.trainers.method import Method, Models
from burnish.trainers.optimizers import Optimizers
from burnish.trainers.trainer import Trainer
from burnish.training.predictions import PredictionSpec
from burnish.training.split import EvaluationSets, Split

_BALANCED = (1, 1.33)  # the desirable rows' total weight over the undesirable ones' (arXiv:2402.01306, eq. 9)
Config = TypeVar("Config", DPOConfig, KTOConfig)
FreeConfig = TypeVar("FreeConfig", ORPOConfig, CPOConfig)


class ReferenceMethod(Method[Config]):
    """A method with a reference, whose logprobs can be taken once for all rows so that it can be freed."""

    def __init__(self, args: Config, ref_model: Any = None) -> None:
        super().__init__(args)
        self.dropout, self._ref_model = not args.disable_dropout, ref_model
        self._precomputed: dict[str | None, tuple[Rows, PrecomputedReference]] = {}  # by the split's title
        self._is_freed = False

    @property
    def given_models(self) -> dict[str, Any]:
        return {"reference": self._ref_model}

    def load(self, learner: Learner, split: Split) -> Models:
        load_reference(learner, self.args, self._ref_model)
        self._ref_model = None  # the learner's must be its only holder, or freeing it would free nothing
        return Models(learner)

    def before_run(self, split: Split, held_out: EvaluationSets, models: Models) -> None:
        """Before the reference is freed, score every held-out set, also one that only `evaluate()` will read."""
        if self._is_freed or not self.args.precompute_ref_log_probs:
            return
        is_needed = self.args.evaluates_in_training
        for title, dataset in held_out.by_title.items():
            try:
                if is_needed or not as_rows(dataset).is_stream:  # a stream may be endless
                    self.algorithm(held_out.split(title, dataset), models)
            except InputError as error:
                if is_needed:
                    raise
                warn_once(f"{title} cannot be evaluated. {error}")
        models.learner.forget("reference")
        self._is_freed = True

    def _with_reference(self, units: Units, split: Split, learner: Learner) -> Units:
        """`units`, with the reference's logprobs if those are precomputed."""
        if not (self.args.precompute_ref_log_probs or self._is_freed):
            return units
        if split.title not in self._precomputed or self._precomputed[split.title][0] is not split.rows:
            if self._is_freed:
                raise InputError(
                    "precompute_ref_log_probs has freed the reference, so new rows cannot be scored. "
                    "Give them to the trainer as eval_dataset, and not as a stream, or leave that option out."
                )
            scored = PrecomputedReference(units, learner, show_bar=self.args.shows_bars)
            self._precomputed[split.title] = split.rows, scored
        return self._precomputed[split.title][1].covering(units)


class DPOMethod(ReferenceMethod[DPOConfig]):
    predictions = PredictionSpec("tokens", paired=True)

    def algorithm(self, split: Split, models: Models) -> DPO:
        pairs = self._with_reference(split.examples, split, models.learner)
        return DPO(pairs, self.order(split), self.args.make_loss(), _chosen_length(split))


class ReferenceFreeMethod(Method[FreeConfig]):
    """DPO's steps, under a loss that needs no second model."""

    predictions = PredictionSpec("tokens", paired=True)

    def __init__(self, args: FreeConfig, name: str) -> None:
        super().__init__(args)
        self.name, self.dropout = name, not args.disable_dropout

    def algorithm(self, split: Split, models: Models) -> DPO:
        return DPO(split.examples, self.order(split), self.args.make_loss(), _chosen_length(split))


class KTOMethod(ReferenceMethod[KTOConfig]):
    predictions = PredictionSpec("tokens")

    def __init__(self, args: KTOConfig, ref_model: Any = None) -> None:
        super().__init__(args, ref_model)
        self._block_size()  # refused here, not in the config, which `burnish inspect` reads too

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        split = super().prepare(rows, chat, settings)
        if not split.held_out:
            labels = split.examples.column("label")
            _check_balance(int((labels > 0).sum()), int((labels == 0).sum()), self.args)
        return split

    def algorithm(self, split: Split, models: Models) -> KTO:
        args, learner = self.args, models.learner
        limits = (args.resolve_max_length(self.context_length), learner.policy.max_positions)
        labelled = LabelledSequences(
            split.examples,
            seed=None if split.held_out or split.rows.is_stream else args.order_seed,
            block_size=self._block_size(),
            max_length=min(filter(None, limits), default=None),
            apart=split.held_out,
        )
        rows = self._with_reference(labelled, split, learner)
        return KTO(
            rows=rows,
            order=self.order(split, len(rows)),
            learner=learner,
            beta=args.beta,
            desirable_weight=args.desirable_weight,
            undesirable_weight=args.undesirable_weight,
            block_size=args.batch_size_over_ranks,
        )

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


class ReferenceTrainer(Trainer[Config]):
    """The constructor that DPO and KTO share."""

    _config_class: type[Config]
    _method_class: type[ReferenceMethod[Config]]

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Config | TrainingArguments | None = None,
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
        args = self._config(self._config_class, model, args, data_collator=data_collator)
        method = self._method_class(args, ref_model)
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
            compute_metrics=compute_metrics,
        )


class DPOTrainer(ReferenceTrainer[DPOConfig]):
    """Moves `model` towards each row's chosen completion and away from its rejected one.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class, _method_class = DPOConfig, DPOMethod


class KTOTrainer(ReferenceTrainer[KTOConfig]):
    """Moves `model` towards the completions labelled true and away from those labelled false.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class, _method_class = KTOConfig, KTOMethod


class ReferenceFreeTrainer(Trainer[FreeConfig]):
    """The constructor that ORPO and CPO share."""

    _config_class: type[FreeConfig]

    def __init__(
        self,
        model: Any = None,
        args: FreeConfig | TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        preprocess_logits_for_metrics: Any = None,
        peft_config: Any = None,
        compute_metrics: Any = None,
    ) -> None:
        if model is None or model_init is not None:
            raise InputError("Give model, as a name, a folder or an object. model_init is not supported.")
        args = self._config(self._config_class, model, args, data_collator=data_collator)
        super().__init__(
            model,
            ReferenceFreeMethod(args, self._config_class.__name__.removesuffix("Config")),
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )


class ORPOTrainer(ReferenceFreeTrainer[ORPOConfig]):
    """Fine-tunes `model` on each row's chosen side, and raises its odds over the rejected one's (arXiv:2403.07691)."""

    _config_class = ORPOConfig


class CPOTrainer(ReferenceFreeTrainer[CPOConfig]):
    """Fine-tunes `model` on each row's chosen completion, and contrasts it with the rejected one (arXiv:2401.08417).

    SimPO and AlphaPO are among its losses.
    """

    _config_class = CPOConfig


def _chosen_length(split: Split) -> float | None:
    """The mean targets of all chosen sides, if held out: their cross-entropy is then one mean over the whole set."""
    return float(split.examples.num_targets[0::2].mean()) if split.held_out else None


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
