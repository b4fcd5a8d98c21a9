"""An episode that has been written and not yet scored, whoever wrote it."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from burnish.chat import Chat
from burnish.chat.response_template import stored_template
from burnish.data import PromptRow
from burnish.rollouts.desk import Desk
from burnish.rollouts.shares import Share
from burnish.sampling import SamplingParams
from burnish.sampling.base import BaseSampler
from burnish.sequence import Ending, Episode, IntArray, Prompt, Sequence

Render = Callable[[PromptRow], Prompt]


@dataclass(frozen=True, eq=False)
class Rollout:
    sequence: Sequence
    ending: Ending
    completion: Any  # as reward functions see it
    completion_ids: IntArray  # all that follows the prompt, whoever wrote it
    version: int  # of the oldest weights that wrote a token
    prompt: Any = None  # the row's messages, if an environment has added to them
    fields: dict[str, Any] = field(default_factory=dict)  # further arguments for the reward functions
    earned: dict[str, Any] = field(default_factory=dict)  # what get_reward returned, under its class's name
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Commission:
    """`n` rollouts for each row of the share."""

    share: Share
    n: int
    sampler: BaseSampler
    params: SamplingParams
    render: Render | None  # serves a row whose prompt an environment has added to
    desk: Desk | None  # None: the training thread sees it through


class Writer(Protocol):
    """What takes the place of sampling one turn."""

    def start(self, commission: Commission) -> AbstractContextManager[list[Rollout]]:
        """Call this on the training thread. With a desk, another thread enters the result, and scores within it."""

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
