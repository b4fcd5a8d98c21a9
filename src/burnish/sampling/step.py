"""One decode step as a function of fixed-shape tensors. It never waits for the device, so it can be replayed."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.layouts import Inputs
from burnish.objectives.loss import upload
from burnish.sampling.cache import Cache, Decode, Extent, Seating
from burnish.sampling.choice import Rules, choose, draw_uniforms
from burnish.sampling.scheduler import Seat


@dataclass(frozen=True)
class Burst:
    """A few steps that run without the host. Each step updates these tensors in place."""

    extent: Extent
    seating: Seating
    rules: Rules
    uniforms: Tensor  # [R, width]
    step: Tensor  # [R, 1]
    offset: Tensor  # [R], a position less its index
    last: Tensor  # [R, 1], the token to feed next
    tokens: Tensor  # [R, width]
    logprobs: Tensor  # [R, width]

    @staticmethod
    def of(seats: list[Seat], extent: Extent, steps: int, width: int, vocab_size: int, device: torch.device) -> "Burst":
        """Rows past the last seat fill up the extent; they decode from nothing, and are ignored."""
        drafts = [seat.draft for seat in seats]
        spare = extent.rows - len(seats)
        table = [
            (seat.slot, seat.lane, d.shared, d.own + len(d.tokens), d.offset, (d.tokens or d.prompt.tokens)[-1], 0)
            for seat, d in zip(seats, drafts, strict=True)
        ]
        columns = np.array(table + [(0,) * 7] * spare, dtype=np.int64).T.copy()
        occupant = np.zeros((extent.groups, extent.lanes), dtype=np.int64)
        occupant[columns[0, : len(seats)], columns[1, : len(seats)]] = np.arange(len(seats))
        slot, lane, prompt_length, written, offset, last, step = upload(columns, device)
        return Burst(
            extent=extent,
            seating=Seating(slot, lane, upload(occupant, device), prompt_length, written),
            rules=Rules.of(drafts + drafts[:1] * spare, vocab_size, device),
            uniforms=torch.nn.functional.pad(draw_uniforms(drafts, steps, device), (0, width - steps, 0, spare)),
            step=step[:, None],
            offset=offset,
            last=last[:, None],
            tokens=torch.zeros(extent.rows, width, dtype=torch.long, device=device),
            logprobs=torch.zeros(extent.rows, width, device=device),
        )


def decode_step(backbone: Backbone, cache: Cache, burst: Burst) -> Tensor:
    """Returns the [R, H] hidden states that the tokens were drawn from."""
    seating = burst.seating
    positions = (seating.prompt_length + seating.written + burst.offset)[:, None]
    inputs = Inputs(burst.last, torch.ones_like(burst.last), positions, partial(Decode, cache, seating, burst.extent))
    hidden, _ = backbone(inputs)
    tokens, logprobs = choose(backbone.project(hidden), burst.rules, burst.uniforms.gather(1, burst.step))
    burst.tokens.scatter_(1, burst.step, tokens)
    burst.logprobs.scatter_(1, burst.step, logprobs)
    burst.last.copy_(tokens)
    burst.step.add_(1)
    seating.written.add_(1)
    return hidden
