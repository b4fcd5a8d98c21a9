"""Runs the scheduler's requests through the model, on the fast paths that have matched the plain ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.kernels.attention import routed
from burnish.kernels.selection import PLAIN, Forwards, require_close, select_fast_path, tolerance
from burnish.kernels.small_batch_linear import small_batch_forwards
from burnish.model.layers import attached
from burnish.model.layouts import Inputs
from burnish.model.media import footprint
from burnish.model.memory.limits import EngineLimits
from burnish.model.policy import Policy
from burnish.objectives.loss import upload
from burnish.sampling.choice import CompiledChoice, choose_from_head
from burnish.sampling.engine.adapters import MergedAdapters, adapted_layers, adapter_settings
from burnish.sampling.engine.attention import AttentionBackend, DecodeAttention, PlainBackend, TritonBackend
from burnish.sampling.engine.decode import Chooser, DecodeBatch, PendingTokens, decode_step
from burnish.sampling.engine.experts import grouped, plain_experts
from burnish.sampling.engine.graphs import CudaRecorder, Graphs, Recorder, graph_sizes
from burnish.sampling.engine.kv_cache import ATTRIBUTE, KVCache
from burnish.sampling.engine.scheduler import Prefill, ScheduledRequest
from burnish.sampling.params import SamplingParams
from burnish.sampling.request import Request, SamplerStats
from burnish.sequence import Prompt

_PROBE_PAGES = ([3, 1, 4], [2, 5])
_PROBE_LENGTHS = (40, 21)


@dataclass(frozen=True)
class _Path:
    """The fast paths that are turned on. Each field's default is the plain way."""

    backend: AttentionBackend
    forwards: Forwards  # in place of those of the model's layers
    experts: list[nn.Module] = field(default_factory=list)  # that use the grouped product
    adapters: MergedAdapters | None = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        merged = self.adapters.forwards if self.adapters else {}
        with attached("forward", self.forwards), attached("forward", merged), grouped(self.experts):
            yield


class ModelRunner:
    """Runs prefills and decoding steps. On a GPU, its first use decides which fast paths are taken."""

    def __init__(self, policy: Policy, cache: KVCache, limits: EngineLimits, stats: SamplerStats) -> None:
        self._policy, self._cache, self._limits, self._stats = policy, cache, limits, stats
        self._path = _Path(PlainBackend(policy.device), {})
        self._choose: Chooser = partial(choose_from_head, policy.backbone.project)
        self._small_batch_forwards: Forwards = {}
        self._is_probed = policy.device.type == "cpu"
        self._make_recorder: Callable[[], Recorder] | None = None
        self._graphs: Graphs | None = None
        self._adapted = adapted_layers(policy.model)
        self._captured: object = None  # what graphs hold fixed

    @contextmanager
    def running(self) -> Iterator[None]:
        """Ready the model for the other methods, which must be called within this."""
        with (
            self._policy.running(own_attention=True),
            routed(self._policy.model),
            attached(ATTRIBUTE, self._cache.layers),
        ):
            if not self._is_probed:
                self._choose_path()
            if self._policy.device.type == "cpu":
                self._small_batch_forwards = small_batch_forwards(self._policy.model)
            yield

    @property
    def adapter_settings(self) -> object:
        return adapter_settings(self._adapted)

    def follow_weights(self) -> None:
        """Take up new weights. Graphs follow changes in place, but a snapshot that is taken again has new tensors."""
        captured = [parameter.data_ptr() for parameter in self._policy.model.parameters()], self.adapter_settings
        if captured != self._captured:
            self._captured, self._graphs = captured, None
        if self._path.adapters:
            self._path.adapters.refresh()

    def prefill(self, prefills: list[Prefill], most: int) -> None:
        """Compute the prefills into the cache, in forward passes of about `most` tokens."""
        for part in _in_chunks(prefills, most):
            self._prefill(part, self._path)
            self._stats.prefill_tokens += sum(prefill.stop - prefill.start for prefill in part)

    def decode(self, rows: list[ScheduledRequest], pending: PendingTokens | None) -> PendingTokens:
        """Launch decoding steps. Rows that have `pending` tokens take their next one from those, on the device."""
        policy, path = self._policy, self._path
        steps = min(self._limits.steps_per_launch, max(row.remaining for row in rows))
        num_rows = len(rows) if isinstance(path.backend, PlainBackend) else graph_sizes(len(rows))[-1]
        batch = DecodeBatch.of(rows, num_rows, self._limits.steps_per_launch, policy.vocab_size, policy.device)
        if pending is not None:
            pairs = np.array([(number, pending.rows[row]) for number, row in enumerate(rows) if row in pending.rows])
            targets, sources = upload(pairs.reshape(-1, 2).T.astype(np.int64), policy.device)
            batch.token.index_copy_(0, targets, pending.next_tokens.index_select(0, sources))
        attention = path.backend.decode(rows)
        if graphs := self._graphs_for(batch, attention):
            batch = graphs.run(batch, steps)
        else:
            for _ in range(steps):
                self._step(path, attention, self._choose, batch)
        self._stats.decode_steps += steps
        for row in rows:
            row.num_cached += min(steps, row.remaining)
        return PendingTokens(rows, batch, steps, policy.version)

    def _prefill(self, prefills: list[Prefill], path: _Path) -> Tensor:
        inputs = _prefill_inputs(self._policy, prefills, path.backend)
        is_small = inputs.tokens.numel() <= self._limits.max_rows
        with path.taken(), attached("forward", self._small_batch_forwards if is_small else {}):
            return self._policy.backbone(inputs)[0]

    def _step(self, path: _Path, attention: DecodeAttention, choose: Chooser, batch: DecodeBatch) -> Tensor:
        with path.taken(), attached("forward", self._small_batch_forwards):
            return decode_step(self._policy.backbone, attention, choose, batch)

    def _graphs_for(self, batch: DecodeBatch, attention: DecodeAttention) -> Graphs | None:
        """Return graphs that can run this batch, capturing them if need be. After one failure there are none."""
        graphs, make_recorder = self._graphs, self._make_recorder
        if make_recorder is None or (graphs and graphs.has(batch)):
            return graphs

        def build() -> Graphs:
            step = partial(self._step, self._path, attention, self._choose)
            return graphs or Graphs(step, make_recorder(), tolerance(self._policy.dtype), self._stats)

        self._graphs = None  # a capture that fails takes the others with it
        message = "Decoding cannot be replayed as a graph, so sampling is slower: {reason}"
        self._graphs = select_fast_path(build, lambda new: new.capture(batch), plain=None, message=message)
        if self._graphs is None:
            self._make_recorder = None
        return self._graphs

    def _choose_path(self) -> None:
        """Turn on one fast path after another, each if the hidden states stay those of the plain path."""
        policy, expected = self._policy, self._probe(self._path)

        def verify(path: _Path) -> None:
            require_close("its hidden states", self._probe(path), expected, tolerance(policy.dtype))

        def adopt(field: str, build: Callable[[], Any], otherwise: str) -> None:
            path, message = self._path, otherwise + ": {reason}"
            self._path = select_fast_path(
                lambda: replace(path, **{field: build()}), verify, plain=path, message=message
            )

        adopt(
            "backend",
            partial(TritonBackend, policy.device),
            "The attention kernel is not used, so sampling is much slower",
        )
        if not isinstance(self._path.backend, PlainBackend):
            self._make_recorder = CudaRecorder
        if experts := plain_experts(policy.model):
            adopt("experts", lambda: experts, "The kernel for experts is not used, so sampling is slower")
        if self._adapted:
            adopt("adapters", partial(MergedAdapters, policy), "The adapter is not merged, so sampling is slower")
        if self._make_recorder is not None and policy.kernels is not PLAIN:
            self._choose, forwards = CompiledChoice(policy.backbone.project), policy.kernels.forwards
            adopt("forwards", lambda: forwards, "The compiled layers are not used, so sampling is slower")
        self._is_probed = True

    def _probe(self, path: _Path) -> Tensor:
        """Compute the hidden states of a small prefill and of a decoding step after it, in a cache of their own."""
        policy, rng = self._policy, np.random.default_rng(0)
        prefills, rows = [], []
        for pages, length in zip(_PROBE_PAGES, _PROBE_LENGTHS, strict=True):
            text = Prompt(rng.integers(policy.vocab_size, size=min(length, policy.max_positions or length)))
            prefills.append(Prefill(text, pages, 0, len(text.tokens) - 1))
            rows.append(ScheduledRequest(Request(text, SamplingParams(), 1, rng), pages, len(text.tokens) - 1))
        batch = DecodeBatch.of(rows, len(rows), 1, policy.vocab_size, policy.device)
        cache = KVCache(policy.capabilities.attention, policy.device)
        cache.grow(sum(map(len, _PROBE_PAGES)))
        with attached(ATTRIBUTE, cache.layers):
            prefilled = self._prefill(prefills, path)
            choose = partial(choose_from_head, policy.backbone.project)
            return torch.cat([prefilled, self._step(path, path.backend.decode(rows), choose, batch)])


def _in_chunks(prefills: list[Prefill], most: int) -> Iterator[list[Prefill]]:
    """Yield about `most` tokens at a time, in order. A longer prompt is cut into chunks, but an image never is."""
    current, size = list[Prefill](), 0
    for prefill in prefills:
        start = prefill.start
        while start < prefill.stop:
            stop = len(prefill.text.first(min(start + most, prefill.stop)).tokens)
            chunk, start = replace(prefill, start=start, stop=stop), stop
            cost = len(footprint(_new_part(chunk)))
            if current and size + cost > most:
                yield current
                current, size = [], 0
            current.append(chunk)
            size += cost
    if current:
        yield current


def _prefill_inputs(policy: Policy, prefills: list[Prefill], backend: AttentionBackend) -> Inputs:
    parts = [_new_part(prefill) for prefill in prefills]
    sizes = [len(part.tokens) for part in parts]
    paths = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    places = [policy.vision.positions(prefill.text)[..., prefill.start : prefill.stop] for prefill in prefills]
    # Under mRoPE, positions have three axes as soon as one text has an image.
    axes = max(place.shape[:-1] for place in places)
    tokens = np.zeros((1, backend.padded(sum(sizes))), dtype=np.int64)
    positions = np.zeros((*axes, *tokens.shape), dtype=np.int64)
    for part, place, path in zip(parts, places, paths, strict=True):
        tokens[0, path], positions[..., 0, path] = part.tokens, place
    ids = upload(tokens, policy.device)
    inputs = policy.vision.add_media(Inputs(ids, torch.ones_like(ids)), parts, paths)
    return replace(inputs, positions=upload(positions, policy.device), attention=backend.prefill(prefills))


def _new_part(prefill: Prefill) -> Prompt:
    text, start, stop = prefill.text, prefill.start, prefill.stop
    return Prompt(text.tokens[start:stop], tuple(m.moved(-start) for m in text.media if start <= m.start < stop))
