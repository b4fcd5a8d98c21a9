"""Training a reward model, under TRL's name."""

import copy
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.preference import RewardModelling
from burnish.configs.preference import RewardConfig
from burnish.errors import InputError
from burnish.objectives.preference import RankingLoss
from burnish.rollouts.reward_models import ENDS_WITH_EOS
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.trainers.optimizers import Recipe
from burnish.training.predictions import PredictionSpec


class RewardTrainer(BaseTrainer[RewardConfig]):
    """Teaches `model` to score each row's chosen text above its rejected one.

    A causal language model given by name gets a new head with one output.
    """

    _config_class = RewardConfig
    _shown = PredictionSpec("none", paired=True)
    _scalar_head = True

    def __init__(
        self,
        model: Any,
        args: RewardConfig | TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: Recipe | None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self._configure(model, args, data_collator=data_collator, quantization_config=quantization_config)
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        given = (model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._load(*given, recipe=optimizer_cls_and_kwargs, dropout=not self.args.disable_dropout)
        # transformers finds a text's end by the config's pad id, so that must be the id that the tokenizer pads with.
        self._tokenizer.pad_token = self._tokenizer.convert_ids_to_tokens(self._pad)
        self._tokenizer.eos_token = self._tokenizer.convert_ids_to_tokens(self.chat.eos_token_id)
        self.model.config.pad_token_id = self.model.config.get_text_config().pad_token_id = self._pad
        setattr(self.model.config, ENDS_WITH_EOS, True)

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def _prepare(self) -> None:
        asked, added = self.args.pad_token, self._tokenizer.get_added_vocab()
        if asked is not None and asked not in added:
            raise InputError(f"pad_token {asked!r} is not one of the tokenizer's special tokens. Give one that is.")
        self._pad: int = self.chat.pad_token_id if asked is None else added[asked]
        super()._prepare()

    def _fit_to_model(self) -> None:
        super()._fit_to_model()
        if self._pad >= self.learner.policy.vocab_size:
            raise InputError(f"The model has no embedding for the pad id {self._pad}. Set pad_token to another token.")

    def _algorithm(self) -> RewardModelling:
        loss = RankingLoss(self.args.center_rewards_coefficient or 0.0)
        return RewardModelling(self._examples, self._order(), loss, self._pad)

    def _write_tokenizers(self, folder: Path) -> None:
        super()._write_tokenizers(folder)
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.padding_side = "right"  # on the left, padding would shift the positions of the text
        tokenizer.init_kwargs = tokenizer.init_kwargs | {"padding_side": "right", ENDS_WITH_EOS: True}
        tokenizer.save_pretrained(folder)
