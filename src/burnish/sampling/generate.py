"""Decodes batches through the model's own `generate` and cache. It serves any model, and is the engine's plain twin."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from burnish.model.layers import attached
from burnish.model.layouts import Inputs
from burnish.model.load import base_model
from burnish.model.memory.limits import GENERATE_ROWS
from burnish.model.policy import Policy
from burnish.objectives.loss import upload
from burnish.sampling.choice import SamplingTensors, choose
from burnish.sampling.params import SamplingParams
from burnish.sampling.request import Request, RequestQueue, SamplerStats, out_of_memory, warn_short_of_memory
from burnish.sequence import Prompt


class GenerateDecoder:
    def __init__(self, policy: Policy, waiting: RequestQueue, stats: SamplerStats) -> None:
        self._policy, self._waiting, self._stats = policy, waiting, stats
        self._max_rows = GENERATE_ROWS
        self._pads = self._ignores_padding()

    def check(self, request: Request) -> None:
        """Accept every request, since what the model's own cache takes shows only by trying."""

    def advance(self, *, keep: bool) -> None:
        """Finish one batch. Every prompt is computed whole, so there is nothing to keep."""
        requests = self._next_batch()
        try:
            if requests:
                self._generate(requests)
            return
        except torch.OutOfMemoryError:
            pass
        if len(requests) == 1:
            [request] = requests
            request.fail(out_of_memory(request, len(request.text.tokens), "It ran out with no other in its batch"))
            return
        warn_short_of_memory()
        self._max_rows = len(requests) // 2
        for request in reversed(requests):
            if not request.done:
                self._waiting.put_back(request)
                self._stats.preemptions += 1

    def release(self) -> None:
        """Forget that memory ran out. Each batch has freed its own cache."""
        self._max_rows = GENERATE_ROWS

    def _next_batch(self) -> list[Request]:
        requests, counts = list[Request](), Counter[object]()
        while self._waiting:
            for request in self._waiting.next_turn(counts):
                if requests and not self._fit_together([*requests, request]):
                    return requests
                self._waiting.take(request)
                requests.append(request)
                counts[request.caller] += 1
        return requests

    def _fit_together(self, requests: list[Request]) -> bool:
        lengths = {len(request.prompt.tokens) + len(request.tokens) for request in requests}
        # Finished rows are carried along to the end, and must stay within the table of positions.
        reach, limit = max(lengths) + _most_steps(requests), self._policy.max_positions
        return len(requests) <= self._max_rows and (self._pads or len(lengths) == 1) and reach <= (limit or reach)

    def _ignores_padding(self) -> bool:
        """Whether a prompt's tokens are the same whichever ids pad it. Some recurrent layers read the padding."""
        found = []
        for pad in (0, 1):
            params = SamplingParams(temperature=0)
            requests = [
                Request(Prompt.of(range(2, 2 + length)), params, 2, np.random.default_rng(0)) for length in (2, 5)
            ]
            self._generate(requests, pad)
            found.append(requests[0].logprobs)
        return found[0] == found[1]

    def _generate(self, requests: list[Request], pad: int = 0) -> None:
        policy = self._policy
        prompts = [request.text for request in requests]  # one that was interrupted goes on from its tokens
        width = max(len(prompt.tokens) for prompt in prompts)
        tokens, mask = np.full((len(requests), width), pad), np.zeros((len(requests), width), dtype=np.int64)
        paths = [(row + 1) * width + np.arange(-len(prompt.tokens), 0) for row, prompt in enumerate(prompts)]
        for prompt, path in zip(prompts, paths, strict=True):
            tokens.flat[path], mask.flat[path] = prompt.tokens, 1
        inputs = policy.vision.add_media(
            Inputs(upload(tokens, policy.device), upload(mask, policy.device)), prompts, paths
        )
        self._stats.prefill_tokens += int(mask.sum())
        settings = SamplingTensors.of(requests, policy.vocab_size, policy.device)

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = np.stack([request.uniforms(len(request.tokens), 1) for request in requests])
            chosen, logprobs = choose(logits.float(), settings, upload(uniforms, policy.device))
            self._stats.decode_steps += 1
            for request, (token,), (logprob,) in zip(requests, chosen.tolist(), logprobs.tolist(), strict=True):
                request.add(token, logprob, policy.version)
            return torch.full_like(logits, -torch.inf).scatter_(-1, chosen, 0.0)

        def finished(*_: object, **__: object) -> Tensor:
            return torch.tensor([request.done for request in requests], device=policy.device)

        # `generate` fills whatever is not set from the model's own generation config, so that is set aside.
        blank = {base_model(policy.model): GenerationConfig(), policy.model: GenerationConfig()}
        with (
            policy.running(own_attention=True),
            policy.rope.by_sequence(),
            attached("generation_config", blank),
            inputs.embedded_by(policy.model),
        ):
            policy.model.generate(
                input_ids=inputs.tokens,
                attention_mask=inputs.counts,
                generation_config=GenerationConfig(max_new_tokens=_most_steps(requests), use_cache=True),
                logits_processor=[force_our_choice],
                stopping_criteria=[finished],
                **inputs.extra,
            )


def _most_steps(requests: list[Request]) -> int:
    return max(request.limit - len(request.tokens) for request in requests)
