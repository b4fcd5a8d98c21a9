"""An episode that has been written and not yet scored, whoever wrote it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from burnish.chat import Chat
from burnish.chat.response_template import stored_template
from burnish.data import PromptRow
from burnish.rollouts.shares import Share
from burnish.sampling import Sampler, SamplingParams
from burnish.sequence import Ending, Episode, IntArray, Prompt, Sequence

Render = Callable[[PromptRow], Prompt]


@dataclass(frozen=True, eq=False)
class Rollout:
    sequence: Sequence
    ending: Ending
    completion: Any  # as reward functions see it
    completion_ids: IntArray  # all that follows the prompt, whoever wrote it
    prompt: Any = None  # the row's messages, if an environment has added to them
    fields: dict[str, Any] = field(default_factory=dict)  # further arguments for the reward functions
    earned: dict[str, Any] = field(default_factory=dict)  # what get_reward returned, under its class's name
    counts: Counter[str] = field(default_factory=Counter)


class Writer(Protocol):
    """What takes the place of sampling one turn."""

    def __call__(
        self, share: Share, n: int, sampler: Sampler, params: SamplingParams, render: Render | None
    ) -> list[Rollout]:
        """`n` rollouts for each row of the share. `render` serves a row whose prompt an environment has added to."""

    def metrics(self, batch: list[PromptRow], episodes: list[Episode], counts: Counter[str]) -> dict[str, float]:
        """Of a whole batch, from the sum of its rollouts' `counts`."""


def as_completion(chat: Chat, row: PromptRow, tokens: IntArray, prompt: Prompt) -> str | list[dict[str, Any]]:
    """One turn as reward functions see it."""
    if isinstance(row.prompt, str):
        return chat.decode(tokens)
    # Format rewards look for the reasoning tags in the content, so only `add_response_schema` moves them out.
    if stored_template(chat.processing_class):
        return [chat.parse(tokens, prompt=prompt)]
    return [{"role": "assistant", "content": chat.decode(tokens)}]
