"""From logits to the next token, on the device, with each row's own settings."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burnish.objectives.loss import upload
from burnish.sampling.draft import Draft


@dataclass(frozen=True)
class Rules:
    """The settings of R rows. The optional parts cost time, and are there only if some row needs them."""

    temperature: Tensor  # [R, 1]
    filters: Tensor | None  # [3, R, 1]: top_k, top_p, min_p
    penalty: Tensor | None  # [R, 1]
    seen: Tensor | None  # [R, V], the tokens to penalise; `choose` keeps it up to date

    @staticmethod
    def of(drafts: list[Draft], vocab_size: int, device: torch.device) -> "Rules":
        params = [draft.params for draft in drafts]
        table = [
            (
                p.temperature or 1,
                (p.top_k or vocab_size) if p.temperature else 1,
                p.top_p,
                p.min_p or 0,
                p.repetition_penalty,
            )
            for p in params
        ]
        columns = upload(np.array(table, dtype=np.float32).T.copy(), device)[..., None]
        filters = columns[1:4] if any(p.filters for p in params) else None
        if all(p.repetition_penalty == 1 for p in params):
            return Rules(columns[0], filters, None, None)
        seen = np.zeros((len(drafts), vocab_size), dtype=bool)
        for row, draft in zip(seen, drafts, strict=True):
            row[draft.prompt.tokens] = row[draft.tokens] = True
        return Rules(columns[0], filters, columns[4], upload(seen, device))


def draw_uniforms(drafts: list[Draft], steps: int, device: torch.device) -> Tensor:
    """[R, steps] numbers in [0, 1), one for each token to come."""
    return upload(np.stack([draft.rng.random(steps) for draft in drafts]), device)


def choose(logits: Tensor, rules: Rules, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """[R, V] fp32 logits and [R, 1] uniforms -> [R, 1] tokens and their logprobs.

    The logprob is the one that a learner computes: after temperature, but before any penalty or filter.
    """
    logprobs = (logits / rules.temperature).log_softmax(-1)
    if rules.penalty is None or rules.seen is None:
        probs = logprobs.exp()
    else:
        penalised = torch.where(logits < 0, logits * rules.penalty, logits / rules.penalty)
        probs = (torch.where(rules.seen, penalised, logits) / rules.temperature).softmax(-1)
    if rules.filters is not None:
        ranked, ranking = probs.sort(dim=-1, descending=True, stable=True)
        probs = probs.scatter(-1, ranking, _filter(ranked, *rules.filters))
    tokens = _invert(probs, uniforms)
    if rules.seen is not None:
        rules.seen.scatter_(-1, tokens, True)
    return tokens, logprobs.gather(-1, tokens)


def _filter(probs: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Zero the tail of [R, V] probabilities in falling order. Each filter sees what the one before it left."""
    probs = probs * (torch.arange(probs.shape[-1], device=probs.device) < top_k)
    mass = probs.cumsum(-1)
    in_nucleus = (mass - probs < top_p * mass[:, -1:]) | (top_p == 1)
    return probs * (in_nucleus & (probs >= min_p * probs[:, :1]))


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Sample by inverting the distribution function, in fp64 so that the rarest tokens keep their share."""
    mass = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(mass, uniforms * mass[:, -1:], right=True).clamp(max=weights.shape[-1] - 1)
