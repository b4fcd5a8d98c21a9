"""The options of GRPO and its close relatives: TRL's, and further pieces under SkyRL's names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, cast, get_args

from burnish.algorithms.credit import Credit, Estimator
from burnish.algorithms.selection import MEASURES
from burnish.configs.base import KL_PENALTY, ReferenceOptions
from burnish.configs.importance_sampling import ImportanceSamplingOptions
from burnish.configs.online import OnlineConfig, PolicyOptions, scale_name
from burnish.configs.options import inherited, option
from burnish.configs.rules import Needs, Refused, Values, at_least, needs_option, needs_value, one_of, text
from burnish.configs.types import FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, UnitFloat
from burnish.errors import InputError
from burnish.objectives import ratios, surrogates
from burnish.objectives.advantages import Scale
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.ratios import Level, Surrogate
from burnish.objectives.reductions import Reduction
from burnish.objectives.surrogates import Clip, Divergence
from burnish.runtime.logs import warn_once

SURROGATES: dict[str, Callable[["GRPOConfig"], Surrogate]] = {
    "regular": lambda args: Clip(*args.epsilon_bounds, args.delta),
    "dual_clip": lambda args: Clip(*args.epsilon_bounds, args.clip_ratio_c or 3.0),
    "gspo": lambda args: Clip(*args.epsilon_bounds, args.delta),
    "cispo": lambda args: surrogates.Cispo(
        cap=5.0 if args.epsilon_high is None else args.epsilon_high,
        floor=1 - args.cispo_eps_clip_low,
        from_sampler=args.cispo_anchor == "rollout",
    ),
    "sapo": lambda args: surrogates.Sapo(args.sapo_temperature_pos, args.sapo_temperature_neg),
    "vespo": lambda args: surrogates.Vespo(
        args.vespo_k_pos, args.vespo_lambda_pos, args.vespo_k_neg, args.vespo_lambda_neg
    ),
    "dppo": lambda args: surrogates.TrustRegion(
        cast(Divergence, args.divergence_type), *args.epsilon_bounds, args.clip_ratio_c or 20.0, args.divergence_topk
    ),
    "rollout_is": lambda args: surrogates.RolloutIS(*args.epsilon_bounds),
    "importance_sampling": lambda _: surrogates.ImportanceSampling(),
    "cross_entropy": lambda _: surrogates.Imitation(),
    "clip_cov": lambda args: surrogates.ClipCov(
        Clip(*args.epsilon_bounds, args.delta), args.clip_cov_ratio, args.clip_cov_lb, args.clip_cov_ub
    ),
    "kl_cov": lambda args: surrogates.KLCov(args.kl_cov_frac, args.ppo_kl_coef),
}
# Each of TRL's loss types is a policy term together with a way of averaging.
LOSS_TYPES: dict[str, tuple[str, Reduction]] = {
    "dapo": ("regular", "generation"),
    "grpo": ("regular", "sequence"),
    "bnpo": ("regular", "token"),
    "dr_grpo": ("regular", "constant"),
    "luspo": ("regular", "sum"),
    "cispo": ("cispo", "generation"),
    "sapo": ("sapo", "sequence"),
    "vespo": ("vespo", "generation"),
}
REDUCTIONS: dict[str, Reduction] = {
    "token_mean": "token",
    "token_mean_legacy": "token",
    "sequence_mean": "sequence",
    "seq_mean_token_sum_norm": "constant",
    "prompt_mean": "prompt",
}


def _term(*names: str, words: str, only_warns: bool = False) -> Needs:
    """Makes the need that the policy term is one of these."""
    return Needs(lambda args: surrogate_name(args) in names, words, only_warns)


_USE_EPSILON = ("regular", "dual_clip", "gspo", "clip_cov", "dppo", "rollout_is")
_NO_OWN_CAP = _term("regular", "gspo", "clip_cov", words="a loss that clips and has no cap of its own")
_OWN_CAP = _term("dual_clip", "dppo", words="policy_loss_type dual_clip or dppo")
_FIXED_LEVEL = ("vespo", "dppo", "gspo", "cross_entropy")
_ANY_LEVEL = Needs(lambda args: surrogate_name(args) not in _FIXED_LEVEL, "a loss that has a choice of ratios")
_CISPO = _term("cispo", words="the cispo loss")
_SAPO = _term("sapo", words="the sapo loss", only_warns=True)
_VESPO = _term("vespo", words="the vespo loss", only_warns=True)
_DPPO = needs_value("policy_loss_type", "dppo")
_TOP_K = Needs(lambda args: args.divergence_type.startswith("topk"), "divergence_type topk_tv or topk_kl")
_CLIP_COV = needs_value("policy_loss_type", "clip_cov")
_KL_COV = needs_value("policy_loss_type", "kl_cov")


@dataclass
class PolicyLossOptions:
    """The policy term of the loss, and how it is averaged."""

    loss_type: Annotated[str, one_of(*LOSS_TYPES)] = option(
        "dapo", f"A policy term with its way of averaging: {', '.join(LOSS_TYPES)}."
    )
    policy_loss_type: Annotated[str | None, one_of(*SURROGATES)] = option(None, "A policy term to replace loss_type's.")
    loss_reduction: Annotated[str | None, one_of(*REDUCTIONS)] = option(
        None, "A way of averaging to replace loss_type's."
    )
    importance_sampling_level: Annotated[str, one_of("token", "sequence"), _ANY_LEVEL] = option(
        "token", "Take a policy ratio for each token, or one for each sequence."
    )
    delta: Annotated[PositiveFloat | None, _NO_OWN_CAP] = option(
        None, "A cap on the policy ratio that also holds for negative advantages."
    )
    clip_ratio_c: Annotated[PositiveFloat | None, _OWN_CAP] = option(
        None, "The cap on the policy ratio. Unset: 3 in dual_clip, and 20 in dppo."
    )
    cispo_eps_clip_low: Annotated[UnitFloat, _CISPO] = option(
        1.0, "cispo's weight is at least 1 minus this, and at most epsilon_high or 5."
    )
    cispo_anchor: Annotated[str, one_of("old", "rollout"), _CISPO] = option(
        "old", "Whose logprobs cispo's ratio starts from: old or rollout (the sampler's)."
    )
    sapo_temperature_pos: Annotated[PositiveFloat, _SAPO] = option(
        1.0, "How sharply sapo's gate closes under a positive advantage."
    )
    sapo_temperature_neg: Annotated[PositiveFloat, _SAPO] = option(
        1.05, "How sharply sapo's gate closes under a negative advantage."
    )
    vespo_k_pos: Annotated[FiniteFloat, _VESPO] = option(2.0, "The ratio's power in vespo, for a positive advantage.")
    vespo_lambda_pos: Annotated[FiniteFloat, _VESPO] = option(
        3.0, "How fast vespo's weight decays for large ratios, under a positive advantage."
    )
    vespo_k_neg: Annotated[FiniteFloat, _VESPO] = option(3.0, "The ratio's power in vespo, for a negative advantage.")
    vespo_lambda_neg: Annotated[FiniteFloat, _VESPO] = option(
        2.0, "How fast vespo's weight decays for large ratios, under a negative advantage."
    )
    divergence_type: Annotated[str, one_of(*get_args(Divergence)), _DPPO] = option(
        "binary_tv", "What dppo's epsilons bound: binary_tv, binary_kl, topk_tv, topk_kl."
    )
    divergence_topk: Annotated[PositiveInt, _TOP_K] = option(
        20, "How many of the sampler's likeliest tokens a topk divergence compares."
    )
    clip_cov_ratio: Annotated[UnitFloat, _CLIP_COV] = option(0.0002, "The share of tokens that clip_cov drops.")
    clip_cov_lb: Annotated[FiniteFloat, _CLIP_COV] = option(1.0, "The lowest covariance that clip_cov may drop.")
    clip_cov_ub: Annotated[FiniteFloat, _CLIP_COV] = option(5.0, "The highest covariance that clip_cov may drop.")
    kl_cov_frac: Annotated[UnitFloat, _KL_COV] = option(0.2, "The share of tokens that get kl_cov's KL penalty.")
    ppo_kl_coef: Annotated[NonNegativeFloat, _KL_COV] = option(1.0, "Weight of kl_cov's KL from the old logprobs.")
    top_entropy_quantile: UnitFloat = option(1.0, "Train on this share of each batch's tokens, the most uncertain.")
    off_policy_mask_threshold: NonNegativeFloat | None = option(
        None, "Skip a completion with a negative advantage if its mean logprob has fallen by this much."
    )

    def make_reduction(self) -> Reduction:
        return REDUCTIONS[self.loss_reduction] if self.loss_reduction else LOSS_TYPES[self.loss_type][1]


_ADAPTIVE_KL = needs_value("kl_ctrl_type", "adaptive")
_AdaptiveEntropy = Annotated[FiniteFloat, needs_option("use_adaptive_entropy", only_warns=True)]


@dataclass
class RegularizationOptions:
    """The penalty for KL from the reference, and the bonus for entropy."""

    use_bias_correction_kl: bool = option(True, "Weight the KL term by the policy ratio.")
    kl_estimator_type: Annotated[str, one_of(*get_args(ratios.Estimator)), KL_PENALTY] = option(
        "k3", "How KL is estimated."
    )
    use_kl_in_reward: Annotated[bool, KL_PENALTY] = option(False, "Charge the KL to the reward, and not to the loss.")
    kl_ctrl_type: Annotated[str, one_of("fixed", "adaptive"), needs_option("use_kl_in_reward")] = option(
        "fixed", "adaptive moves beta until the KL in the reward meets kl_target."
    )
    kl_target: Annotated[PositiveFloat, _ADAPTIVE_KL] = option(0.1, "The KL per token that an adaptive beta aims at.")
    kl_horizon: Annotated[PositiveInt, _ADAPTIVE_KL] = option(
        10000, "An adaptive beta moves by about a fifth, at most, in this many completions."
    )
    entropy_coef: FiniteFloat = option(0.0, "Weight of a bonus for entropy.")
    use_adaptive_entropy: bool = option(False, "Pay the entropy bonus only below entropy_target, and adapt its weight.")
    entropy_target: _AdaptiveEntropy = option(0.2, "The mean entropy, in nats, below which entropy_coef rises.")
    entropy_coef_delta: _AdaptiveEntropy = option(0.005, "How much entropy_coef rises or falls at each step.")
    entropy_coef_min: _AdaptiveEntropy = option(0.0, "The lowest that entropy_coef falls to.")
    entropy_coef_max: _AdaptiveEntropy = option(1.0, "The highest that entropy_coef rises to.")


_GAE = needs_value("advantage_estimator", "gae")
_GROUPS = Needs(lambda args: args.num_generations > 1, "num_generations of 2 or more")
_GROUP_BASELINE = Needs(lambda args: args.compares_groups, "advantage_estimator grpo, rloo or maxrl")
_RETURNS = Needs(lambda args: not args.compares_groups, "advantage_estimator reinforce++ or gae")
_SUMMED = Needs(
    lambda args: args.advantage_estimator == "grpo" and args.multi_objective_aggregation == "sum_then_normalize",
    'advantage_estimator="grpo" and sum_then_normalize',
)


@dataclass
class AdvantageOptions:
    """How rewards become advantages, and the critic that gae needs for it."""

    advantage_estimator: Annotated[str, one_of(*get_args(Estimator))] = option("grpo", "How rewards become advantages.")
    scale_rewards: Annotated[str, one_of("group", "batch", "none"), _SUMMED] = option(
        "group", "Divide advantages by the deviation of the group or the batch, or by none."
    )
    multi_objective_aggregation: Annotated[str, one_of("sum_then_normalize", "normalize_then_sum"), _GROUPS] = option(
        "sum_then_normalize", "Normalize the sum of the rewards, or each reward alone."
    )
    advantage_batch_normalize: Annotated[bool, _GROUP_BASELINE] = option(
        False, "Give advantages mean 0 and variance 1 over the batch's tokens."
    )
    gamma: Annotated[UnitFloat, _RETURNS] = option(1.0, "The discount from one token to the next.")
    lambd: Annotated[UnitFloat, _GAE] = option(1.0, "GAE's lambda: 1 trusts the rewards alone, 0 the critic alone.")
    critic_model_name_or_path: Annotated[str | None, text(), _GAE] = option(
        None, "The critic. Unset: a copy of the model under a new head."
    )
    critic_learning_rate: Annotated[NonNegativeFloat | None, _GAE] = option(
        None, "The critic's peak learning rate. Unset: the model's."
    )
    value_clip: Annotated[PositiveFloat | None, _GAE] = option(0.2, "How far the critic's value may move unclipped.")

    @property
    def compares_groups(self) -> bool:
        return self.advantage_estimator in ("grpo", "rloo", "maxrl")

    def make_credit(self) -> Credit:
        each = self.multi_objective_aggregation == "normalize_then_sum"
        return Credit(
            estimator=cast(Estimator, self.advantage_estimator),
            scale="batch" if each else cast(Scale, self.scale_rewards),
            normalize_each_reward=each,
            gamma=self.gamma,
            lambd=self.lambd,
            whiten_advantages=self.advantage_batch_normalize,
        )


@dataclass
class SelectionOptions:
    """Which completions and groups are trained on. A group is flat if all of its rewards are equal."""

    num_remains_in_group: Annotated[int | None, at_least(2)] = option(
        None, "Train on this many completions of each group, chosen by group_filter."
    )
    group_filter: Annotated[str | None, one_of(*MEASURES), needs_option("num_remains_in_group")] = option(
        None, "What chooses the completions that remain: shortest or reward_per_token."
    )
    dynamic_sampling_type: Annotated[str | None, one_of("filter", "replace"), _GROUPS] = option(
        None, "In place of flat groups, sample others (filter) or copy others (replace)."
    )
    max_sample_batches: Annotated[PositiveInt, needs_option("dynamic_sampling_type")] = option(
        30, "The most batches that are sampled to fill one."
    )
    min_replace_ratio: Annotated[UnitFloat, needs_value("dynamic_sampling_type", "replace")] = option(
        0.3, "Go on sampling until more than this share of a batch's groups is not flat."
    )
    zero_variance_filter: Annotated[bool, _GROUPS] = option(False, "Leave flat groups out of the loss and its count.")
    replay_buffer_size: Annotated[NonNegativeInt, _GROUPS] = option(0, "Earlier groups kept to stand in for flat ones.")


@dataclass
class GRPOConfig(
    SelectionOptions,
    AdvantageOptions,
    RegularizationOptions,
    PolicyLossOptions,
    ImportanceSamplingOptions,
    PolicyOptions,
    ReferenceOptions,
    OnlineConfig,
):
    """Options for `GRPOTrainer`. Those that TRL has keep its names and defaults, and the others start switched off."""

    num_generations: PositiveInt = inherited()
    epsilon: Annotated[float, _term(*_USE_EPSILON, words="a loss that clips")] = inherited()
    epsilon_high: Annotated[float | None, _term(*_USE_EPSILON, "cispo", words="a loss that clips")] = inherited()
    cast_lm_head_to_fp32: bool = option(
        False, "Compute the head in float32. It needs bf16=False, which widens every layer."
    )

    def validate(self) -> None:
        self.scale_rewards = scale_name(self.scale_rewards)
        super().validate()
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise InputError(message)

    def make_surrogate(self) -> Surrogate:
        """Builds the surrogate that the options name. A subclass may return one of its own."""
        return SURROGATES[surrogate_name(self)](self)

    def uncorrected_loss(self) -> PolicyLoss:
        """Builds the loss, to which `make_loss` adds any correction for the sampler."""
        name = surrogate_name(self)
        return PolicyLoss(
            self.make_surrogate(),
            level="sequence_token" if name == "gspo" else cast(Level, self.importance_sampling_level),
            beta=0.0 if self.use_kl_in_reward else self.beta,
            kl_estimator=cast(ratios.Estimator, self.kl_estimator_type),
            bias_correction=self.use_bias_correction_kl,
            top_entropy_quantile=self.top_entropy_quantile,
            off_policy_threshold=self.off_policy_mask_threshold,
            # The adaptive bonus waits for a step whose entropy was low.
            entropy_coef=0.0 if self.use_adaptive_entropy else self.entropy_coef or None,
            temperature=self.sampling_options()["temperature"],
        )

    def _conflicts(self) -> list[tuple[object, str]]:
        """Pairs each combination of options that cannot be served with its message."""
        own_term, own_reduction = LOSS_TYPES[self.loss_type]
        return [
            (
                self.num_generations == 1 and self.compares_groups,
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
                self.make_reduction() == "constant" and self.sampling_options()["max_tokens"] is None,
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
                self.cast_lm_head_to_fp32 and (self.bf16 is not False or bool(self.fp16)),
                "cast_lm_head_to_fp32 cannot widen the output layer alone. Set bf16=False, without fp16, to compute "
                "all in float32.",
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


def surrogate_name(options: PolicyLossOptions) -> str:
    return options.policy_loss_type or LOSS_TYPES[options.loss_type][0]


_NOT_DPPO = Refused('Set it to "dppo", or use GRPOTrainer.', unless=lambda value: value == "dppo")


# The three variants only change defaults, and keep every option of `GRPOConfig`.
@dataclass
class DPPOConfig(GRPOConfig):
    """Options for `DPPOTrainer`, with the defaults of TRL 1.8."""

    policy_loss_type: Annotated[str | None, _NOT_DPPO] = option("dppo", "The policy term, which is always dppo.")
    epsilon: float = option(0.15, "The divergence from the sampler at which a falling token is left alone.")
    epsilon_high: float | None = option(0.15, "The divergence from the sampler at which a rising token is left alone.")
    clip_ratio_c: float | None = option(20.0, "The cap on the ratio to the sampler.")
    use_bias_correction_kl: bool = inherited(False)
    max_completion_length: int | None = inherited(256)


@dataclass
class GFPOConfig(GRPOConfig):
    """Options for `GFPOTrainer`, with the defaults of TRL 1.7."""

    use_bias_correction_kl: bool = inherited(False)
    max_completion_length: int | None = inherited(256)

    def validate(self) -> None:
        super().validate()
        if self.num_remains_in_group is None:
            warn_once("num_remains_in_group is unset, so nothing is filtered: this is plain GRPO.")


@dataclass
class GRPOWithReplayBufferConfig(GRPOConfig):
    """Options for `GRPOWithReplayBufferTrainer`."""

    replay_buffer_size: int = inherited(64)

    def validate(self) -> None:
        super().validate()
        if not self.replay_buffer_size:
            warn_once("replay_buffer_size is 0, so nothing is replayed: this is plain GRPO.")


def _is_range(value: object) -> bool:
    if not isinstance(value, list | tuple) or not all(isinstance(end, int | float) for end in value):
        return False
    return len(value) == 2 and value[0] < value[1]


@dataclass
class RLOOConfig(ImportanceSamplingOptions, PolicyOptions, ReferenceOptions, OnlineConfig):
    """Options for `RLOOTrainer`, with the names and defaults of TRL's."""

    num_generations: int = inherited(2)
    beta: float = option(0.05, "The price of KL from the starting model, taken from the reward. 0: no reference.")
    normalize_advantages: bool = option(False, "Divide advantages by their deviation over the generation batch.")
    reward_clip_range: Annotated[list[float] | None, Values(_is_range, "two numbers, the lower first")] = option(
        None, "The lowest and highest reward that counts."
    )

    def uncorrected_loss(self) -> PolicyLoss:
        return PolicyLoss(
            Clip(*self.epsilon_bounds), level="product", temperature=self.sampling_options()["temperature"]
        )
