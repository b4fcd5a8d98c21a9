"""Chooses the next token from logits, on the device, with each row's own settings.

Nothing here sorts the vocabulary or waits for the device, and the logits are worked on in place. The filters and the
repetition penalty each take one more tensor of their size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from burnish.kernels.attention import Unsupported
from burnish.kernels.head import Projection
from burnish.kernels.selection import select_fast_path
from burnish.objectives.loss import upload
from burnish.sampling.params import SamplingParams
from burnish.sampling.request import Request

_BLOCK = 1024  # logits
_WEIGHT_BITS = 30  # of a float32 from 0 to 1
_BELOW_ONE = 1 - 2.0**-40
_Choice = tuple[Tensor, Tensor]
_LOGPROB_TOLERANCE = 1e-3


class SamplingTensors(NamedTuple):
    """The settings of R rows, each [R, 1]. The optional ones cost time, and are there only if some row needs them."""

    temperature: Tensor
    greedy: Tensor | None
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None
    penalty: Tensor | None
    seen: Tensor | None  # [R, V], the tokens to penalise; `choose` keeps it up to date

    @property
    def features(self) -> tuple[bool, ...]:
        """Which settings are there. Compiled code and graphs are made for each combination that occurs."""
        return tuple(setting is not None for setting in self)

    @staticmethod
    def of(requests: list[Request], vocab_size: int, device: torch.device) -> "SamplingTensors":
        values = np.array([_row(request.params, vocab_size) for request in requests], dtype=np.float32).T.copy()
        temperature, *columns = upload(values, device)[..., None]
        needed = [(row != off).any() for row, off in zip(values[1:], (False, vocab_size, 1, 0, 1), strict=True)]
        greedy, top_k, top_p, min_p, penalty = (c if need else None for c, need in zip(columns, needed, strict=True))
        seen = None
        if penalty is not None:
            places = np.concatenate([row * vocab_size + request.text.tokens for row, request in enumerate(requests)])
            seen = torch.zeros(len(requests), vocab_size, dtype=torch.bool, device=device)
            seen.view(-1).index_fill_(0, upload(places, device), True)
        return SamplingTensors(temperature, greedy, top_k, top_p, min_p, penalty, seen)


def choose(logits: Tensor, settings: SamplingTensors, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """[R, V] fp32 logits, which are overwritten, and [R, 1] fp64 uniforms -> [R, 1] tokens and their logprobs.

    The logprob is the one that a learner computes: after temperature, but before any penalty or filter.
    """
    if settings.penalty is None or settings.seen is None:
        weights = _to_weights(logits, settings.temperature)
        total = weights.sum(-1, keepdim=True)
        tokens = _draw(weights, settings, uniforms)
        return tokens, (weights.gather(-1, tokens) / total).log()
    weights = _to_weights(_penalised(logits, settings.seen, settings.penalty), settings.temperature)
    tokens = _draw(weights, settings, uniforms)
    rows = torch.arange(len(tokens), device=tokens.device)[:, None]
    settings.seen[rows, tokens] = torch.ones_like(tokens, dtype=torch.bool)
    # From the logit, since the token's weight without the penalty may be too small for fp32.
    below_top = (logits.gather(-1, tokens) - logits.amax(-1, keepdim=True)) / settings.temperature
    return tokens, below_top - _to_weights(logits, settings.temperature).sum(-1, keepdim=True).log()


def choose_from_head(project: Projection, output: Tensor, settings: SamplingTensors, uniforms: Tensor) -> _Choice:
    """Choose tokens from the [R, V] output of the model's head, before any scale or soft cap."""
    return choose(project.finish(output.float()), settings, uniforms)


class CompiledChoice:
    """Runs `choose_from_head` as fused kernels. Each set of features is compiled and checked when it is first used."""

    def __init__(self, project: Projection) -> None:
        self._project = project
        self._functions: dict[tuple[bool, ...], Callable[..., _Choice]] = {}

    def __call__(self, output: Tensor, settings: SamplingTensors, uniforms: Tensor) -> _Choice:
        if settings.features not in self._functions:
            self._functions[settings.features] = self._select(output, settings, uniforms)
        return self._run(self._functions[settings.features], output, settings, uniforms)

    def _run(
        self, function: Callable[..., _Choice], output: Tensor, settings: SamplingTensors, uniforms: Tensor
    ) -> _Choice:
        for tensor in (output, uniforms, *settings):
            if tensor is not None:
                torch._dynamo.mark_dynamic(tensor, 0)
        return function(self._project, output, settings, uniforms)

    def _select(self, output: Tensor, settings: SamplingTensors, uniforms: Tensor) -> Callable[..., _Choice]:
        """The trial is on random logits, since the rows that a step is first tried on are idle, and all alike."""
        generator = torch.Generator(output.device).manual_seed(0)
        arguments = torch.empty_like(output).normal_(std=3, generator=generator), settings, uniforms

        def verify(compiled: Callable[..., _Choice]) -> None:
            (tokens, logprobs), (plain_tokens, plain_logprobs) = (
                self._run(function, *tree_map_only(Tensor, Tensor.clone, arguments))
                for function in (compiled, choose_from_head)
            )
            # Rounding moves a few draws in a thousand to a neighbouring token, and a fault moves nearly all.
            right = (tokens == plain_tokens) & ((logprobs - plain_logprobs).abs() <= _LOGPROB_TOLERANCE)
            if (count := int((~right).sum())) > len(right) // 2:
                raise Unsupported(f"{count} of {len(right)} rows differ")

        build = partial(torch.compile, choose_from_head, dynamic=False, fullgraph=True)
        message = "The choice of tokens is not compiled, so sampling is slower: {reason}"
        return select_fast_path(build, verify, plain=choose_from_head, message=message)


def _row(params: SamplingParams, vocab_size: int) -> tuple[float, ...]:
    """List one row's settings in the order of `SamplingTensors`. A greedy row needs no filters."""
    is_greedy = params.temperature == 0 or params.top_k == 1
    filters = (vocab_size, 1, 0) if is_greedy else (params.top_k or vocab_size, params.top_p, params.min_p or 0)
    return params.temperature or 1, is_greedy, *filters, params.repetition_penalty


def _penalised(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    """Return a copy in which a seen token's logit is divided by the penalty, or multiplied by it if it is negative."""
    exponents = logits.sign().neg_().mul_(seen)
    return torch.pow(penalty, exponents, out=exponents).mul_(logits)


def _to_weights(logits: Tensor, temperature: Tensor) -> Tensor:
    """Turn logits into probabilities in place, scaled so that each row's largest is 1."""
    return logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature).exp_()


def _draw(weights: Tensor, settings: SamplingTensors, uniforms: Tensor) -> Tensor:
    _filter(weights, settings)
    tokens = _invert(weights, uniforms)
    return tokens if settings.greedy is None else torch.where(settings.greedy > 0, weights.argmax(-1, True), tokens)


def _filter(weights: Tensor, settings: SamplingTensors) -> None:
    """Zero the tail in place. Each filter sees what the one before it left, and tokens that tie are treated alike."""
    if settings.top_k is None and settings.top_p is None and settings.min_p is None:
        return
    scratch = torch.empty_like(weights)
    if settings.top_k is not None:
        weights.mul_(_at_least(weights, _threshold(weights, settings.top_k, scratch, by_mass=False), scratch))
    if settings.top_p is not None:
        threshold = _threshold(weights, settings.top_p * weights.sum(-1, keepdim=True), scratch, by_mass=True)
        weights.mul_(_at_least(weights, threshold * (settings.top_p < 1), scratch))
    if settings.min_p is not None:
        weights.mul_(_at_least(weights, settings.min_p, scratch))


def _at_least(weights: Tensor, threshold: Tensor, scratch: Tensor) -> Tensor:
    """Fill `scratch` with 1 where a weight reaches its row's threshold, and otherwise with 0."""
    return scratch.copy_(weights).ge_(threshold)


def _threshold(weights: Tensor, wanted: Tensor, scratch: Tensor, *, by_mass: bool) -> Tensor:
    """Find the largest [R, 1] threshold that leaves `wanted` tokens in each row, or that much mass.

    Positive floats are ordered as their bits are, so bisection finds it exactly, one bit in each pass.
    """
    bits = torch.zeros_like(wanted, dtype=torch.int32)
    for bit in reversed(range(_WEIGHT_BITS)):
        trial = bits | (1 << bit)
        kept = _at_least(weights, trial.view(torch.float32), scratch)
        left = (kept.mul_(weights) if by_mass else kept).sum(-1, keepdim=True)
        bits = torch.where(left >= wanted, trial, bits)
    return bits.view(torch.float32)


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the distribution function in two levels: over blocks of the vocabulary, and then within one block."""
    size = weights.shape[-1]
    whole = size - size % _BLOCK
    sums = [weights[:, :whole].unflatten(-1, (-1, _BLOCK)).sum(-1)] if whole else []
    block, within = _locate(torch.cat([*sums, weights[:, whole:].sum(-1, keepdim=True)], -1), uniforms)
    tokens = block * _BLOCK + torch.arange(min(size, _BLOCK), device=weights.device)
    place, _ = _locate(weights.gather(-1, tokens.clamp(max=size - 1)) * (tokens < size), within)
    return block * _BLOCK + place


def _locate(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Find which of [R, N] masses a uniform number falls in, and how far into it. The rarest tokens need fp64."""
    masses = masses.double()
    ends = masses.cumsum(-1)
    target = uniforms.clamp(0, _BELOW_ONE) * ends[:, -1:]
    index = (ends[:, :-1] <= target).sum(-1, keepdim=True)
    return index, 1 - (ends.gather(-1, index) - target) / masses.gather(-1, index)
