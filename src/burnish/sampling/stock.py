"""Batched decoding through the model's own `generate` and cache: for any model, and the engine's plain twin."""

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from burnish.model.layers import attached
from burnish.model.layouts import Inputs
from burnish.model.load import base_model
from burnish.model.policy import Policy
from burnish.objectives.loss import upload
from burnish.sampling.choice import Rules, choose, draw_uniforms
from burnish.sampling.draft import Draft, Group
from burnish.sampling.params import SamplingParams
from burnish.sequence import Prompt


class StockLoop:
    max_rows = 64
    fits = True

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._pads = self._ignores_padding()

    def resume(self, draft: Draft) -> None:
        """Every prompt is computed whole."""

    def advance(self, waiting: list[Group]) -> None:
        drafts: list[Draft] = []
        while waiting and (not drafts or self._fit_together(drafts + waiting[0])):
            drafts += waiting.pop(0)
        if drafts:
            self._generate(drafts)

    def evict(self) -> list[Draft]:
        return []  # a batch is finished in one advance

    def release(self) -> None:
        """Each batch frees its own cache."""

    def forget(self) -> None:
        """No sample is kept."""

    def _fit_together(self, drafts: list[Draft]) -> bool:
        lengths = {len(draft.prompt.tokens) for draft in drafts}
        # Finished rows are carried along to the end, and must stay within the table of positions.
        reach, limit = max(lengths) + max(draft.limit for draft in drafts), self._policy.max_positions
        return len(drafts) <= self.max_rows and (self._pads or len(lengths) == 1) and reach <= (limit or reach)

    def _ignores_padding(self) -> bool:
        """Whether a prompt's tokens are the same whichever ids pad it. Some recurrent layers read the padding."""
        found = []
        for pad in (0, 1):
            params = SamplingParams(temperature=0)
            drafts = [Draft(Prompt.of(range(2, 2 + length)), params, 2, np.random.default_rng(0)) for length in (2, 5)]
            self._generate(drafts, pad)
            found.append(drafts[0].logprobs)
        return found[0] == found[1]

    def _generate(self, drafts: list[Draft], pad: int = 0) -> None:
        policy = self._policy
        width = max(len(draft.prompt.tokens) for draft in drafts)
        tokens, mask = np.full((len(drafts), width), pad), np.zeros((len(drafts), width), dtype=np.int64)
        prompts = [draft.prompt for draft in drafts]
        paths = [(row + 1) * width + np.arange(-len(prompt.tokens), 0) for row, prompt in enumerate(prompts)]
        for prompt, path in zip(prompts, paths, strict=True):
            tokens.flat[path], mask.flat[path] = prompt.tokens, 1
        inputs = policy.sight.show(Inputs(upload(tokens, policy.device), upload(mask, policy.device)), prompts, paths)
        rules = Rules.of(drafts, policy.vocab_size, policy.device)

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            chosen, logprobs = choose(logits.float(), rules, draw_uniforms(drafts, 1, policy.device))
            for draft, (token,), (logprob,) in zip(drafts, chosen.tolist(), logprobs.tolist(), strict=True):
                draft.add(token, logprob, policy.version)
            return torch.full_like(logits, -torch.inf).scatter_(-1, chosen, 0.0)

        def finished(*_: object, **__: object) -> Tensor:
            return torch.tensor([draft.done for draft in drafts], device=policy.device)

        # `generate` fills whatever is not set from the model's own generation config, so that is set aside.
        blank = {base_model(policy.model): GenerationConfig(), policy.model: GenerationConfig()}
        with policy.running(stock=True), attached("generation_config", blank), inputs.embedded_by(policy.model):
            policy.model.generate(
                input_ids=inputs.tokens,
                attention_mask=inputs.counts,
                generation_config=GenerationConfig(max_new_tokens=max(draft.limit for draft in drafts), use_cache=True),
                logits_processor=[force_our_choice],
                stopping_criteria=[finished],
                **inputs.extra,
            )
