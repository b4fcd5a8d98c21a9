"""Turns a Tinker sample request's settings into the sampler's, within the bounds that keep a shared batch sound."""

import secrets

import numpy as np
from tinker.types import SampleRequest

from burnish.chat.chat import Chat
from burnish.errors import InputError
from burnish.sampling.params import SamplingParams, StopStrings, checked_strings
from burnish.server.chunks import checked_ids
from burnish.server.workshop import Workshop

MAX_TOP_LOGPROBS, MAX_TOP_CELLS = 128, 2**25  # for each position, and for all the samples of a request
MAX_STOPS, MAX_STOP_BYTES = 64, 256
_TINY, _HUGE = 1e-6, 1e6  # the sampler divides by the temperature, and multiplies by top_p, in fp32


def sampling_params(request: SampleRequest, length: int, workshop: Workshop) -> SamplingParams:
    """For a prompt of this length. There is always a seed, so the tokens owe nothing to earlier requests."""
    given, room = request.sampling_params, workshop.max_length - length
    if room < 1:
        raise InputError(f"The prompt has {length} tokens, which leaves no room to sample any. Shorten it.")
    if given.top_k < -1:
        raise InputError(f"top_k={given.top_k} is out of range: make it -1 (no limit) or more.")
    if given.temperature > _HUGE:
        raise InputError(f"temperature={given.temperature} is out of range: make it at most {_HUGE:,.0f}.")
    limit = room if given.max_tokens is None else min(given.max_tokens, room)
    if request.num_samples * limit * request.topk_sample_logprobs > MAX_TOP_CELLS:
        raise InputError(f"num_samples * max_tokens * topk_sample_logprobs is past {MAX_TOP_CELLS:,}. Lower one.")
    stops = [given.stop] if isinstance(given.stop, str) else list(given.stop or ())
    texts = [stop for stop in stops if isinstance(stop, str)]
    ids = checked_ids(np.array([] if texts else stops, dtype=object), workshop.vocab_size, "stop").tolist()
    own = workshop.chat.stop_tokens if stops or given.stop is None else frozenset()  # `[]` asks for no stop at all
    return SamplingParams(
        max_tokens=limit,
        temperature=_TINY if 0 < given.temperature < _TINY else given.temperature,
        top_p=_TINY if 0 < given.top_p < _TINY else given.top_p,
        top_k=given.top_k if 0 < given.top_k < workshop.vocab_size else 0,
        stop_tokens=own.union(ids),
        seed=secrets.randbits(64) if given.seed is None else given.seed % 2**64,
        stop_strings=_stop_strings(texts, workshop.chat) if texts else None,
    )


def num_scored(request: SampleRequest, length: int) -> int:
    """How many of the last tokens of a prompt of this length are to be scored."""
    for name in ("topk_prompt_logprobs", "topk_sample_logprobs"):
        if not 0 <= getattr(request, name) <= MAX_TOP_LOGPROBS:
            raise InputError(f"{name}={getattr(request, name)} is out of range: make it from 0 to {MAX_TOP_LOGPROBS}.")
    if (last := request.prompt_logprobs_last_n) is None:
        return length - 1 if request.prompt_logprobs or request.topk_prompt_logprobs else 0
    if not request.prompt_logprobs or not 1 <= last < length:
        raise InputError(f"prompt_logprobs_last_n needs prompt logprobs, and must be from 1 to {length - 1}.")
    return last


def _stop_strings(texts: list[str], chat: Chat) -> StopStrings:
    sizes = [len(text.encode(errors="replace")) for text in texts]
    if len(texts) > MAX_STOPS or not 1 <= min(sizes) <= max(sizes) <= MAX_STOP_BYTES:
        raise InputError(f"stop takes at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes.")
    return StopStrings(checked_strings(texts, "stop"), chat)
