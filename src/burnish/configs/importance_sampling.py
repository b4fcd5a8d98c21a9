"""The options that correct a policy gradient for its sampler: TRL's for vLLM servers, and SkyRL's for any sampler."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from burnish.configs.base import Condition, option
from burnish.configs.online import OnlineConfig
from burnish.configs.options import NON_NEGATIVE, POSITIVE, SWITCH, Ledger, honoured, one_of
from burnish.errors import InputError
from burnish.objectives.mismatch import Bounds, Correction, Scope, Support, stale_scope
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Clip, ClipCov

_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_SCOPES: dict[str, Scope] = {"token": "token", "sequence": "product"}
_VLLM_TUNINGS = """vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_cap"""
_THRESHOLDS = """outlier_token_is_threshold_low outlier_token_is_threshold_high token_mask_is_threshold_low
    token_mask_is_threshold_high"""
_RANGES = ("geo_mask", "product_mask", "outlier_token_is_threshold", "token_mask_is_threshold")


@dataclass
class MismatchConfig(OnlineConfig):
    """Goes first among a config's bases. The ratio here is a token's probability to the learner over the sampler's."""

    vllm_importance_sampling_correction: bool = option(True, "With vLLM servers, weigh the loss by the ratio to them.")
    vllm_importance_sampling_mode: str = option("sequence_mask", f"How that weight is bounded: {', '.join(_MODES)}.")
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Its upper bound.")
    vllm_importance_sampling_clip_min: float | None = option(None, "Its lower bound.")
    vllm_importance_sampling_cap: float | None = option(None, "The older name of vllm_importance_sampling_clip_max.")

    tis_ratio_type: str | None = option(None, "Weigh the loss by the ratio to any sampler: token or sequence.")
    token_tis_ratio_clip_high: float = option(2.0, "The cap on a token's weight.")
    sequence_tis_ratio_clip_high: float = option(5.0, "The cap on a completion's.")
    sequence_mask_metric: str | None = option(None, "Drop completions by their ratios' geometric mean or product.")
    geo_mask_low: float = option(0.99, "The lowest geometric mean that is kept.")
    geo_mask_high: float = option(1.01, "The highest.")
    product_mask_low: float = option(0.5, "The lowest product that is kept.")
    product_mask_high: float = option(2.0, "The highest.")
    outlier_token_is_threshold_low: float | None = option(None, "Drop a completion if any token's ratio is lower.")
    outlier_token_is_threshold_high: float | None = option(None, "Drop a completion if any token's ratio is higher.")
    token_mask_is_threshold_low: float | None = option(None, "Drop a token whose ratio is lower.")
    token_mask_is_threshold_high: float | None = option(None, "Drop a token whose ratio is higher.")

    _ledger: ClassVar[Ledger] = (
        OnlineConfig._ledger
        | honoured("vllm_importance_sampling_correction", SWITCH)
        | honoured("vllm_importance_sampling_mode", one_of(*_MODES))
        | honoured("vllm_importance_sampling_clip_max vllm_importance_sampling_cap", POSITIVE.or_none())
        | honoured("vllm_importance_sampling_clip_min", NON_NEGATIVE.or_none())
        | honoured("tis_ratio_type", one_of(*_SCOPES).or_none())
        | honoured("sequence_mask_metric", one_of("geometric", "product").or_none())
        | honoured("token_tis_ratio_clip_high sequence_tis_ratio_clip_high geo_mask_high product_mask_high", POSITIVE)
        | honoured("geo_mask_low product_mask_low", NON_NEGATIVE)
        | honoured(_THRESHOLDS, POSITIVE.or_none())
    )

    def validate(self) -> None:
        super().validate()
        for name in _RANGES:
            if not (bounds := self._range(name, "token")).low <= 1 <= bounds.high:
                raise InputError(
                    f"{name}_low and {name}_high would drop the tokens on which sampler and learner agree. "
                    "Put 1 between them."
                )
        if self.max_staleness and not self._uncorrected_loss().surrogate.reads_ratio:
            raise InputError(
                "This loss has no ratio, so it cannot correct a stale sample. Choose another, or set max_staleness=0."
            )
        self.make_loss()

    def _check_stale_servers(self) -> None:
        """`_support` does, since these losses can be normalised over the tokens that a server drew from."""

    def _uncorrected_loss(self) -> PolicyLoss:
        raise NotImplementedError

    def make_loss(self) -> PolicyLoss:
        """With the corrections that these options ask for."""
        loss = self._uncorrected_loss()
        correction = self._correction()
        if correction and correction.weight and correction.weight.scope != "token" and loss.surrogate.takes_factors:
            name = 'tis_ratio_type="token"' if self.tis_ratio_type else "vllm_importance_sampling_mode"
            raise InputError(
                "This loss multiplies the ratios of a completion itself, so it needs a correction for each token. "
                f"Set {name}{'' if self.tis_ratio_type else ' to token_truncate or token_mask'}."
            )
        return replace(loss, correction=correction, sampler_support=self._support(loss))

    @property
    def _corrects_servers(self) -> bool:
        """A ratio that starts from the sampler has corrected for it already, and so has `tis_ratio_type`."""
        surrogate = self._uncorrected_loss().surrogate
        is_open = surrogate.reads_ratio and not (surrogate.from_sampler or self.max_staleness or self.tis_ratio_type)
        return bool(self.uses_vllm_servers and self.vllm_importance_sampling_correction and is_open)

    @property
    def _tis(self) -> Scope | None:
        """A clip around a stale sampler would silence the very samples that the steps since have been learning.

        So a clip stays around the learner, and the ratio to the sampler becomes a weight.
        """
        if self.tis_ratio_type:
            return _SCOPES[self.tis_ratio_type]
        loss = self._uncorrected_loss()
        return stale_scope(loss.level) if self.max_staleness and isinstance(loss.surrogate, Clip | ClipCov) else None

    def _correction(self) -> Correction | None:
        weight, masks = None, self._masks()
        if scope := self._tis:
            cap = self.sequence_tis_ratio_clip_high if scope == "product" else self.token_tis_ratio_clip_high
            weight = Bounds(scope, high=cap)
        elif self._corrects_servers:
            weight = self._vllm_bounds()
            if self.vllm_importance_sampling_mode.endswith("mask"):
                weight, masks = Bounds(weight.scope), [weight, *masks]
        return Correction(weight, tuple(masks)) if weight or masks else None

    def _vllm_bounds(self) -> Bounds:
        high, cap = self.vllm_importance_sampling_clip_max, self.vllm_importance_sampling_cap
        if cap is not None and high not in (3.0, cap):
            raise InputError("vllm_importance_sampling_cap is the older name of the clip_max option. Set only one.")
        scope = _SCOPES[self.vllm_importance_sampling_mode.partition("_")[0]]
        bounds = Bounds(scope, self.vllm_importance_sampling_clip_min or 0.0, cap or high or math.inf)
        if bounds.low >= bounds.high:
            raise InputError("vllm_importance_sampling_clip_min leaves no room below the upper bound. Lower it.")
        return bounds

    def _masks(self) -> list[Bounds]:
        masks = [
            self._range("outlier_token_is_threshold", "every_token"),
            self._range("token_mask_is_threshold", "token"),
        ]
        if self.sequence_mask_metric == "geometric":
            masks.append(self._range("geo_mask", "geometric"))
        elif self.sequence_mask_metric == "product":
            masks.append(self._range("product_mask", "product"))
        return [mask for mask in masks if mask != Bounds(mask.scope)]

    def _range(self, name: str, scope: Scope) -> Bounds:
        return Bounds(scope, getattr(self, f"{name}_low") or 0.0, getattr(self, f"{name}_high") or math.inf)

    def _support(self, loss: PolicyLoss) -> Support:
        """Refuses a loss that would read logprobs which the learner cannot reproduce."""
        filters, penalties = self.server_distortions()
        if not (filters or penalties):
            return "vocabulary"
        if not (remedies := self._ways_not_to_read(loss)):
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

    def _ways_not_to_read(self, loss: PolicyLoss) -> list[str]:
        """All that it would take for nothing to depend on the sampler's logprobs."""
        switch = self.vllm_importance_sampling_correction and loss.surrogate.reads_ratio
        reasons = {
            "choose a loss whose ratio does not start from the sampler": loss.surrogate.from_sampler,
            "set max_staleness=0": self.max_staleness and loss.needs_old_logprobs,
            "leave out tis_ratio_type": self.tis_ratio_type,
            "leave out sequence_mask_metric and the thresholds on the ratio": self._masks(),
            "leave out off_policy_mask_threshold": loss.off_policy_threshold is not None,
            "set vllm_importance_sampling_correction=False": switch,
        }
        return [remedy for remedy, holds in reasons.items() if holds]

    def _requirements(self) -> list[Condition]:
        surrogate = self._uncorrected_loss().surrogate
        return [
            *super()._requirements(),
            (f"tis_ratio_type sequence_mask_metric {_THRESHOLDS}", surrogate.reads_ratio, "a loss that has a ratio"),
            ("tis_ratio_type", not surrogate.from_sampler, "a loss whose own ratio does not start from the sampler"),
            ("token_tis_ratio_clip_high", self._tis in ("token", "geometric"), 'tis_ratio_type="token"'),
            ("sequence_tis_ratio_clip_high", self._tis == "product", 'tis_ratio_type="sequence"'),
            (
                "geo_mask_low geo_mask_high",
                self.sequence_mask_metric == "geometric",
                'sequence_mask_metric="geometric"',
            ),
            (
                "product_mask_low product_mask_high",
                self.sequence_mask_metric == "product",
                'sequence_mask_metric="product"',
            ),
        ]

    def _tunings(self) -> list[Condition]:
        needs = (
            "vLLM servers and vllm_importance_sampling_correction, nor where max_staleness, tis_ratio_type or the "
            "loss itself corrects for the sampler"
        )
        return [*super()._tunings(), (_VLLM_TUNINGS, self._corrects_servers, needs)]
