"""Online DPO under TRL's name."""

import math
from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.online_dpo import OnlineDPO, OnlineDPOSettings
from burnish.configs.online_dpo import OnlineDPOConfig
from burnish.runtime.logs import warn_once
from burnish.trainers.base import Optimizers
from burnish.trainers.online import OnlineTrainer


class OnlineDPOTrainer(OnlineTrainer[OnlineDPOConfig]):
    """Samples two completions of each prompt, and moves `model` towards the one that `reward_funcs` prefer.

    The reference is `ref_model`, or else `model` as it is now.
    """

    _config_class = OnlineDPOConfig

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
        self._configure(model, args, data_collator=data_collator)
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self._use_episodes(tools, environment_factory, rollout_func)
        if reward_funcs is None:
            reward_funcs = self.args.reward_model_path
        elif self.args.reward_model_path is not None:
            warn_once("reward_model_path has no effect, since reward_funcs is given.")
        self._use_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        given = (model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        self._load(*given, dropout=not self.args.disable_dropout)
        self._load_reference(ref_model)

    def _prepare(self) -> None:
        super()._prepare()
        row, length = self._examples.longest()
        if length > (self.args.make_format(self._context).max_length or length):
            warn_once(
                f"With their tools, prompts have up to {length} tokens ({self._rows.label(row)}), more than "
                f"max_length={self.args.resolve_max_length(self._context)} has room for. None is cut, since it would "
                "lose the tools."
            )

    def _algorithm(self) -> OnlineDPO:
        args, betas, collect = self.args, tuple(self.args.beta), self._collector()
        if self._split.held_out:  # that of the latest step
            betas = (betas[: max(math.ceil(self.state.epoch), 1)][-1],)
        settings = OnlineDPOSettings(
            betas=betas,
            loss_type=args.loss_type,
            missing_eos_penalty=args.missing_eos_penalty or 0.0,
            max_staleness=self._max_staleness,
            correct=self._stale_correction(collect),
        )
        return OnlineDPO(self._prompts, self._order(), collect, settings)
