"""From the names in a `GRPOConfig` to the loss and the credit that they stand for. It imports no learner."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from burnish.algorithms.credit import Credit, Estimator
from burnish.objectives import kl
from burnish.objectives.advantages import Scale
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.ratios import Level, Surrogate
from burnish.objectives.reductions import Reduction
from burnish.objectives.surrogates import (
    Cispo,
    Clip,
    ClipCov,
    Divergence,
    Imitation,
    ImportanceSampling,
    KLCov,
    RolloutIS,
    Sapo,
    TrustRegion,
    Vespo,
)

if TYPE_CHECKING:
    from burnish.configs.grpo import GRPOConfig

SURROGATES: dict[str, Callable[["GRPOConfig"], Surrogate]] = {
    "regular": lambda args: Clip(*args.epsilon_bounds, args.delta),
    "dual_clip": lambda args: Clip(*args.epsilon_bounds, args.clip_ratio_c or 3.0),
    "gspo": lambda args: Clip(*args.epsilon_bounds, args.delta),
    "cispo": lambda args: Cispo(
        cap=5.0 if args.epsilon_high is None else args.epsilon_high,
        floor=1 - args.cispo_eps_clip_low,
        from_sampler=args.cispo_anchor == "rollout",
    ),
    "sapo": lambda args: Sapo(args.sapo_temperature_pos, args.sapo_temperature_neg),
    "vespo": lambda args: Vespo(args.vespo_k_pos, args.vespo_lambda_pos, args.vespo_k_neg, args.vespo_lambda_neg),
    "dppo": lambda args: TrustRegion(
        cast(Divergence, args.divergence_type), *args.epsilon_bounds, args.clip_ratio_c or 20.0, args.divergence_topk
    ),
    "rollout_is": lambda args: RolloutIS(*args.epsilon_bounds),
    "importance_sampling": lambda _: ImportanceSampling(),
    "cross_entropy": lambda _: Imitation(),
    "clip_cov": lambda args: ClipCov(
        Clip(*args.epsilon_bounds, args.delta), args.clip_cov_ratio, args.clip_cov_lb, args.clip_cov_ub
    ),
    "kl_cov": lambda args: KLCov(args.kl_cov_frac, args.ppo_kl_coef),
}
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


def surrogate_name(args: "GRPOConfig") -> str:
    return args.policy_loss_type or LOSS_TYPES[args.loss_type][0]


def reduction(args: "GRPOConfig") -> Reduction:
    return REDUCTIONS[args.loss_reduction] if args.loss_reduction else LOSS_TYPES[args.loss_type][1]


def policy_loss(args: "GRPOConfig") -> PolicyLoss:
    name = surrogate_name(args)
    return PolicyLoss(
        SURROGATES[name](args),
        level="sequence_token" if name == "gspo" else cast(Level, args.importance_sampling_level),
        beta=0.0 if args.use_kl_in_reward else args.beta,
        kl_estimator=cast(kl.Estimator, args.kl_estimator_type),
        bias_correction=args.use_bias_correction_kl,
        top_entropy_quantile=args.top_entropy_quantile,
        off_policy_threshold=args.off_policy_mask_threshold,
        # The adaptive bonus waits for a step whose entropy was low.
        entropy_coef=0.0 if args.use_adaptive_entropy else args.entropy_coef or None,
        temperature=args.sampling_options()["temperature"],
    )


def credit(args: "GRPOConfig") -> Credit:
    each = args.multi_objective_aggregation == "normalize_then_sum"
    return Credit(
        estimator=cast(Estimator, args.advantage_estimator),
        scale="batch" if each else cast(Scale, args.scale_rewards),
        normalize_each_reward=each,
        gamma=args.gamma,
        lambd=args.lambd,
        whiten_advantages=args.advantage_batch_normalize,
    )
