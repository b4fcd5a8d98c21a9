"""Translates Tinker's sample requests into calls of the adapter pool, and the results into its replies."""

import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as pb
from tinker.types import SampleRequest

from burnish.chat.chat import Chat
from burnish.errors import InputError
from burnish.model.lora import Adapter
from burnish.sampling.params import SamplingParams, StopStrings, checked_strings
from burnish.sequence import Prompt, Sequence
from burnish.server.adapter_pool import ExtraLogprobs, SampleResult, TopLogprobs
from burnish.server.hosted_model import HostedModel
from burnish.server.tinker.inputs import (
    MAX_SPARSE_CELLS,
    PromptReader,
    checked_ids,
    float_bytes,
    from_json,
    sparse_rows,
)
from burnish.server.tinker.wire import Json, read_message

MAX_TOP_LOGPROBS, MAX_TOP_CELLS = 128, 2**25  # for each position, and for all the samples of a request
MAX_STOPS, MAX_STOP_BYTES = 64, 256
_REASONS = {"stop": pb.STOP_REASON_STOP, "length": pb.STOP_REASON_LENGTH}
_TINY, _HUGE = 1e-6, 1e6  # the sampler divides by the temperature, and multiplies by top_p, in fp32
_TARGETS = "target_prompt_logprobs"


def read_sample(body: Json) -> SampleRequest:
    """Read a sample request from parsed JSON. What depends on the model is checked by `answer`."""
    request = read_message(SampleRequest, body)
    # `record_stability_info` needs no record here: our `stable_reinforce` reads all that it needs from a datum.
    refused = ["prompt_alt_tokens_k"] if request.prompt_alt_tokens_k else []
    refused += [name for name in body["sampling_params"] if name not in type(request.sampling_params).model_fields]
    if refused:
        raise InputError(f"{refused[0]:.60} is not supported by this server. Leave it out.")
    if request.num_samples < 1:
        raise InputError(f"num_samples={request.num_samples} is out of range: make it at least 1.")
    return request


async def answer(request: SampleRequest, hosted: HostedModel, adapter: Adapter | None) -> bytes:
    """Check a request against its model, sample from the adapter pool, and return the encoded reply."""
    prompt = PromptReader(hosted).read(map(from_json, request.prompt.chunks), "The prompt")
    length, wanted = len(prompt.tokens), request.target_prompt_logprobs
    params, num_scored = _sampling_params(request, length, hosted), _num_scored(request, length)
    targets = None if wanted is None else _PromptTargets(wanted, prompt, hosted.vocab_size)
    candidates = targets.sequence if targets else None
    extra = ExtraLogprobs(num_scored, request.topk_prompt_logprobs, request.topk_sample_logprobs, candidates)
    result = await hosted.pool.sample(adapter, prompt, params, request.num_samples, extra)

    reply = pb.SampleResponse(target_prompt_logprobs=targets.encode(result) if targets else None)
    for index, completion in enumerate(result.completions):
        top = _topk(result.top_logprobs[index], len(completion.tokens)) if result.top_logprobs else None
        reply.sequences.add(
            stop_reason=_REASONS[completion.finish_reason],
            tokens=completion.tokens.astype("<i4").tobytes(),
            logprobs=float_bytes(completion.logprobs),
            topk_sampled_logprobs=top,
        )
    if request.prompt_logprobs:
        padded = np.pad(result.prompt_logprobs, (length - num_scored, 0), constant_values=np.nan)
        reply.prompt_logprobs = float_bytes(padded)
    if request.topk_prompt_logprobs:
        reply.topk_prompt_logprobs.CopyFrom(_topk(result.prompt_top_logprobs, length))
    return reply.SerializeToString()


class _PromptTargets:
    """Scores the ids of `target_prompt_logprobs`, [len(prompt) - 1, K]. Row i follows token i, and -1 names none."""

    def __init__(self, tensor: Any, prompt: Prompt, vocab_size: int) -> None:
        self._tensor = tensor
        rows = _target_rows(tensor, len(prompt.tokens) - 1)
        ids = np.array(tensor.data, dtype=object)  # JSON's integers have no bound
        self._is_named = ids != -1
        ids, rows = checked_ids(ids[self._is_named], vocab_size, _TARGETS), rows[self._is_named]
        if not len(ids):
            raise InputError(f"{_TARGETS} names no token. Give at least one id, or leave it out.")
        # Only rows that name something are scored, with their ids moved to the front.
        at, firsts, row, counts = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
        if len(at) * counts.max() > MAX_SPARSE_CELLS:
            raise InputError(
                f"{_TARGETS} has more than {MAX_SPARSE_CELLS:,} cells once its rows are filled. Name fewer."
            )
        self._cells = row, np.arange(len(ids)) - firsts[row]
        candidates = np.zeros((len(at), counts.max()), np.int64)
        candidates[self._cells] = ids
        self.sequence = Sequence(prompt.tokens, at, candidates[:, 0], candidates=candidates, media=prompt.media)

    def encode(self, result: SampleResult) -> pb.Tensor:
        """Return the logprobs in the shape and encoding that the ids came in."""
        assert result.candidate_logprobs is not None
        values, tensor = np.zeros(len(self._is_named), "<f4"), self._tensor
        values[self._is_named] = result.candidate_logprobs[self._cells]
        if tensor.sparse_crow_indices is None:
            return pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=tensor.shape, dense=values.tobytes())
        sparse = pb.SparseCsr(
            values=values.tobytes(),
            crow_indices=np.array(tensor.sparse_crow_indices, "<i8").tobytes(),
            col_indices=np.array(tensor.sparse_col_indices, "<i8").tobytes(),
        )
        return pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=tensor.shape, sparse_csr=sparse)


def _sampling_params(request: SampleRequest, length: int, hosted: HostedModel) -> SamplingParams:
    """Translate the settings, within bounds that keep a shared batch sound. Every request gets its own seed."""
    given, room = request.sampling_params, hosted.max_length - length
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
    ids = checked_ids(np.array([] if texts else stops, dtype=object), hosted.vocab_size, "stop").tolist()
    own = hosted.chat.stop_tokens if stops or given.stop is None else frozenset()  # `[]` asks for no stop at all
    return SamplingParams(
        max_tokens=limit,
        temperature=_TINY if 0 < given.temperature < _TINY else given.temperature,
        top_p=_TINY if 0 < given.top_p < _TINY else given.top_p,
        top_k=given.top_k if 0 < given.top_k < hosted.vocab_size else 0,
        stop_tokens=own.union(ids),
        seed=secrets.randbits(64) if given.seed is None else given.seed % 2**64,
        stop_strings=_stop_strings(texts, hosted.chat) if texts else None,
    )


def _num_scored(request: SampleRequest, length: int) -> int:
    """Return how many tokens at the end of a prompt of this length are to be scored."""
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


def _target_rows(tensor: Any, num_rows: int) -> NDArray[np.int64]:
    """Check the tensor's shape, and return the row of each value."""
    shape = tuple(tensor.shape or ())
    if tensor.dtype != "int64" or len(shape) != 2 or shape[0] != num_rows or not 0 < shape[1] <= MAX_SPARSE_CELLS:
        raise InputError(
            f"{_TARGETS} is {tensor.dtype} of the shape {list(shape[:8])}. Give int64 of the shape [{num_rows}, K], "
            "with a row for each token of the prompt but the first."
        )
    if tensor.sparse_crow_indices is not None:
        starts = np.array(tensor.sparse_crow_indices, dtype=object)
        columns = np.array(tensor.sparse_col_indices or [], dtype=object)
        return sparse_rows(starts, columns, len(tensor.data), shape, _TARGETS)
    if len(tensor.data) != num_rows * shape[1]:
        raise InputError(f"{_TARGETS} has the shape {list(shape)}, but holds {len(tensor.data)} numbers.")
    return np.arange(len(tensor.data)) // shape[1]


def _topk(top_logprobs: TopLogprobs, length: int) -> pb.TopkLogprobs:
    """Encode the top logprobs of a text's last tokens. The SDK reads token 0 with -99999 as an empty cell."""
    unscored = ((length - len(top_logprobs.tokens), 0), (0, 0))
    return pb.TopkLogprobs(
        token_ids=np.pad(top_logprobs.tokens, unscored).astype("<i4").tobytes(),
        logprobs=float_bytes(np.pad(top_logprobs.logprobs, unscored, constant_values=-99999.0)),
        k=top_logprobs.tokens.shape[1],
        length=length,
    )
