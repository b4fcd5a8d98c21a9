"""What the record keeps of a step's episodes or sequences: few of them, decoded from the ids that were trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from burnish.algorithms.base import Step
from burnish.chat import Chat
from burnish.chat.display import span_text
from burnish.runtime.records import Json
from burnish.runtime.redaction import without_secrets
from burnish.sequence import Episode, Sequence

_PER_STEP = 2  # groups or units
_TOKENS_PER_STEP = 32_768
_FEWEST_TOKENS = 64  # of a span, however many share the step's
_MOST_CALLS, _MOST_CHARACTERS = 32, 500  # an episode's tool calls, and any text beside its spans


@dataclass(frozen=True)
class SampleDescriber:
    chat: Chat
    reward_weights: Mapping[str, float]
    sides: tuple[str, ...] = ()  # the names of a dataset row's sequences, if it has several

    def groups(self, step: Step) -> list[Json]:
        """The groups with the step's best and worst episodes. The first groups fill any room that is left."""
        groups, holders = step.groups, self._holders(step.groups)
        sizes = [sum(len(episode.sequence.tokens) for episode in group) for group in groups]
        chosen = list(dict.fromkeys([*holders.values(), *range(len(groups))]))[:_PER_STEP]
        if sum(sizes[index] for index in chosen) > _TOKENS_PER_STEP and chosen[-1] not in holders.values():
            chosen = chosen[:1]
        total = sum(sizes[index] for index in chosen)
        credited = any("advantages" in episode.sequence.columns for group in groups for episode in group)
        samples = []
        for index in sorted(chosen):
            room = _TOKENS_PER_STEP * sizes[index] // total // len(groups[index])
            episodes = [self._episode(episode, room, credited) for episode in groups[index]]
            holds = [extreme for extreme, holder in holders.items() if holder == index]
            samples.append(_sample("group", episodes, len(groups)) | {"holds": holds})
        return samples

    def units(self, step: Step) -> list[Json]:
        size = len(self.sides) or 1
        everything = [sequence for unit in step.units for sequence in unit]
        sequences = everything[: _PER_STEP * size]
        shown = [self._sequence(sequence, _TOKENS_PER_STEP // len(sequences)) for sequence in sequences]
        for index, (sequence, facts) in enumerate(zip(sequences, shown, strict=True)):
            if self.sides:
                facts["label"] = self.sides[index % size]
            elif "label" in sequence.columns:
                facts["label"] = "chosen" if sequence.columns["label"] else "rejected"
        total = len(everything) // size
        return [_sample("unit", shown[start : start + size], total) for start in range(0, len(shown), size)]

    def reward(self, episode: Episode) -> float | None:
        """The weighted sum, or None if no function scored it."""
        if np.isnan(episode.rewards).all():
            return None
        return float(np.nansum(episode.rewards * list(self.reward_weights.values())))

    def _holders(self, groups: list[list[Episode]]) -> dict[str, int]:
        """The groups with the "best" reward and the "worst", if those differ. A tie goes to the widest spread."""
        scores = ([reward for reward in map(self.reward, group) if reward is not None] for group in groups)
        ranges = {index: (min(rewards), max(rewards)) for index, rewards in enumerate(scores) if rewards}
        if len({reward for ends in ranges.values() for reward in ends}) < 2:
            return {}
        best = max(ranges, key=lambda index: (ranges[index][1], -ranges[index][0]))
        worst = min(ranges, key=lambda index: (ranges[index][0], -ranges[index][1]))
        return {"best": best, "worst": worst}

    def _episode(self, episode: Episode, room: int, credited: bool) -> Json:
        facts = self._sequence(episode.sequence, room) | {"ending": episode.ending}
        if credited and "advantage" not in facts:  # filtered out, or replaced by a later draw
            facts["masked"] = True
        if len(episode.rewards):
            facts["rewards"] = dict(zip(self.reward_weights, episode.rewards.tolist(), strict=True))
            facts["reward"] = self.reward(episode)
        if episode.feedback:
            facts["feedback"] = _short(episode.feedback)
        if isinstance(episode.completion, list) and (calls := _tool_calls(episode.completion)):
            facts["tool_calls"] = calls[:_MOST_CALLS]
            if len(calls) > _MOST_CALLS:
                facts["omitted_calls"] = len(calls) - _MOST_CALLS
        return facts

    def _sequence(self, sequence: Sequence, room: int) -> Json:
        facts: Json = {"tokens": len(sequence.tokens), "trained_tokens": len(sequence.at)}
        if "advantages" in sequence.columns and sequence.columns["advantages"].size:
            facts["advantage"] = float(f"{sequence.columns['advantages'].mean():.6g}")
        if "mask" in sequence.columns and not sequence.columns["mask"].any():
            facts["masked"] = True
        return facts | {"spans": self._spans(sequence, room)}

    def _spans(self, sequence: Sequence, room: int) -> list[Json]:
        """Runs of trained and untrained tokens. The longest lose their middle until all fit in `room` tokens."""
        trained = sequence.trained
        edges = np.array([0, *np.flatnonzero(np.diff(trained)) + 1, len(trained)])
        longest, spans = _longest(np.diff(edges), room), []
        for start, end in pairwise(edges.tolist()):
            kind = {"trained": bool(trained[start])}
            if end - start <= longest:
                spans.append(kind | self._text(sequence, start, end))
                continue
            head, tail = start + longest // 2, end - longest // 2
            omitted: Json = {"text": "", "omitted": tail - head}
            parts = self._text(sequence, start, head), omitted, self._text(sequence, tail, end)
            spans += [kind | part for part in parts]
        return spans

    def _text(self, sequence: Sequence, start: int, end: int) -> Json:
        # With the token before, since some tokenizers drop the space that opens whatever they decode.
        before = max(start - 1, 0)
        text = span_text(sequence, before, end, self.chat)
        return {"text": text.removeprefix(span_text(sequence, before, start, self.chat))}


def _sample(kind: str, episodes: list[Json], total: int) -> Json:
    return {"kind": kind, "size": len(episodes), "of": total, "episodes": episodes}


def _longest(lengths: np.ndarray, room: int) -> int:
    """The length to which spans must be cut for their sum to be at most `room`."""
    for index, length in enumerate(sorted(lengths.tolist())):
        if length > (share := room // (len(lengths) - index)):
            return max(share, _FEWEST_TOKENS)
        room -= length
    return int(lengths.max())


def _tool_calls(messages: list[dict[str, Any]]) -> list[Json]:
    """Each call with its result, which is among the tool messages that follow its turn, in the same order."""
    calls = []
    for index, message in enumerate(messages):
        results = (m["content"] for m in takewhile(lambda m: m.get("role") == "tool", messages[index + 1 :]))
        for call in message.get("tool_calls") or ():
            function, result = call["function"], next(results, None)
            arguments = function["arguments"]
            calls.append(
                {
                    "name": _short(function["name"]),
                    "arguments": arguments if len(str(arguments)) <= _MOST_CHARACTERS else _short(str(arguments)),
                    "result": None if result is None else _short(_as_text(result)),
                }
            )
    return calls


def _as_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text") or f"[{p.get('type')}]" for p in content)


def _short(text: str) -> str:
    text = without_secrets(text)  # A secret that is cut in two would no longer be recognised.
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."
