"""Encodes the assistant's turns, and merges them into as few sequences as their prompts allow.

The plain way renders each turn after all its history, which takes quadratic time. While a template only appends, turns
are cut from a window instead and chained, and the chain is trusted only if it ends up as the plain way's last turn.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from burnish.chat.encoder import Encoder
from burnish.chat.grammar import trained_turns
from burnish.chat.media import ServedTokens
from burnish.chat.messages import STRIDE, Message, Tools, window
from burnish.chat.turns import TurnCutter
from burnish.chat.weights import tokens_from_end, untrained_text
from burnish.errors import InputError
from burnish.sequence import Media, Sequence


@dataclass
class Branch:
    """Ids that end with a turn's stop, and which of them are trained."""

    tokens: list[int]
    trained: bytearray
    media: tuple[Media, ...] = ()


def turn_sequences(
    encoder: Encoder, messages: list[Message], tools: Tools, variables: Mapping[str, Any], *, append_only: bool
) -> list[Sequence]:
    """Encode the trained turns of a conversation, as `Chat.sequences` describes."""
    turns = Turns(encoder, encoder.grammar.for_turns(messages, bool(tools), variables), tools)
    indices = trained_turns(messages)
    if append_only:
        branches = turns.bridged(messages, indices)
    elif len(indices) <= STRIDE or any(message.visuals for message in messages):
        branches = turns.one_by_one(messages, indices)
    else:
        branches = turns.chained(messages, indices) or turns.one_by_one(messages, indices)
    return [Sequence.from_mask(branch.tokens, np.frombuffer(branch.trained, bool), branch.media) for branch in branches]


@dataclass(frozen=True)
class Turns:
    """Encodes the turns of one conversation in the plain way, by windows, or with bridges."""

    encoder: Encoder
    cutter: TurnCutter
    tools: Tools

    def one_by_one(self, messages: list[Message], indices: list[int]) -> list[Branch]:
        return self._merge([], (self._turn(messages, index) for index in indices))

    def chained(self, messages: list[Message], indices: list[int]) -> list[Branch] | None:
        """Return what `one_by_one` gives, or None if a window rendered a turn differently from the whole history."""
        branches: list[Branch] = []
        appends = guessed = False
        for number in range(0, len(indices), STRIDE):
            stride = indices[number : number + STRIDE]
            if appends and self._extend(branches[-1], messages, indices[number - 1], stride):
                guessed = True
                continue
            if guessed and branches[-1].tokens != self._turn(messages, indices[number - 1]).tokens:
                return None
            count = max(len(branches), 1)
            self._merge(branches, (self._turn(messages, index) for index in stride))
            appends, guessed = len(branches) == count, False
        return None if guessed and branches[-1].tokens != self._turn(messages, indices[-1]).tokens else branches

    def bridged(self, messages: list[Message], indices: list[int]) -> list[Branch]:
        """Return the first prompt, then turns and bridges, as in an episode."""
        if not indices:
            return []
        branch = self._turn(messages, indices[0])
        for earlier, index in pairwise(indices):
            mode = self.cutter.render.variables
            bridge = self.encoder.bridge(messages[:index], earlier, self.tools, mode, branch.tokens[-1:])
            served = ServedTokens(branch.tokens, branch.media).then(bridge)
            _, _, completion, trained = self._cut(messages, index)
            branch = Branch(served.ids + completion, branch.trained + bytes(len(bridge.ids)) + trained, served.media)
        return [branch]

    def _extend(self, branch: Branch, messages: list[Message], last: int, indices: list[int]) -> bool:
        """Add the turns at `indices` to a branch that ends with that at `last`, if their window only appends."""
        near, shift = window(messages, last, indices[-1] + 1)
        try:
            turns = [self._turn(near, index - shift) for index in (last, *indices)]
        except InputError:  # The whole conversation decides whether it is a fault, and at which message.
            return False
        stop = len(turns[0].tokens) - 1
        if len(merged := self._merge([], turns)) > 1:
            return False
        branch.tokens[-1:] = merged[0].tokens[stop:]
        branch.trained += merged[0].trained[stop + 1 :]
        return True

    def _merge(self, branches: list[Branch], turns: Iterable[Branch]) -> list[Branch]:
        """Add `turns` to `branches`, such that each follows exactly its own prompt.

        A turn joins the branch before it if it starts with that branch, whose stop may have been respelt as history
        spells it. Otherwise it starts a new one, in which the earlier turns are only context.
        """
        for turn in turns:
            if branches:
                tokens, last = branches[-1].tokens, len(branches[-1].tokens) - 1
                in_prompt = last < len(turn.tokens) - 1 and turn.trained.find(True, 0, last + 1) < 0
                stops_alike = in_prompt and turn.tokens[last] in (tokens[last], *self.encoder.history_stops)
                if stops_alike and turn.tokens[:last] == tokens[:last]:
                    turn.trained[: last + 1] = branches.pop().trained
            branches.append(turn)
        return branches

    def _turn(self, messages: list[Message], index: int) -> Branch:
        text, ids, completion, trained = self._cut(messages, index)
        if any(message.visuals for message in messages[:index]):
            prompt = self.encoder.encode(text, messages[:index], every_turn=True)
        else:
            prompt = self.encoder.as_served(ServedTokens(ids))
        return Branch(prompt.ids + completion, bytearray(len(prompt.ids)) + trained, prompt.media)

    def _cut(self, messages: list[Message], index: int) -> tuple[str, list[int], list[int], bytearray]:
        """Return a turn's prompt as text and as ids, the ids of its completion, and which of those are trained."""
        vocabulary, turn = self.encoder.vocabulary, self.cutter.cut(messages, index, self.tools)
        prompt = vocabulary.encode(turn.prompt)
        completion = vocabulary.encode_after(turn.prompt, prompt, turn.completion)
        if not completion or completion[-1] not in self.encoder.stops:
            raise InputError(f"Message {index} is not encoded with a stop token at its end: {turn.completion[-80:]!r}.")
        trained = bytearray([True]) * len(completion)
        if messages[index].untrained:

            def render(alone: list[Message]) -> str:
                return self.cutter.cut(messages[:index] + alone, index, self.tools).completion

            for _, start, end in untrained_text([messages[index]], turn.completion, render):
                first, last = tokens_from_end(vocabulary, turn.completion, start, end)
                for place in range(max(len(completion) - first, 0) if start else 0, len(completion) - last):
                    trained[place] = False
        return turn.prompt, prompt, completion, trained
