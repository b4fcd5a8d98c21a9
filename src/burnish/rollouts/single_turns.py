"""Episodes that are one sampled turn each."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.rollouts.rollout import Rollout, RolloutRequest, as_completion
from burnish.sequence import Completion, Sequence
from burnish.threads import waited


def single_turns(chat: Chat, commission: RolloutRequest) -> AbstractContextManager[list[Rollout]]:
    """As `Writer.start`. The built-in sampler decodes at once, so its tokens do not depend on any thread's speed."""
    share, sampler = commission.share, commission.sampler
    sampler.skip(share.start)
    groups = sampler.submit([row.served for row in share.rows], commission.params, commission.n)
    sampler.skip(len(share.batch) - share.stop)

    @contextmanager
    def written() -> Iterator[list[Rollout]]:
        yield [
            _rollout(chat, row, turn) for row, group in zip(share.rows, waited(groups), strict=True) for turn in group
        ]

    return written()


def _rollout(chat: Chat, row: PromptRow, turn: Completion) -> Rollout:
    sequence = Sequence.from_completion(row.served, turn.tokens).with_columns(sampler_logprobs=turn.logprobs)
    return Rollout(
        replace(sequence, candidates=turn.candidates),
        "answer" if turn.finish_reason == "stop" else "length",
        as_completion(chat, row, turn.tokens, row.served),
        turn.tokens,
        turn.version,
    )
