"""Finds the token that ends an assistant turn, and cuts such a turn out of a render."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from burnish.chat import probes
from burnish.chat.dialect import Renderer
from burnish.chat.messages import Message, Tools
from burnish.chat.probes import ANSWER, CALL, RESULT, TAG, THOUGHT, USER, between, excerpt, sentinel, shared_start
from burnish.chat.template import THINKING
from burnish.chat.thinking import ReasoningBlock
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError


@dataclass(frozen=True)
class TurnEnding:
    """How one kind of turn ends."""

    stop: str
    history: str | None = None  # the marker that takes its place once another message follows
    # Some templates write the stop only when the next message arrives. It then replaces `surplus` with `unwritten`.
    surplus: str = ""
    unwritten: str = ""

    def close(self, turn: str) -> str:
        return turn.removesuffix(self.surplus) + self.unwritten


@dataclass(frozen=True)
class Turn:
    """An assistant's turn as text, and the prompt that it would be sampled from."""

    prompt: str
    completion: str
    spliced: bool  # the completion was put together, since no render of the conversation continues this prompt


@dataclass(frozen=True)
class TurnCutter:
    """Cuts an assistant's turn out of a conversation's render."""

    render: Renderer
    channel: ReasoningBlock | None
    text: TurnEnding
    call: TurnEnding | None
    stop: re.Pattern[str]  # matches any stop

    def cut(self, messages: list[Message], index: int, tools: Tools) -> Turn:
        message, channel = messages[index], self.channel
        prompt = self.render(messages[:index], tools, prompt=True)
        is_foreign = channel and channel.given and not (self.render.dialect.reasoning or self._opens(prompt))
        if message.reasoning and channel and is_foreign:
            # The template knows nothing of this block, so the model writes all of it before its answer.
            bare = self.cut([*messages[:index], replace(message, reasoning="", inline="")], index, tools)
            typed = message.inline.startswith(channel.opening.strip())
            block = message.inline if typed else channel.opening + message.reasoning + channel.closing
            return replace(bare, completion=block + bare.completion)
        finished = self.render(messages[: index + 1], tools)
        body = self._continuation(prompt, finished, message)
        spliced = body is None
        if body is None:
            body = self._splice(prompt, finished, message)
        if stop := self.stop.search(body):
            body = body[: stop.end()]
        elif (ending := self.call if message.calls else self.text) and ending.unwritten:
            body = ending.close(body)
        require_uncut(self.render, channel, message, index, body)
        return Turn(prompt, body, spliced)

    @cached_property
    def header(self) -> str:
        """The part of the generation prompt that names the role."""
        return self._shared[len(shared_start(self._shared, self.render.probe(USER))) :]

    def _opens(self, prompt: str) -> bool:
        return self.channel is not None and self.channel.is_open(prompt)

    def _continuation(self, prompt: str, finished: str, message: Message) -> str | None:
        """Return what `finished` adds to `prompt`, if it continues it and closes any block that it opened."""
        if not finished.startswith(prompt):
            return None
        rest = finished[len(prompt) :]
        if self.channel and self.channel.is_open(prompt):
            reasoning, closed, _ = rest.partition(self.channel.closer)
            if not closed or (message.reasoning.strip() and not reasoning.strip()):
                return None
        return rest

    def _splice(self, prompt: str, finished: str, message: Message) -> str:
        """Return the turn as it is rendered after one fixed user message, fitted to the real prompt."""
        history, opens = probes.conversation([USER]), self._opens(prompt)
        if opens == self._opens(self._prompt) and not self._prefills_closed_block(prompt):
            body = self._continuation(self._prompt, self.render([*history, message]), message)
            if body is not None:
                return body
        bare = self.render([*history, replace(message, reasoning="", inline="")])
        prefill = self._prompt[len(self._shared) :]
        scaffolding = not prefill.strip() or THINKING.search(prefill) or self._prefills_closed_block(self._prompt)
        if not bare.startswith(self._shared) or not (scaffolding or self._opens(self._prompt)):
            raise InputError(
                "The chat template's prompt for a turn is not how it starts that turn. "
                f"The prompt ends {excerpt(prompt)}, and the finished turn {excerpt(finished)}. "
                "Set chat_template_path to a template in which they agree."
            )
        body = bare[len(self._shared) :].removeprefix(self._empty_block)
        return message.reasoning.strip() + self.channel.closing + body if self.channel and opens else body

    def _prefills_closed_block(self, prompt: str) -> bool:
        return self.channel is not None and prompt.rstrip().endswith(self.channel.closer)

    @cached_property
    def _prompt(self) -> str:
        return self.render.probe(USER, prompt=True)

    @cached_property
    def _shared(self) -> str:
        """What the prompt and a finished answer have in common, after the fixed user message."""
        return shared_start(self._prompt, self.render.probe(USER, ANSWER))

    @cached_property
    def _empty_block(self) -> str:
        """What an answer without reasoning has in its place, beyond the shared part."""
        lead = self.render.probe(USER, ANSWER)[len(self._shared) :].partition(sentinel("text", 1))[0]
        if self.channel is None or self.channel.closer not in lead:
            return ""
        return lead.removesuffix(lead.partition(self.channel.closer)[2].lstrip())


def require_uncut(render: Renderer, channel: ReasoningBlock | None, message: Message, index: int, text: str) -> None:
    """Refuse an answer that `text` holds only in part, because the template acts on a tag in it."""
    if message.content.strip() in text:
        return
    known = [tag for tag in TAG.findall(message.content) if render.template.mentions(tag)]
    if channel and channel.closer in message.content:
        raise InputError(f"The chat template cuts message {index} at {channel.closer!r}. Remove that from its text.")
    if known and not message.calls:
        raise InputError(
            f"The chat template cuts message {index} at {known[-1]!r}. Remove that from its text, or if it marks "
            "reasoning, give Chat the reasoning_markers."
        )


def find_text_ending(
    render: Renderer, vocabulary: Vocabulary, eos: Collection[str], given: Collection[str]
) -> TurnEnding:
    """Find how an answer ends. Generation stops on the markers in `eos` anyway, and `given` are the user's stops."""
    final = _without_unasked_prompt(render, vocabulary, between(render.probe(USER, ANSWER), sentinel("text", 1)))
    followed = between(render.probe(USER, ANSWER, USER, prompt=True), sentinel("text", 1), sentinel("text", 2))
    renders = f"After the last answer it writes {excerpt(final)}, and after an earlier one {excerpt(followed)}."
    if given:
        if ending := _given(render, final, followed, vocabulary, given):
            return ending
        raise InputError(f"The chat template ends an answer with none of stop_tokens. {renders} Name one that it does.")
    if ending := _written(render, final, followed, vocabulary, eos) or _unwritten(final, followed, vocabulary):
        return ending
    raise InputError(
        "The chat template ends an answer with no token of this vocabulary, so the model could not learn to stop. "
        f"{renders} "
        "Set chat_template_path to a template made for this tokenizer, or to one that ends answers with eos_token."
    )


def find_call_ending(
    render: Renderer, vocabulary: Vocabulary, eos: Collection[str], given: Collection[str], text: TurnEnding
) -> TurnEnding | None:
    """Return how a turn that calls a tool ends, or None if the template does not show it."""
    value = sentinel("value", 1)
    final = _without_unasked_prompt(render, vocabulary, between(render.probe(USER, CALL), value))
    followed = between(render.probe(USER, CALL, RESULT, prompt=True), value, sentinel("text", 2))
    if text.stop in final:
        return TurnEnding(text.stop, text.history)
    if given and (ending := _given(render, final, followed, vocabulary, given)):
        return ending
    # The markers that close a call are not a stop when the template leaves it to the next message to end the turn.
    late = _unwritten(final, followed, vocabulary)
    is_late = late and (text.unwritten or late.stop == text.stop)
    ending = late if is_late else _written(render, final, followed, vocabulary, eos)
    first_of_two = between(render.probe(USER, CALL._replace(calls=2)), value)
    if ending and ending.stop in first_of_two.rpartition(sentinel("value", 1, 1))[0]:
        return None  # It closes each call, not the turn.
    return ending


def can_stop_on(marker: str, render: Renderer, stops: Collection[str]) -> bool:
    """Return whether `marker` never occurs inside a turn. Some templates also end reasoning with it."""
    start = len(shared_start(render.probe(USER, prompt=True), render.probe(USER, ANSWER)))
    turns = [render.probe(USER, ANSWER)[start:]]
    for mode in render.modes():
        for turn in (THOUGHT, CALL._replace(reasoning=True)):
            turns.append(between(render.with_variables(mode).probe(USER, turn), sentinel("thought", 1)))
    stop = re.compile("|".join(map(re.escape, stops)))
    return not any(marker in stop.split(turn)[0] for turn in turns)


def _given(
    render: Renderer, final: str, followed: str, vocabulary: Vocabulary, stops: Collection[str]
) -> TurnEnding | None:
    """Return the ending of a turn at the first of `stops` that follows it."""
    ending = _written(render, final, followed, vocabulary, stops)
    return ending if ending and ending.stop in stops else _unwritten(final, followed, vocabulary, stops)


def _written(
    render: Renderer, final: str, followed: str, vocabulary: Vocabulary, eos: Collection[str]
) -> TurnEnding | None:
    """Return the ending of a turn whose last render holds its terminator."""
    last, later = vocabulary.find_markers(final), vocabulary.find_markers(followed)
    if not last:
        return None
    common = 0
    while common < min(len(last), len(later)) and last[common][0] == later[common][0]:
        common += 1
    shared, rest = [m[0] for m in last[:common]], [m[0] for m in last[common:]]
    ends_question = shared and between(render.probe(USER), sentinel("text", 0)).lstrip().startswith(shared[-1])
    if shared and (ends_question or all(marker in eos for marker in rest)):
        return TurnEnding(next((marker for marker in shared if marker in eos), shared[-1]))
    stop = next((marker for marker in shared + rest if marker in eos), rest[-1])
    # A marker that leads straight into the next message's text is that message's header, not a terminator.
    closes = stop == rest[0] and common < len(later) and followed[later[common].end() :].strip()
    return TurnEnding(stop, later[common][0] if closes and not _opens_messages(render, later[common][0]) else None)


def _opens_messages(render: Renderer, marker: str) -> bool:
    """Return whether `marker` starts the conversation or the generation prompt, where it closes nothing."""
    question, prompt = render.probe(USER, ANSWER).partition(sentinel("text", 0))[0], render.probe(USER, prompt=True)
    header = prompt[len(shared_start(prompt, render.probe(USER))) :]
    return any(text.lstrip().startswith(marker) for text in (question, header))


def _unwritten(final: str, followed: str, vocabulary: Vocabulary, among: Collection[str] = ()) -> TurnEnding | None:
    """Return the ending of a turn that only the next message closes: the first marker which that message brings."""
    start = len(shared_start(final, followed))
    markers = [m for m in vocabulary.find_markers(followed) if m.end() > start and (not among or m[0] in among)]
    if not markers or final[start:].strip():
        return None
    return TurnEnding(markers[0][0], surplus=final[start:], unwritten=followed[start : markers[0].end()])


def _without_unasked_prompt(render: Renderer, vocabulary: Vocabulary, tail: str) -> str:
    """Remove the generation prompt from `tail`, for the templates that end every render with it."""
    prompt = render.probe(USER, prompt=True)
    after_user = between(prompt, sentinel("text", 0))
    if prompt != render.probe(USER) or not (markers := vocabulary.find_markers(after_user)):
        return tail
    header = after_user[markers[0].end() :].lstrip()
    return tail.removesuffix(header)
