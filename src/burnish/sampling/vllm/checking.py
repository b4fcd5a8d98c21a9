"""Checks that a server computes what the learner does, and reports the logprobs that training needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.objectives.loss import Scores
from burnish.sampling.vllm.client import ROUTE, RefusedError, Server, ServerError
from burnish.sampling.vllm.folders import AdapterSender
from burnish.sampling.vllm.weight_sender import WeightUpdate
from burnish.sequence import FloatArray, IntArray, Sequence

_LENGTH = 48
_TOLERANCE = 0.25  # of the mean gap between logprobs. Single tokens, as where a mixture picks another expert, vary more
_LEAST_SHIFT = 1e-6  # about fp32's rounding of a logprob


@dataclass(frozen=True, eq=False)
class Probe:
    tokens: IntArray  # [L]
    logprobs: FloatArray  # [L - 1], the learner's
    is_quantized: bool


def probe(policy: Policy, forward: Callable[[list[Sequence]], list[Scores]]) -> Probe:
    """Score some tokens with the learner's `forward`, for servers to be compared with. All ranks call this together."""
    size = policy.vocab_size
    # Common tokens, clear of the placeholders at either end. The last is one that a smaller vocabulary lacks.
    drawn = np.random.default_rng(0).integers(size // 100, max(size // 10, min(size, 64)), _LENGTH)
    tokens = np.append(drawn[: (policy.max_positions or _LENGTH + 2) - 2], size - 1)
    (scores,) = forward([Sequence.from_completion(tokens[:1], tokens[1:])])
    return Probe(tokens, scores.logprobs.numpy(), bool(getattr(policy.model, "is_quantized", False)))


async def check(server: Server, update: WeightUpdate, probe: Probe) -> None:
    """Refuse a server whose logprobs are not the probe's, although it holds the update of the same weights."""
    logprobs, of_the_only_choice = await _score(server, update.adapter, probe)
    if not abs(of_the_only_choice) < 1e-3:
        raise InputError(
            f"The server at {server.url} does not report the logprobs that it samples from. Start it with "
            "--logprobs-mode processed_logprobs."
        )
    if (gap := float(np.abs(logprobs - probe.logprobs).mean())) <= _TOLERANCE:
        return
    found = f"The logprobs of the server at {server.url} differ from the trained model's by {gap:.2g} on average"
    if probe.is_quantized:
        raise InputError(f"{found}. Start it from the model that is trained, quantized in the same way.")
    raise InputError(f"{found}. Start it from the model and revision that is trained, without quantization.")


async def check_adapters_apply(server: Server, sender: AdapterSender, probe: Probe) -> None:
    """Refuse a server that takes an adapter whose modules it does not find, and then serves the base.

    A new adapter is too small to show that, so each kind of module gets a large one, which must move the logprobs.
    """

    async def shift(kind: str | None) -> float:
        async with sender.random_adapter(server, kind) as name:
            return float(np.abs((await _score(server, name, probe))[0] - base).mean())

    base, _ = await _score(server, None, probe)
    noise = await shift(None)
    if ignored := [kind for kind in sender.kinds if await shift(kind) <= 2 * noise + _LEAST_SHIFT]:
        raise InputError(
            f"The server at {server.url} takes the adapter, and does not apply it to {', '.join(ignored)}. Start it "
            'without --lora-target-modules, or set vllm_weight_transfer="merged".'
        )


async def _score(server: Server, adapter: str | None, probe: Probe) -> tuple[FloatArray, float]:
    """Return the prompt's logprobs, and that of an unlikely token when it is the only choice, which should be 0."""
    tokens = probe.tokens.tolist()
    only = tokens[1 + int(probe.logprobs[:-1].argmin())]
    choice = {"max_tokens": 1, "temperature": 1.0, "top_k": 1, "allowed_token_ids": [only]}  # some servers need top_k
    body = {"token_ids": tokens, "sampling_params": choice | {"logprobs": 0, "prompt_logprobs": 0, "detokenize": False}}
    try:
        reply = await server.call(ROUTE, body | ({"model": adapter} if adapter else {}))
    except RefusedError as error:
        if adapter and adapter in str(error):
            raise ServerError("it has lost its adapter") from None
        if error.status in (403, 404):
            raise InputError(
                f"The server at {server.url} does not take token ids. Start it with --enable-scale-out."
            ) from None
        if error.status == 400:
            raise InputError(
                f"The server at {server.url} refused a prompt of the trained model's tokens ({error}). Start it from "
                "the model that is trained, or from a saved copy if its vocabulary has been resized."
            ) from None
        raise server.refusal(ROUTE, error) from None
    try:
        scored = zip(reply["prompt_logprobs"][1:], tokens[1:], strict=True)
        logprobs = np.array([entries[str(token)]["logprob"] for entries, token in scored], dtype=np.float32)
        return logprobs, float(reply["choices"][0]["logprobs"]["content"][0]["logprob"])
    except (LookupError, TypeError, ValueError):
        raise ServerError(f"its reply to {ROUTE} lacks the logprobs that were asked for") from None
