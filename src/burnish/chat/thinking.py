"""Finds how a template marks reasoning, and the setting of its variables under which a model writes some."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from burnish.chat.dialect import Renderer
from burnish.chat.messages import Escape, Message, Untrained
from burnish.chat.probes import ANSWER, CALL, TAG, THOUGHT, USER, between, conversation, excerpt, sentinel
from burnish.chat.template import THINKING
from burnish.errors import InputError

_REASONED = (THOUGHT, CALL._replace(reasoning=True))  # Some templates write reasoning only before a call.


@dataclass(frozen=True)
class ReasoningBlock:
    """A reasoning block is `opening`, the reasoning, then `closing`. Each holds a marker and the text around it."""

    opening: str
    closing: str
    assumed: bool = False  # the prompt opens a block, but the template never shows how one ends
    given: bool = False  # the user named the markers

    @property
    def closer(self) -> str:
        return self.closing.strip()

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.rstrip())

    def extract_reasoning(self, message: Message, escape: Escape) -> Message:
        """Move reasoning typed at the start of an answer to its own field, since templates cut at the closer."""
        if message.role != "assistant" or message.reasoning or not (self.given or THINKING.search(self.opening)):
            return message
        opener, closer = self.opening.strip(), escape(self.closer)
        head, found, rest = message.content.partition(closer)
        opened = head.lstrip().startswith(escape(opener))
        # An escaped closer means nothing to the template, so without its opener it is just text.
        if not found or not (opened or closer == self.closer):
            return message
        reasoning, content = head.lstrip().removeprefix(escape(opener)), rest.lstrip()
        inline = (opener if opened else "") + reasoning + self.closer + rest.removesuffix(content)
        lifted = replace(message, content=content, reasoning=reasoning.strip(), inline=inline)
        if not message.untrained:
            return lifted
        moved = (self._moved(span, lifted, len(head) - len(reasoning.lstrip()), message) for span in message.untrained)
        return replace(lifted, untrained=tuple(span for spans in moved for span in spans))

    def _moved(self, span: Untrained, lifted: Message, thought: int, typed: Message) -> Iterator[Untrained]:
        """Yield what `span` of the `typed` content covers in each field. The reasoning was typed at `thought`."""
        start, end, answer = span.start - thought, span.end - thought, len(typed.content) - len(lifted.content)
        if start < len(lifted.reasoning) and end > 0:
            before, after = self.opening * (span.start == 0), self.closing * (end > len(lifted.reasoning))
            yield Untrained("reasoning", max(start, 0), end, before, after)
        if span.end > answer:
            yield Untrained("content", max(span.start - answer, 0), span.end - answer)


def find_reasoning_block(render: Renderer) -> ReasoningBlock | None:
    """Return the markers on either side of a reasoning sentinel, or else the block that the prompt opens."""
    user, thought = sentinel("text", 0), sentinel("thought", 1)
    for turn in _REASONED:
        for mode in render.modes():
            text = render.with_variables(mode).probe(USER, turn)
            if thought not in text:
                continue
            before, after = between(text, user, thought), between(text, thought, sentinel("text", 1))
            openers, closer = list(TAG.finditer(before)), TAG.search(after)
            if not openers or not closer:
                return None
            opening = before[openers[-1].start() :]
            if opening + sentinel("text", 1) in render.probe(USER, ANSWER) and not THINKING.search(opening):
                return None  # That is the role's header, not a block.
            return ReasoningBlock(opening, after.removesuffix(after[closer.end() :].lstrip()))
    for mode in render.modes():
        tail = between(render.with_variables(mode).probe(USER, prompt=True), user)
        *_, last = None, *TAG.finditer(tail)
        if last and THINKING.search(last[0]) and "/" not in last[0] and not (space := tail[last.end() :]).strip():
            return ReasoningBlock(last[0] + space, f"{space}{last[0][0]}/{last[0][1:]}{space}", assumed=True)
    return None


def given_reasoning_block(render: Renderer, opener: str, closer: str) -> ReasoningBlock:
    """Return the block between the user's markers, spaced as the template spaces it if it writes reasoning at all."""
    thought = sentinel("thought", 1)
    renders = (render.with_variables(mode).probe(USER, turn) for turn in _REASONED for mode in render.modes())
    if not (text := next((text for text in renders if thought in text), "")):
        return ReasoningBlock(opener, closer, given=True)
    opener, closer = opener.strip(), closer.strip()
    if not (block := re.search(rf"({re.escape(opener)}\s*){thought}(\s*{re.escape(closer)}\s*)", text)):
        raise InputError(
            f"reasoning_markers say that reasoning is written {excerpt(opener + thought + closer)}, but the chat "
            f"template writes {excerpt(text)}. Correct them or leave them unset."
        )
    return ReasoningBlock(block[1], block[2], given=True)


def find_mode(render: Renderer, channel: ReasoningBlock | None) -> dict[str, bool]:
    """Return the switch to flip, if any, so that reasoning can follow the prompt. The user's variables stay set."""
    modes = [mode for mode in render.modes() if not mode.keys() & render.variables.keys()]
    prompts = [render.with_variables(mode).probe(USER, prompt=True) for mode in modes]
    for turn in _REASONED:
        for mode, prompt in zip(modes, prompts, strict=True):
            with suppress(InputError):
                finished = render.with_variables(mode)(conversation([USER, turn]))
                if prompt and finished.startswith(prompt) and sentinel("thought", 1) in finished:
                    return mode
    return next((mode for mode, prompt in zip(modes, prompts, strict=True) if channel and channel.is_open(prompt)), {})
