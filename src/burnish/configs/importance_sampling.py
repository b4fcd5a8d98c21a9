"""The options that correct a policy gradient for its sampler: TRL's for vLLM servers, and SkyRL's for any sampler."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from burnish.configs.online import OnlineConfig
from burnish.configs.options import option
from burnish.configs.rules import Needs, needs_value, one_of
from burnish.configs.types import NonNegativeFloat, PositiveFloat
from burnish.errors import InputError
from burnish.objectives.mismatch import Bounds, Correction, Scope, Support, stale_scope
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Clip, ClipCov

_MODES = one_of("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_SCOPES: dict[str, Scope] = {"token": "token", "sequence": "product"}

_SERVERS = Needs(
    lambda args: _corrects_servers(args, args.uncorrected_loss()),
    "vLLM servers and vllm_importance_sampling_correction, nor where max_staleness, tis_ratio_type or the "
    "loss itself corrects for the sampler",
    only_warns=True,
)
_RATIO = Needs(lambda args: args.uncorrected_loss().surrogate.reads_ratio, "a loss that has a ratio")
_OLD_ANCHOR = Needs(
    lambda args: not args.uncorrected_loss().surrogate.from_sampler,
    "a loss whose own ratio does not start from the sampler",
)
_TOKEN_TIS = Needs(
    lambda args: _tis_scope(args, args.uncorrected_loss()) in ("token", "geometric"), 'tis_ratio_type="token"'
)
_SEQUENCE_TIS = Needs(lambda args: _tis_scope(args, args.uncorrected_loss()) == "product", 'tis_ratio_type="sequence"')
_GEOMETRIC = needs_value("sequence_mask_metric", "geometric")
_PRODUCT = needs_value("sequence_mask_metric", "product")
_Threshold = Annotated[PositiveFloat | None, _RATIO]


@dataclass
class ImportanceSamplingOptions(OnlineConfig):
    """Weights and masks that correct for the sampler. A ratio here is the learner's probability over the sampler's."""

    vllm_importance_sampling_correction: bool = option(True, "With vLLM servers, weigh the loss by the ratio to them.")
    vllm_importance_sampling_mode: Annotated[str, _MODES, _SERVERS] = option(
        "sequence_mask",
        "Whether the ratio to a server is a token's or a completion's, and is cut or masked at its bounds.",
    )
    vllm_importance_sampling_clip_max: Annotated[PositiveFloat | None, _SERVERS] = option(
        3.0, "The upper bound on the ratio to a server."
    )
    vllm_importance_sampling_clip_min: Annotated[NonNegativeFloat | None, _SERVERS] = option(
        None, "The lower bound on the ratio to a server."
    )
    vllm_importance_sampling_cap: Annotated[PositiveFloat | None, _SERVERS] = option(
        None, "The older name of vllm_importance_sampling_clip_max."
    )

    tis_ratio_type: Annotated[str | None, one_of(*_SCOPES), _RATIO, _OLD_ANCHOR] = option(
        None, "Weigh the loss by each token's or each completion's ratio to any sampler."
    )
    token_tis_ratio_clip_high: Annotated[PositiveFloat, _TOKEN_TIS] = option(2.0, "The cap on a token's weight.")
    sequence_tis_ratio_clip_high: Annotated[PositiveFloat, _SEQUENCE_TIS] = option(
        5.0, "The cap on a completion's weight."
    )
    sequence_mask_metric: Annotated[str | None, one_of("geometric", "product"), _RATIO] = option(
        None, "Drop completions by the geometric mean or the product of their tokens' ratios."
    )
    geo_mask_low: Annotated[NonNegativeFloat, _GEOMETRIC] = option(0.99, "The lowest geometric mean that is kept.")
    geo_mask_high: Annotated[PositiveFloat, _GEOMETRIC] = option(1.01, "The highest geometric mean that is kept.")
    product_mask_low: Annotated[NonNegativeFloat, _PRODUCT] = option(0.5, "The lowest product of ratios that is kept.")
    product_mask_high: Annotated[PositiveFloat, _PRODUCT] = option(2.0, "The highest product of ratios that is kept.")
    outlier_token_is_threshold_low: _Threshold = option(None, "Drop a completion if any token's ratio is below this.")
    outlier_token_is_threshold_high: _Threshold = option(None, "Drop a completion if any token's ratio is above this.")
    token_mask_is_threshold_low: _Threshold = option(None, "Drop a token whose ratio is below this.")
    token_mask_is_threshold_high: _Threshold = option(None, "Drop a token whose ratio is above this.")

    def uncorrected_loss(self) -> PolicyLoss:
        """Builds the method's own loss. Each config that has this group defines it."""
        raise NotImplementedError

    def make_loss(self) -> PolicyLoss:
        """Builds the method's loss with the corrections that these options ask for."""
        loss = self.uncorrected_loss()
        for name in ("geo_mask", "product_mask", "outlier_token_is_threshold", "token_mask_is_threshold"):
            if not (bounds := _bounds(self, name, "token")).low <= 1 <= bounds.high:
                raise InputError(
                    f"{name}_low and {name}_high would drop the tokens on which sampler and learner agree. "
                    "Put 1 between them."
                )
        if self.max_staleness and not loss.surrogate.reads_ratio:
            raise InputError(
                "This loss has no ratio, so it cannot correct a stale sample. Choose another, or set max_staleness=0."
            )
        correction = _correction(self, loss)
        if correction and correction.weight and correction.weight.scope != "token" and loss.surrogate.takes_factors:
            remedy = (
                'tis_ratio_type="token"'
                if self.tis_ratio_type
                else "vllm_importance_sampling_mode to token_truncate or token_mask"
            )
            raise InputError(
                f"This loss multiplies the ratios of a completion itself, so it needs a correction for each token. "
                f"Set {remedy}."
            )
        return replace(loss, correction=correction, sampler_support=_support(self, loss))

    def _check_sampler_logprobs(self) -> None:
        """Replaces `OnlineConfig`'s check, since these losses can be normalised over the tokens a server drew from."""
        self.make_loss()


def _correction(options: ImportanceSamplingOptions, loss: PolicyLoss) -> Correction | None:
    weight, masks = None, _masks(options)
    if scope := _tis_scope(options, loss):
        cap = options.sequence_tis_ratio_clip_high if scope == "product" else options.token_tis_ratio_clip_high
        weight = Bounds(scope, high=cap)
    elif _corrects_servers(options, loss):
        weight = _vllm_bounds(options)
        if options.vllm_importance_sampling_mode.endswith("mask"):
            weight, masks = Bounds(weight.scope), [weight, *masks]
    return Correction(weight, tuple(masks)) if weight or masks else None


def _tis_scope(options: ImportanceSamplingOptions, loss: PolicyLoss) -> Scope | None:
    """Chooses the scope of truncated importance sampling, which stale samples under a clipped loss always get.

    If the ratio were clipped against an old sampler, the tokens that recent steps have already improved would fall
    outside the clip range and get no gradient. So the clip stays around the learner, and the ratio becomes a weight.
    """
    if options.tis_ratio_type:
        return _SCOPES[options.tis_ratio_type]
    return stale_scope(loss.level) if options.max_staleness and isinstance(loss.surrogate, Clip | ClipCov) else None


def _corrects_servers(options: ImportanceSamplingOptions, loss: PolicyLoss) -> bool:
    """Says whether TRL's correction for vLLM servers applies. It does not where another corrects for the sampler."""
    is_corrected = loss.surrogate.from_sampler or options.max_staleness or options.tis_ratio_type
    is_asked_for = options.uses_vllm_servers and options.vllm_importance_sampling_correction
    return bool(is_asked_for and loss.surrogate.reads_ratio and not is_corrected)


def _vllm_bounds(options: ImportanceSamplingOptions) -> Bounds:
    high, cap = options.vllm_importance_sampling_clip_max, options.vllm_importance_sampling_cap
    if cap is not None and high not in (3.0, cap):
        raise InputError("vllm_importance_sampling_cap is the older name of the clip_max option. Set only one.")
    scope = _SCOPES[options.vllm_importance_sampling_mode.partition("_")[0]]
    bounds = Bounds(scope, options.vllm_importance_sampling_clip_min or 0.0, cap or high or math.inf)
    if bounds.low >= bounds.high:
        raise InputError("vllm_importance_sampling_clip_min leaves no room below the upper bound. Lower it.")
    return bounds


def _masks(options: ImportanceSamplingOptions) -> list[Bounds]:
    masks = [
        _bounds(options, "outlier_token_is_threshold", "every_token"),
        _bounds(options, "token_mask_is_threshold", "token"),
    ]
    if options.sequence_mask_metric == "geometric":
        masks.append(_bounds(options, "geo_mask", "geometric"))
    elif options.sequence_mask_metric == "product":
        masks.append(_bounds(options, "product_mask", "product"))
    return [mask for mask in masks if mask != Bounds(mask.scope)]


def _bounds(options: ImportanceSamplingOptions, name: str, scope: Scope) -> Bounds:
    return Bounds(scope, getattr(options, f"{name}_low") or 0.0, getattr(options, f"{name}_high") or math.inf)


def _support(options: ImportanceSamplingOptions, loss: PolicyLoss) -> Support:
    """Says which tokens the sampler's logprobs are normalised over, and refuses those that cannot be reproduced."""
    filters, penalties = options.server_distortions()
    if not (filters or penalties):
        return "vocabulary"
    if not (remedies := _ways_to_ignore_sampler(options, loss)):
        return "unknown"
    otherwise = f"or else {' and '.join(remedies)}"
    if penalties:
        raise InputError(
            "A server's logprobs include repetition_penalty and the learner's do not, so their ratio would bias "
            f"the gradient. Leave it out, {otherwise}."
        )
    if "top_k" not in filters:
        raise InputError(
            f"With {filters[0]}, the learner must know which tokens a server drew from, and vLLM tells only under "
            f"top_k. Set top_k as well, to 512 say, {otherwise}."
        )
    return "candidates"


def _ways_to_ignore_sampler(options: ImportanceSamplingOptions, loss: PolicyLoss) -> list[str]:
    """Lists the changes that it would take for nothing to depend on the sampler's logprobs."""
    switch = options.vllm_importance_sampling_correction and loss.surrogate.reads_ratio
    reasons = {
        "choose a loss whose ratio does not start from the sampler": loss.surrogate.from_sampler,
        "set max_staleness=0": options.max_staleness and loss.needs_old_logprobs,
        "leave out tis_ratio_type": options.tis_ratio_type,
        "leave out sequence_mask_metric and the thresholds on the ratio": _masks(options),
        "leave out off_policy_mask_threshold": loss.off_policy_threshold is not None,
        "set vllm_importance_sampling_correction=False": switch,
    }
    return [remedy for remedy, holds in reasons.items() if holds]
