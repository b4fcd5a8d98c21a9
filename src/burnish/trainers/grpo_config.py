"""The options of group relative policy optimization."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.errors import InputError
from burnish.trainers.config import option
from burnish.trainers.ledger import (
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Ledger,
    Values,
    honoured,
    number,
    one_of,
    refused,
    without_effect,
)
from burnish.trainers.online_config import OnlineConfig

_FINITE = number(lambda value: True, "a finite number")
_WEIGHTS = Values(
    lambda value: isinstance(value, list | tuple) and all(map(_FINITE.contains, value)), "a list of finite numbers"
)


def _needs(other: str) -> str:
    return f"No effect without {other}."


@dataclass
class GRPOConfig(OnlineConfig):
    """Options for `GRPOTrainer`, with the names and defaults of TRL's."""

    loss_type: str = option("dapo", "Average over tokens (dapo), completions (grpo) or a fixed length (dr_grpo).")
    beta: float = option(0.0, "Weight of the KL divergence from the starting model. 0: no reference is kept.")
    use_bias_correction_kl: bool = option(True, "Weight the KL term by the policy ratio.")
    epsilon: float = option(0.2, "How far the policy ratio may move from 1 before it is clipped.")
    epsilon_high: float | None = option(None, "The same, upwards. Unset: epsilon.")
    delta: float | None = option(None, "A cap on the ratio that also holds for negative advantages.")
    reward_weights: list[float] | None = option(None, "One weight for each reward function. Unset: all 1.")
    scale_rewards: str = option("group", "Divide advantages by the deviation of the group or the batch, or none.")
    mask_truncated_completions: bool = option(False, "Do not train on completions that the length limit cut off.")

    importance_sampling_level: str = option("token", "Where the policy ratio is taken: token.")
    multi_objective_aggregation: str = option("sum_then_normalize", "How rewards combine: sum_then_normalize.")
    cast_lm_head_to_fp32: bool = option(False, "Not supported: compute the output layer alone in float32.")
    top_entropy_quantile: float = option(1.0, "Not supported: train on the most uncertain tokens only.")
    off_policy_mask_threshold: float | None = option(None, "Not supported: skip completions that have drifted.")
    sync_ref_model: bool = option(False, "Not supported: move the reference towards the policy.")
    ref_model_mixup_alpha: float = option(0.6, _needs("sync_ref_model"))
    ref_model_sync_steps: int = option(512, _needs("sync_ref_model"))
    entropy_coef: float = option(0.0, "Not supported: reward entropy.")
    use_adaptive_entropy: bool = option(False, "Not supported: steer entropy towards a target.")
    entropy_coef_min: float = option(0.0, _needs("use_adaptive_entropy"))
    entropy_coef_max: float = option(1.0, _needs("use_adaptive_entropy"))
    entropy_coef_delta: float = option(0.005, _needs("use_adaptive_entropy"))
    entropy_target: float = option(0.2, _needs("use_adaptive_entropy"))
    sapo_temperature_neg: float = option(1.05, _needs("the sapo loss"))
    sapo_temperature_pos: float = option(1.0, _needs("the sapo loss"))
    vespo_k_pos: float = option(2.0, _needs("the vespo loss"))
    vespo_lambda_pos: float = option(3.0, _needs("the vespo loss"))
    vespo_k_neg: float = option(3.0, _needs("the vespo loss"))
    vespo_lambda_neg: float = option(2.0, _needs("the vespo loss"))
    max_tool_calling_iterations: int | None = option(None, _needs("tools"))
    vllm_importance_sampling_correction: bool = option(True, _needs("use_vllm"))
    vllm_importance_sampling_mode: str = option("sequence_mask", _needs("use_vllm"))
    vllm_importance_sampling_clip_max: float | None = option(3.0, _needs("use_vllm"))
    vllm_importance_sampling_clip_min: float | None = option(None, _needs("use_vllm"))
    vllm_importance_sampling_cap: float | None = option(None, _needs("use_vllm"))

    _ledger: ClassVar[Ledger] = (
        OnlineConfig._ledger
        | honoured("beta epsilon", NON_NEGATIVE)
        | honoured("epsilon_high", NON_NEGATIVE.or_none())
        | honoured("delta", POSITIVE.or_none())
        | honoured("reward_weights", _WEIGHTS.or_none())
        | honoured("scale_rewards", one_of("group", "batch", "none"))
        | honoured("use_bias_correction_kl mask_truncated_completions", SWITCH)
        | refused(
            "loss_type", 'Use "dapo", "grpo" or "dr_grpo".', unless=lambda value: value in ("dapo", "grpo", "dr_grpo")
        )
        | refused("importance_sampling_level", 'Use "token".')
        | refused("multi_objective_aggregation", 'Use "sum_then_normalize".')
        | refused("cast_lm_head_to_fp32", "Set bf16=False to compute everything in float32.")
        | refused(
            "top_entropy_quantile off_policy_mask_threshold sync_ref_model entropy_coef use_adaptive_entropy",
            "Leave it out, or write the method as a loss on burnish.Learner.",
        )
        | without_effect(
            """ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta
            entropy_target sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
            vespo_lambda_neg max_tool_calling_iterations vllm_importance_sampling_correction
            vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
            vllm_importance_sampling_cap"""
        )
    )

    def validate(self) -> None:
        # TRL also takes a bool here, which the command line hands over as a word.
        spelt = str(self.scale_rewards).lower()
        self.scale_rewards = {"true": "group", "false": "none"}.get(spelt, self.scale_rewards)
        super().validate()
        if self.loss_type == "dr_grpo" and self._sampling()["max_tokens"] is None:
            raise InputError('loss_type="dr_grpo" divides by max_completion_length. Set it to a number.')
