"""Samples from many LoRA adapters with a few copies of the model, which share the base's tensors.

Building such a slot takes trial passes, and an RL loop brings a new adapter at every step. So an idle slot takes the
next adapter of its shape by copying the tensors in.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
from safetensors import safe_open

from burnish.errors import InputError
from burnish.model.lora import Adapter, with_lora
from burnish.model.parallel.gathering import shallow_copy
from burnish.model.policy import Policy
from burnish.objectives.loss import Head
from burnish.sampling.params import SamplingParams
from burnish.sampling.sampler import Sampler
from burnish.sequence import Completion, FloatArray, IntArray, Prompt, Sequence

MAX_SLOTS = 4


class TopLogprobs(NamedTuple):
    tokens: IntArray  # [N, K]
    logprobs: FloatArray  # [N, K]


@dataclass(frozen=True)
class ExtraLogprobs:
    """The logprobs that a request wants besides those of its sampled tokens."""

    num_prompt_tokens: int = 0  # counted from the prompt's end
    prompt_top_k: int = 0
    sample_top_k: int = 0
    candidates: Sequence | None = None  # a sequence whose `candidates` are to be scored


@dataclass(frozen=True)
class SampleResult:
    completions: list[Completion]
    top_logprobs: list[TopLogprobs]  # one for each completion, if `sample_top_k` is set
    prompt_logprobs: FloatArray
    prompt_top_logprobs: TopLogprobs
    candidate_logprobs: FloatArray | None


class AdapterPool:
    """Gives each adapter that has requests a slot, in order of arrival. It runs on the compute thread's loop."""

    def __init__(self, base: Callable[[], Policy]) -> None:
        self._base = base
        self._leases: list[_Lease] = []  # in order of arrival; the first `MAX_SLOTS` are granted
        self._idle: list[AdapterSlot] = []  # the one that was used last is last

    async def sample(
        self, adapter: Adapter | None, prompt: Prompt, params: SamplingParams, num_samples: int, extra: ExtraLogprobs
    ) -> SampleResult:
        """Sample from `adapter`, or from the base model if it is None. Concurrent calls for one adapter are batched."""
        try:
            async with self._lease(adapter) as slot:
                return await slot.sample(prompt, params, num_samples, extra)
        except InputError:
            raise
        except Exception:  # A failed forward pass fails all that shared it, so each is tried by itself.
            pass
        async with self._lease(adapter, alone=True) as slot:
            return await slot.sample(prompt, params, num_samples, extra)

    @asynccontextmanager
    async def _lease(self, adapter: Adapter | None, *, alone: bool = False) -> AsyncIterator["AdapterSlot"]:
        """Wait for a slot that holds `adapter`. Callers with the same adapter share it, unless `alone`."""
        # While some leases wait, those under way take nobody new, so that they end.
        joinable = [] if alone else self._leases[MAX_SLOTS:] or self._leases
        lease = next((lease for lease in joinable if lease.adapter is adapter and not lease.alone), None)
        if lease is None:
            self._leases.append(lease := _Lease(adapter, alone))
        lease.num_users += 1
        try:
            self._grant()
            await lease.granted.wait()
            lease.slot = lease.slot or self._acquire(adapter)
            yield lease.slot
        finally:
            lease.num_users -= 1
            if not lease.num_users:
                self._leases.remove(lease)
                self._idle += [lease.slot] if lease.slot else []
                self._grant()

    def _grant(self) -> None:
        for lease in self._leases[:MAX_SLOTS]:
            lease.granted.set()

    def _acquire(self, adapter: Adapter | None) -> "AdapterSlot":
        shape = _shape(adapter)
        alike = [slot for slot in self._idle if slot.shape == shape]
        if alike:
            slot = max(alike, key=lambda slot: slot.holds(adapter))
        else:
            if len(self._idle) + sum(lease.slot is not None for lease in self._leases) >= MAX_SLOTS:
                del self._idle[0]
            self._idle.append(slot := AdapterSlot(self._base(), adapter))
        if adapter is not None and not slot.holds(adapter):
            slot.load(adapter)
        self._idle.remove(slot)
        return slot


class AdapterSlot:
    """A frozen model with its sampler, which holds one adapter at a time."""

    def __init__(self, base: Policy, adapter: Adapter | None) -> None:
        model = shallow_copy(base.model) if adapter is None else with_lora(shallow_copy(base.model), adapter.config, 0)
        self.policy = Policy(model, base.dtype, layout=base.layout, frozen=True, quiet=True)
        self.policy.spare_memory = base.spare_memory // 2  # a sampler takes a share, and all may be busy at once
        self.policy.idle_memory = self.policy.spare_memory // 4
        self.sampler = Sampler(self.policy)
        self.shape = _shape(adapter)
        self._held: Callable[[], Adapter | None] = lambda: None

    def holds(self, adapter: Adapter | None) -> bool:
        return self.shape is None if adapter is None else self._held() is adapter

    @torch.no_grad()
    def load(self, adapter: Adapter) -> None:
        if not all(tensor.isfinite().all() for tensor in adapter.tensors.values()):
            raise InputError("The sampler's weights are not finite. Resume from an earlier checkpoint.")
        self._held = lambda: None
        for name, parameter in self.policy.model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(adapter.tensors[name.replace(".default.", ".")])
        self.policy.weights.refresh(frozen=True)
        self.policy.version += 1
        self._held = weakref.ref(adapter)

    async def sample(
        self, prompt: Prompt, params: SamplingParams, num_samples: int, extra: ExtraLogprobs
    ) -> SampleResult:
        completions, top_logprobs = await self.sampler.sample(prompt, params, num_samples), []
        for completion in completions if extra.sample_top_k else ():
            head = Head(temperature=params.temperature or 1, top_k=extra.sample_top_k)
            top_logprobs.append(self._score_end(prompt.then(completion.tokens), len(completion.tokens), head)[1])
            await asyncio.sleep(0)
        prompt_scores = self._score_end(prompt, extra.num_prompt_tokens, Head(top_k=extra.prompt_top_k))
        candidates = None if extra.candidates is None else self._score_candidates(extra.candidates)
        return SampleResult(completions, top_logprobs, *prompt_scores, candidates)

    @torch.no_grad()
    def _score_end(self, text: Prompt, count: int, head: Head) -> tuple[FloatArray, TopLogprobs]:
        """Return the logprobs of the last `count` tokens, and the `head.top_k` likeliest tokens in each place."""
        none = TopLogprobs(np.zeros((0, head.top_k), np.int64), np.zeros((0, head.top_k), np.float32))
        if not count:
            return np.zeros(0, np.float32), none
        length = len(text.tokens)
        sequence = Sequence.from_mask(text.tokens, np.arange(length) >= length - count, text.media)
        with self.policy.running():
            scores = self.policy.score([sequence], head).scores
        logprobs = scores.logprobs.cpu().numpy()
        if scores.top_tokens is None or scores.top_logprobs is None:
            return logprobs, none
        return logprobs, TopLogprobs(scores.top_tokens.cpu().numpy(), scores.top_logprobs.cpu().numpy())

    @torch.no_grad()
    def _score_candidates(self, sequence: Sequence) -> FloatArray:
        with self.policy.running():
            logprobs = self.policy.score([sequence], Head(candidates=True)).scores.candidate_logprobs
        assert logprobs is not None
        return logprobs.cpu().numpy()


@dataclass(eq=False)
class _Lease:
    """The use of one slot by the requests for one adapter."""

    adapter: Adapter | None
    alone: bool
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    num_users: int = 0
    slot: AdapterSlot | None = None


def read_adapter(folder: Path) -> Adapter:
    """Read an adapter that peft saved into memory, so that sampling from it outlives the folder."""
    config, weights = folder / peft.utils.CONFIG_NAME, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME
    if not (config.is_file() and weights.is_file()):  # or peft would look for them on the hub
        raise InputError("The checkpoint's files are gone. Use another.")
    with safe_open(weights, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys()) if ".lora_" in name}
    return Adapter(peft.LoraConfig.from_pretrained(str(folder)), tensors)


def _shape(adapter: Adapter | None) -> object:
    """Return a value that is equal for two adapters if a slot built for one can load the other."""
    if adapter is None:
        return None
    return adapter.config.lora_alpha, {name: tensor.shape for name, tensor in adapter.tensors.items()}
