"""One decoding step as a function of fixed-shape tensors. It never waits for the device, so a graph can replay it."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.layouts import Inputs
from burnish.objectives.loss import upload
from burnish.sampling.choice import SamplingTensors
from burnish.sampling.engine.attention import DecodeAttention
from burnish.sampling.engine.scheduler import ScheduledRequest

Chooser = Callable[[Tensor, SamplingTensors, Tensor], tuple[Tensor, Tensor]]
"""Like `choose`, but from the output of the model's head, before any scale or soft cap."""

STOPPED = -1  # in place of a row's next token
_STOP_TOKENS = 8  # for each row. The host finds any others, and stop strings, when it reads the tokens


class DecodeBatch(NamedTuple):
    """The state of R rows during S steps that are launched together. Each step updates these tensors in place."""

    token: Tensor  # [R, 1], the one to feed next
    length: Tensor  # [R, 1], the tokens before that one, which is its index within its sequence
    end: Tensor  # [R, 1], the length at which a row has reached its limit
    offset: Tensor  # [R, 1], a position less its index
    step: Tensor  # [R, 1], from 0 to S
    stop_tokens: Tensor  # [R, _STOP_TOKENS]
    uniforms: Tensor  # [R, S]
    tokens: Tensor  # [R, S]
    logprobs: Tensor  # [R, S]
    settings: SamplingTensors

    @staticmethod
    def of(
        rows: list[ScheduledRequest], num_rows: int, steps: int, vocab_size: int, device: torch.device
    ) -> "DecodeBatch":
        """Build the tensors of these rows, and fill the batch up to `num_rows` with idle ones."""
        state, uniforms = np.zeros((5, num_rows, 1), dtype=np.int64), np.zeros((num_rows, steps))
        stop_tokens = np.full((num_rows, _STOP_TOKENS), STOPPED)
        for number, row in enumerate(rows):
            request = row.request
            token = (request.tokens or request.prompt.tokens)[-1]
            state[:4, number, 0] = token, row.num_cached, row.num_cached + row.remaining, request.offset
            uniforms[number] = request.uniforms(row.num_sampled, steps)
            stops = list(islice(request.params.stop_tokens, _STOP_TOKENS))
            stop_tokens[number, : len(stops)] = stops
        requests = [row.request for row in rows]
        token, length, end, offset, step = upload(state, device)
        return DecodeBatch(
            token,
            length,
            end,
            offset,
            step,
            upload(stop_tokens, device),
            upload(uniforms, device),
            torch.zeros(num_rows, steps, dtype=torch.int64, device=device),
            torch.zeros(num_rows, steps, device=device),
            SamplingTensors.of(requests + requests[:1] * (num_rows - len(rows)), vocab_size, device),
        )


def decode_step(backbone: Backbone, attention: DecodeAttention, choose: Chooser, batch: DecodeBatch) -> Tensor:
    """Give each row one more token, unless it has stopped. Returns the [R, H] hidden states that they came from."""
    live = (batch.token != STOPPED) & (batch.length < batch.end)
    ids, positions = (batch.token * live).T, ((batch.length + batch.offset) * live).T
    indices = torch.where(live, batch.length, -1)[:, 0]
    hidden, _ = backbone(Inputs(ids, torch.ones_like(ids), positions, partial(attention, indices)))
    tokens, logprobs = choose(backbone.project.module(hidden), batch.settings, batch.uniforms.gather(1, batch.step))
    batch.tokens.scatter_(1, batch.step, tokens)
    batch.logprobs.scatter_(1, batch.step, logprobs)
    batch.token.copy_(torch.where(live & (tokens != batch.stop_tokens).all(1, keepdim=True), tokens, STOPPED))
    batch.length.add_(live)
    batch.step.add_(live)
    return hidden * live


class PendingTokens:
    """The tokens of decoding steps that have been launched. They travel to the host while the device goes on."""

    def __init__(self, rows: list[ScheduledRequest], batch: DecodeBatch, steps: int, version: int) -> None:
        self.rows = {row: number for number, row in enumerate(rows)}
        self.next_tokens = batch.token.clone()
        self._steps, self._weights_version = steps, version
        self._results = [x.to("cpu", non_blocking=True, copy=True) for x in (batch.tokens, batch.logprobs)]
        self._arrival = torch.cuda.current_stream().record_event() if batch.tokens.is_cuda else None

    def deliver(self) -> None:
        """Wait for the tokens, and add them to the requests. A preempted one draws the same tokens again later."""
        if self._arrival is not None:
            self._arrival.synchronize()
        for row, tokens, logprobs in zip(self.rows, *(x.tolist() for x in self._results), strict=False):
            for token, logprob in zip(tokens[: self._steps] if row.is_running else (), logprobs, strict=False):
                row.request.add(token, logprob, self._weights_version)
