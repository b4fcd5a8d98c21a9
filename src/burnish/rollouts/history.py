"""Keeps an episode's ids and messages as they grow. Sampled ids are appended as they are, and never re-encoded."""

from dataclasses import replace
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.errors import InputError
from burnish.rewards.completions import prefill_of
from burnish.rollouts.contents import joined
from burnish.rollouts.tools import UNNAMED
from burnish.sequence import Completion, IntArray, Prompt, Sequence, widened

Messages = list[dict[str, Any]]
_TURN = {"role": "assistant", "content": "."}


class EpisodeHistory:
    def __init__(self, chat: Chat, row: PromptRow, prompt: Prompt, max_tokens: int) -> None:
        self._chat, self._options = chat, row.options
        self.context, self._end = prompt, len(prompt.tokens) + max_tokens
        self.messages: Messages = []  # all that follow the prompt
        # For the template, which is not shown the model's turns. A prefill is part of the first.
        self._template_messages: list[Any] = list(row.prompt[:-1] if prefill_of(row.prompt) else row.prompt)
        self._turns: list[tuple[int, Completion]] = []  # each with its start

    @property
    def room(self) -> int:
        """How many more tokens the episode may have."""
        return self._end - len(self.context.tokens)

    @property
    def num_turns(self) -> int:
        return len(self._turns)

    @property
    def version(self) -> int:
        return min(completion.version for _, completion in self._turns)

    def add_turn(self, completion: Completion, message: dict[str, Any]) -> None:
        self._turns.append((len(self.context.tokens), completion))
        self.context = self.context.then(completion.tokens)
        self.messages.append(message)

    def add_answers(self, answers: Messages) -> bool:
        """Append the results of the last turn's calls, or a user's message, unless they leave no room for a reply."""
        calls = self.messages[-1].get("tool_calls", ()) if answers[0]["role"] == "tool" else ()
        named = [call | {"function": {"name": call["function"]["name"], "arguments": {}}} for call in calls]
        shown = [{"role": "assistant", "content": "", "tool_calls": named} if named else _TURN, *answers]
        try:
            bridge = self._bridge(shown)
        except InputError:
            if answers[0]["role"] != "tool":
                raise
            # A model may write what its template refuses: several calls in a turn, or an id or a name of another form.
            contents = [content for answer in answers for content in ("\n", answer["content"])][1:]
            shown = [_TURN, {"role": "tool", "name": UNNAMED, "content": joined(*contents)}]
            bridge = self._bridge(shown)
        if len(bridge.tokens) >= self.room:
            return False
        self.context = self.context.then(bridge)
        self._template_messages += shown
        self.messages += answers
        return True

    def sequence(self) -> Sequence:
        """Return the whole episode as one sequence, whose targets are the model's own turns."""
        trained = np.zeros(len(self.context.tokens), dtype=bool)
        for start, completion in self._turns:
            trained[start : start + len(completion.tokens)] = True
        logprobs = np.concatenate([completion.logprobs for _, completion in self._turns])
        sequence = Sequence.from_mask(self.context.tokens, trained, self.context.media)
        return replace(sequence, candidates=self._candidates()).with_columns(sampler_logprobs=logprobs)

    def _candidates(self) -> IntArray | None:
        turns = [(turn.candidates, turn.tokens) for _, turn in self._turns if turn.candidates is not None]
        if len(turns) < len(self._turns):
            return None
        width = max(candidates.shape[1] for candidates, _ in turns)
        return np.concatenate([widened(*turn, width) for turn in turns])

    def _bridge(self, shown: Messages) -> Prompt:
        return self._chat.bridge(
            self._template_messages + shown[:1], shown[1:], sampled=self._turns[-1][1].tokens, **self._options
        )
