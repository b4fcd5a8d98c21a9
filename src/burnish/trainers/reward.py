"""Training a reward model."""

import copy
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.preference import RewardModelling
from burnish.chat import Chat
from burnish.chat.loading import tokenizer_of
from burnish.configs.preference import RewardConfig
from burnish.data import EncodeSettings, Rows
from burnish.data.schema.columns import TOKENIZED_SIDES, column
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives.preference import RankingLoss
from burnish.rollouts.reward_models import ENDS_WITH_EOS
from burnish.trainers.method import Method, Models
from burnish.trainers.optimizers import Optimizers, Recipe
from burnish.trainers.trainer import Trainer
from burnish.training.predictions import PredictionSpec
from burnish.training.split import Split


class RewardMethod(Method[RewardConfig]):
    scalar_head = True
    predictions = PredictionSpec("none", paired=True)

    def __init__(self, args: RewardConfig) -> None:
        super().__init__(args)
        self.dropout, self._ends_with_eos = not args.disable_dropout, True

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        self._pad_id(chat)  # a mistake in pad_token shows before the wait for the rows
        return super().prepare(rows, chat, settings)

    def load(self, learner: Learner, split: Split) -> Models:
        tokenizer, config = tokenizer_of(split.chat.processing_class), learner.model.config
        if (pad := self._pad_id(split.chat)) >= learner.policy.vocab_size:
            raise InputError(f"The model has no embedding for the pad id {pad}. Set pad_token to another token.")
        # transformers finds a text's end by the config's pad id, so that must be the id that the tokenizer pads with.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(split.chat.eos_token_id)
        config.pad_token_id = config.get_text_config().pad_token_id = pad
        self._ends_with_eos = _ends_with_eos(split, pad)
        setattr(config, ENDS_WITH_EOS, self._ends_with_eos)
        return Models(learner)

    def algorithm(self, split: Split, models: Models) -> RewardModelling:
        loss = RankingLoss(self.args.center_rewards_coefficient or 0.0)
        return RewardModelling(split.examples, self.order(split), loss, self._pad_id(split.chat))

    def amend_tokenizer(self, chat: Chat, folder: Path) -> None:
        tokenizer = copy.copy(tokenizer_of(chat.processing_class))
        tokenizer.padding_side = "right"  # on the left, padding would shift the positions of the text
        tokenizer.init_kwargs = tokenizer.init_kwargs | {"padding_side": "right", ENDS_WITH_EOS: self._ends_with_eos}
        tokenizer.save_pretrained(folder)

    def _pad_id(self, chat: Chat) -> int:
        asked, added = self.args.pad_token, tokenizer_of(chat.processing_class).get_added_vocab()
        if asked is not None and asked not in added:
            raise InputError(f"pad_token {asked!r} is not one of the tokenizer's special tokens. Give one that is.")
        return chat.pad_token_id if asked is None else added[asked]


def _ends_with_eos(split: Split, pad: int) -> bool:
    """Whether a text is scored with the eos after it. burnish adds one, but ids that are given may lack it."""
    if all(column(split.rows.first(), chosen) is None for chosen, _ in TOKENIZED_SIDES):
        return True
    tokens, eos = split.examples.sequence(0).tokens, split.chat.eos_token_id
    return eos in (tokens[-1], *tokens[tokens != pad][-1:])


class RewardTrainer(Trainer[RewardConfig]):
    """Teaches `model` to score each row's chosen text above its rejected one.

    A causal language model given by name gets a new head with one output.
    """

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
        method = RewardMethod(self._config(RewardConfig, model, args, data_collator=data_collator))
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
