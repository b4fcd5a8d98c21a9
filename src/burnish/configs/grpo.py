"""The options of group relative policy optimization: TRL's, and further pieces under SkyRL's names."""

from dataclasses import dataclass
from typing import ClassVar, get_args

from burnish.algorithms.credit import Estimator
from burnish.algorithms.selection import MEASURES
from burnish.configs.base import Condition, option
from burnish.configs.grpo_choices import LOSS_TYPES, REDUCTIONS, SURROGATES, policy_loss, reduction, surrogate_name
from burnish.configs.importance_sampling import MismatchConfig
from burnish.configs.options import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Ledger,
    Values,
    at_least,
    honoured,
    one_of,
)
from burnish.configs.policy import PolicyConfig, scale_name
from burnish.configs.reference import SHARE
from burnish.errors import InputError
from burnish.objectives import kl
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Divergence

_CLIPPED = ("regular", "dual_clip", "gspo", "clip_cov")


@dataclass
class GRPOConfig(MismatchConfig, PolicyConfig):
    """Options for `GRPOTrainer`. Those that TRL has keep its names and defaults, and the others start switched off."""

    loss_type: str = option("dapo", f"A policy term with its way of averaging: {', '.join(LOSS_TYPES)}.")
    policy_loss_type: str | None = option(None, f"Another policy term: {', '.join(SURROGATES)}.")
    loss_reduction: str | None = option(None, f"Another way of averaging: {', '.join(REDUCTIONS)}.")
    importance_sampling_level: str = option("token", "A policy ratio for each token, or one for each sequence.")
    delta: float | None = option(None, "A cap on the ratio that also holds for negative advantages.")
    clip_ratio_c: float | None = option(None, "The cap on the ratio in dual_clip and dppo. Unset: 3 and 20.")
    cispo_eps_clip_low: float = option(1.0, "cispo's weight is at least 1 minus this, and at most epsilon_high or 5.")
    cispo_anchor: str = option("old", "Whose logprobs cispo's ratio starts from: old or rollout (the sampler's).")
    sapo_temperature_pos: float = option(1.0, "How sharply sapo's gate closes under a positive advantage.")
    sapo_temperature_neg: float = option(1.05, "The same under a negative one.")
    vespo_k_pos: float = option(2.0, "The power of the ratio in vespo's weight, under a positive advantage.")
    vespo_lambda_pos: float = option(3.0, "How fast that weight decays for large ratios.")
    vespo_k_neg: float = option(3.0, "The power under a negative advantage.")
    vespo_lambda_neg: float = option(2.0, "The decay under a negative advantage.")
    divergence_type: str = option("binary_tv", f"What dppo's epsilons bound: {', '.join(get_args(Divergence))}.")
    divergence_topk: int = option(20, "How many of the sampler's likeliest tokens a topk divergence compares.")
    clip_cov_ratio: float = option(0.0002, "The share of tokens that clip_cov drops.")
    clip_cov_lb: float = option(1.0, "The lowest covariance of a token that it may drop.")
    clip_cov_ub: float = option(5.0, "The highest.")
    kl_cov_frac: float = option(0.2, "The share of tokens that kl_cov ties to their old logprobs.")
    ppo_kl_coef: float = option(1.0, "The strength of that tie.")
    top_entropy_quantile: float = option(1.0, "Train on this share of each batch's tokens, the most uncertain.")
    off_policy_mask_threshold: float | None = option(None, "Skip losers whose mean logprob has fallen this much.")

    use_bias_correction_kl: bool = option(True, "Weight the KL term by the policy ratio.")
    kl_estimator_type: str = option("k3", f"How KL is estimated: {', '.join(get_args(kl.Estimator))}.")
    use_kl_in_reward: bool = option(False, "Take the KL from the reward, instead of adding it to the loss.")
    kl_ctrl_type: str = option("fixed", "fixed, or adaptive to move beta until the KL in the reward meets kl_target.")
    kl_target: float = option(0.1, "The KL for each token that the adaptive beta aims at.")
    kl_horizon: int = option(10000, "beta moves by about a fifth, at most, in this many completions.")
    entropy_coef: float = option(0.0, "Weight of a bonus for entropy.")
    use_adaptive_entropy: bool = option(False, "Pay the bonus only below entropy_target, and adapt its weight.")
    entropy_target: float = option(0.2, "The mean entropy, in nats, below which the weight rises.")
    entropy_coef_delta: float = option(0.005, "How much the weight rises or falls at each step.")
    entropy_coef_min: float = option(0.0, "The lowest that it falls to.")
    entropy_coef_max: float = option(1.0, "The highest that it rises to.")

    advantage_estimator: str = option("grpo", f"From rewards to advantages: {', '.join(get_args(Estimator))}.")
    scale_rewards: str = option("group", "Divide advantages by the deviation of the group or the batch, or none.")
    multi_objective_aggregation: str = option("sum_then_normalize", "Or normalize_then_sum, for each reward alone.")
    advantage_batch_normalize: bool = option(False, "Give advantages mean 0 and variance 1 over the batch's tokens.")
    gamma: float = option(1.0, "The discount for each token, in reinforce++ and gae.")
    lambd: float = option(1.0, "gae's trust in sampled returns: 1 is all, and 0 takes the critic's next value.")
    critic_model_name_or_path: str | None = option(None, "gae's critic. Unset: a copy of the model.")
    critic_learning_rate: float | None = option(None, "The critic's peak learning rate. Unset: the model's.")
    value_clip: float | None = option(0.2, "How far a value may move before its error is clipped.")

    num_remains_in_group: int | None = option(None, "Train on this many of each group, chosen by group_filter.")
    group_filter: str | None = option(None, f"Which completions remain: {' or '.join(MEASURES)}.")
    dynamic_sampling_type: str | None = option(None, "For flat groups, sample (filter) or copy (replace) others.")
    max_sample_batches: int = option(30, "The most batches that dynamic sampling draws to fill one.")
    min_replace_ratio: float = option(0.3, "replace samples on until more than this share of a batch varies.")
    zero_variance_filter: bool = option(False, "Leave flat groups out of the loss and of its count of tokens.")
    replay_buffer_size: int = option(0, "Earlier groups kept to stand in for flat ones.")

    cast_lm_head_to_fp32: bool = option(False, "Needs bf16=False, which computes every layer in float32.")

    _ledger: ClassVar[Ledger] = (
        MismatchConfig._ledger
        | PolicyConfig._ledger
        | honoured("loss_type", one_of(*LOSS_TYPES))
        | honoured("policy_loss_type", one_of(*SURROGATES).or_none())
        | honoured("loss_reduction", one_of(*REDUCTIONS).or_none())
        | honoured("importance_sampling_level", one_of("token", "sequence"))
        | honoured("cispo_anchor", one_of("old", "rollout"))
        | honoured("divergence_type", one_of(*get_args(Divergence)))
        | honoured("kl_estimator_type", one_of(*get_args(kl.Estimator)))
        | honoured("kl_ctrl_type", one_of("fixed", "adaptive"))
        | honoured("advantage_estimator", one_of(*get_args(Estimator)))
        | honoured("scale_rewards", one_of("group", "batch", "none"))
        | honoured("multi_objective_aggregation", one_of("sum_then_normalize", "normalize_then_sum"))
        | honoured("group_filter", one_of(*MEASURES).or_none())
        | honoured("dynamic_sampling_type", one_of("filter", "replace").or_none())
        | honoured("critic_model_name_or_path", Values(lambda value: isinstance(value, str), "a string").or_none())
        | honoured("delta clip_ratio_c value_clip", POSITIVE.or_none())
        | honoured("off_policy_mask_threshold critic_learning_rate", NON_NEGATIVE.or_none())
        | honoured("sapo_temperature_pos sapo_temperature_neg kl_target", POSITIVE)
        | honoured("vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg clip_cov_lb clip_cov_ub", FINITE)
        | honoured("entropy_coef entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max", FINITE)
        | honoured("ppo_kl_coef", NON_NEGATIVE)
        | honoured("cispo_eps_clip_low clip_cov_ratio kl_cov_frac gamma lambd min_replace_ratio", SHARE)
        | honoured("top_entropy_quantile", SHARE)
        | honoured("num_generations divergence_topk kl_horizon max_sample_batches", at_least(1))
        | honoured("num_remains_in_group", at_least(2).or_none())
        | honoured("replay_buffer_size", at_least(0))
        | honoured("use_bias_correction_kl use_kl_in_reward use_adaptive_entropy", SWITCH)
        | honoured("advantage_batch_normalize zero_variance_filter cast_lm_head_to_fp32", SWITCH)
    )

    def validate(self) -> None:
        self.scale_rewards = scale_name(self.scale_rewards)
        super().validate()
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise InputError(message)

    def _uncorrected_loss(self) -> PolicyLoss:
        return policy_loss(self)

    @property
    def _compares_groups(self) -> bool:
        return self.advantage_estimator in ("grpo", "rloo", "maxrl")

    def _conflicts(self) -> list[tuple[object, str]]:
        own_term, own_reduction = LOSS_TYPES[self.loss_type]
        return [
            (
                self.num_generations == 1 and self._compares_groups,
                'num_generations=1 leaves nothing to compare. Make it 2 or more, or use advantage_estimator="gae".',
            ),
            (
                (self.num_remains_in_group or 0) >= self.num_generations,
                f"num_remains_in_group would keep all of num_generations={self.num_generations}. Lower it.",
            ),
            (
                (self.policy_loss_type and own_term != "regular")
                or (self.loss_reduction and own_term == "regular" and own_reduction != "generation"),
                f"policy_loss_type or loss_reduction overrides loss_type={self.loss_type!r}. Leave loss_type out.",
            ),
            (
                reduction(self) == "constant" and self.sampling_options()["max_tokens"] is None,
                f"{self.loss_reduction or self.loss_type!r} divides by max_completion_length. Set it to a number.",
            ),
            (
                self.advantage_estimator == "maxrl"
                and (self.use_kl_in_reward or self.multi_objective_aggregation == "normalize_then_sum"),
                'advantage_estimator="maxrl" needs rewards of 0 or more. Leave out use_kl_in_reward and '
                "multi_objective_aggregation.",
            ),
            (
                self.use_adaptive_entropy and self.entropy_coef_min > self.entropy_coef_max,
                "entropy_coef_min is above entropy_coef_max. Swap them.",
            ),
            (
                self.cast_lm_head_to_fp32 and self.bf16 is not False,
                "cast_lm_head_to_fp32 cannot widen the output layer alone. Set bf16=False to compute all in float32.",
            ),
            (
                self.max_staleness and self.divergence_type.startswith("topk"),
                f"divergence_type={self.divergence_type!r} scores the sampler's likeliest tokens with the weights that "
                "sampled, which a stale sample has outlived. Use binary_tv or binary_kl, or set max_staleness=0.",
            ),
            (
                self.uses_vllm_servers and self.divergence_type.startswith("topk"),
                f"divergence_type={self.divergence_type!r} needs the probabilities of the sampler's likeliest tokens, "
                "and vLLM servers are not asked for those. Use binary_tv or binary_kl.",
            ),
            (self.clip_cov_lb >= self.clip_cov_ub, "clip_cov_lb leaves no room below clip_cov_ub. Lower it."),
        ]

    def _requirements(self) -> list[Condition]:
        term, estimator = surrogate_name(self), self.advantage_estimator
        bounded = term in (*_CLIPPED, "dppo", "rollout_is")
        summed = self.multi_objective_aggregation == "sum_then_normalize"
        return [
            *super()._requirements(),
            ("epsilon", bounded, "a loss that clips"),
            ("epsilon_high", bounded or term == "cispo", "a loss that clips"),
            ("delta", term in _CLIPPED and term != "dual_clip", "a loss that clips and has no cap of its own"),
            (
                "importance_sampling_level",
                term not in ("vespo", "dppo", "gspo", "cross_entropy"),
                "a loss that has a choice of ratios",
            ),
            ("clip_ratio_c", term in ("dual_clip", "dppo"), "policy_loss_type dual_clip or dppo"),
            ("cispo_eps_clip_low cispo_anchor", term == "cispo", "the cispo loss"),
            ("divergence_type", term == "dppo", 'policy_loss_type="dppo"'),
            ("divergence_topk", self.divergence_type.startswith("topk"), "divergence_type topk_tv or topk_kl"),
            ("clip_cov_ratio clip_cov_lb clip_cov_ub", term == "clip_cov", 'policy_loss_type="clip_cov"'),
            ("kl_cov_frac ppo_kl_coef", term == "kl_cov", 'policy_loss_type="kl_cov"'),
            ("kl_estimator_type use_kl_in_reward", self.beta, "beta above 0"),
            ("kl_ctrl_type", self.use_kl_in_reward, "use_kl_in_reward"),
            ("kl_target kl_horizon", self.kl_ctrl_type == "adaptive", 'kl_ctrl_type="adaptive"'),
            ("scale_rewards", estimator == "grpo" and summed, 'advantage_estimator="grpo" and sum_then_normalize'),
            ("advantage_batch_normalize", self._compares_groups, "advantage_estimator grpo, rloo or maxrl"),
            ("gamma", not self._compares_groups, "advantage_estimator reinforce++ or gae"),
            (
                "lambd critic_model_name_or_path critic_learning_rate value_clip",
                estimator == "gae",
                'advantage_estimator="gae"',
            ),
            ("group_filter", self.num_remains_in_group, "num_remains_in_group"),
            (
                "dynamic_sampling_type zero_variance_filter replay_buffer_size multi_objective_aggregation",
                self.num_generations > 1,
                "num_generations of 2 or more",
            ),
            ("max_sample_batches", self.dynamic_sampling_type, "dynamic_sampling_type"),
            ("min_replace_ratio", self.dynamic_sampling_type == "replace", 'dynamic_sampling_type="replace"'),
        ]

    def _tunings(self) -> list[Condition]:
        term = surrogate_name(self)
        return [
            *super()._tunings(),
            ("sapo_temperature_pos sapo_temperature_neg", term == "sapo", "the sapo loss"),
            ("vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg", term == "vespo", "the vespo loss"),
            (
                "entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max",
                self.use_adaptive_entropy,
                "use_adaptive_entropy",
            ),
        ]
