"""Online DPO (arXiv:2402.04792)."""

import math
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.online_dpo import OnlineDPO
from burnish.chat import Chat
from burnish.configs.preference import OnlineDPOConfig
from burnish.data import EncodeSettings, Rows
from burnish.learner import Learner
from burnish.rollouts.rollouts import Rollouts
from burnish.runtime.logs import warn_once
from burnish.trainers.loading import load_reference, set_rewards
from burnish.trainers.method import Models
from burnish.trainers.online import OnlineMethod, make_rollouts
from burnish.trainers.optimizers import Optimizers
from burnish.trainers.trainer import Trainer
from burnish.training.split import Split


class OnlineDPOMethod(OnlineMethod[OnlineDPOConfig]):
    def __init__(self, args: OnlineDPOConfig, rollouts: Rollouts, ref_model: Any = None) -> None:
        super().__init__(args, rollouts)
        self.dropout, self._ref_model = not args.disable_dropout, ref_model

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        split = super().prepare(rows, chat, settings)
        row, length = split.examples.longest()
        if length > (split.format.max_length or length):
            warn_once(
                f"With their tools, prompts have up to {length} tokens ({rows.label(row)}), more than "
                f"max_length={self.args.resolve_max_length(self.context_length)} has room for. None is cut, since it "
                "would lose the tools."
            )
        return split

    @property
    def given_models(self) -> dict[str, Any]:
        return {"reference": self._ref_model}

    def load(self, learner: Learner, split: Split) -> Models:
        load_reference(learner, self.args, self._ref_model)
        self._ref_model = None  # the learner may hold a converted copy
        return Models(learner)

    def algorithm(self, split: Split, models: Models) -> OnlineDPO:
        args, betas, collect = self.args, tuple(self.args.beta), self.collector(split, models.learner)
        if split.held_out:  # that of the latest step
            betas = (betas[: max(math.ceil(self.rollouts.trainer_state.epoch), 1)][-1],)
        return OnlineDPO(
            prompts=split.prompts,
            order=self.order(split),
            collect=collect,
            betas=betas,
            loss_type=args.loss_type,
            missing_eos_penalty=args.missing_eos_penalty or 0.0,
            max_staleness=self.max_staleness(split),
            correct=self.stale_correction(split, models.learner, collect),
        )


class OnlineDPOTrainer(Trainer[OnlineDPOConfig]):
    """Samples two completions of each prompt, and moves `model` towards the one that `reward_funcs` prefer.

    The reference is `ref_model`, or else `model` as it is now.
    """

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        reward_funcs: Any = None,
        args: OnlineDPOConfig | TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        peft_config: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        preprocess_logits_for_metrics: Any = None,
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        args = self._config(OnlineDPOConfig, model, args, data_collator=data_collator)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        if reward_funcs is None:
            reward_funcs = args.reward_model_path
        elif args.reward_model_path is not None:
            warn_once("reward_model_path has no effect, since reward_funcs is given.")
        set_rewards(rollouts, args, reward_funcs, reward_processing_classes)
        method = OnlineDPOMethod(args, rollouts, ref_model)
        super().__init__(
            model,
            method,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
