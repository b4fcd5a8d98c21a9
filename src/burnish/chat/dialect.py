"""Finds the form of messages that a template understands, by trying each form until its sentinels come through."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product, zip_longest
from typing import Any, Literal

from burnish.chat import probes
from burnish.chat.messages import REASONING_KEYS, ROLES, Message, Tools
from burnish.chat.probes import ANSWER, CALL, RESULT, SYSTEM, THOUGHT, USER, Shape, sentinel
from burnish.chat.template import Template
from burnish.chat.vocabulary import VISUAL
from burnish.errors import InputError


@dataclass(frozen=True)
class Dialect:
    """The form in which one template expects messages."""

    parts: frozenset[str] = frozenset()  # the roles whose content must be a list of parts
    system: bool = True  # without the role, a system message is folded into the first user message
    reasoning: str | None = None  # its key, "part", or None if the template never renders it
    json_arguments: bool = False
    empty: Literal["string", "null", "absent"] = "string"  # the content of a turn that only calls tools

    def folds(self, messages: list[Message]) -> bool:
        return not self.system and [message.role for message in messages[:2]] == ["system", "user"]

    def spell(self, messages: list[Message]) -> list[dict[str, Any]]:
        if self.folds(messages):
            system, user, *rest = messages
            content = "\n\n".join(filter(None, (system.content, user.content)))
            messages = [replace(user, content=content, visuals=system.visuals + user.visuals), *rest]
        return [self._spell(message) for message in messages]

    def describe(self, *, tools: bool) -> str:
        facts = ["content as a list of parts" if "user" in self.parts else "content as a string"]
        if not self.system:
            facts.append("system text before the first user message")
        if self.reasoning:
            facts.append("reasoning as a part" if self.reasoning == "part" else f"reasoning in {self.reasoning}")
        if tools:
            facts.append("arguments as a JSON string" if self.json_arguments else "arguments as a mapping")
        return ", ".join(facts)

    def _spell(self, message: Message) -> dict[str, Any]:
        text = message.content if self.reasoning else message.inline + message.content
        like = message.role if message.role in ROLES else "system"
        content: Any = [{"type": "text", "text": text}] if like in self.parts else text
        if message.visuals:
            content = _parts(message)
        spelt = {**message.extra, "role": message.role, "content": content}
        if message.calls:
            write = (lambda value: json.dumps(value, ensure_ascii=False)) if self.json_arguments else dict
            spelt["tool_calls"] = [
                {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": write(call.arguments)}}
                for call in message.calls
            ]
            if not text and self.empty == "null":
                spelt["content"] = None
            elif not text and self.empty == "absent":
                del spelt["content"]
        if message.reasoning and self.reasoning == "part":
            thought = {"type": "thinking", "thinking": message.reasoning}
            spelt["content"] = [thought, {"type": "text", "text": text}] if text else [thought]
        elif message.reasoning and self.reasoning:
            spelt[self.reasoning] = message.reasoning
        if message.name is not None:
            spelt["name"] = message.name
        if message.call_id is not None:
            spelt["tool_call_id"] = message.call_id
        return spelt


def _parts(message: Message) -> list[dict[str, str]]:
    """Return the content as parts. A template is told only the kind of an image or a video."""
    parts = []
    for text, visual in zip_longest(message.content.split(VISUAL), message.visuals):
        parts += [{"type": "text", "text": text}] if text else []
        parts += [{"type": visual.kind}] if visual else []
    return parts


@dataclass(frozen=True)
class Renderer:
    """A template, with the dialect and the variables that it is run with."""

    template: Template
    dialect: Dialect = Dialect()
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        return self.template.render(self.dialect.spell(messages), tools, prompt, self.variables)

    def probe(self, *shapes: Shape, prompt: bool = False) -> str:
        """Return the render of a sentinel conversation, or nothing if the template refuses it."""
        tools = probes.tools() if any(shape.calls for shape in shapes) else None
        try:
            return self(probes.conversation(shapes), tools, prompt=prompt)
        except InputError:
            return ""

    def with_dialect(self, **changes: Any) -> "Renderer":
        return replace(self, dialect=replace(self.dialect, **changes))

    def with_variables(self, variables: Mapping[str, Any]) -> "Renderer":
        return replace(self, variables={**self.variables, **variables})

    def modes(self) -> Iterator[dict[str, bool]]:
        """Yield the thinking modes to try: no change, and then each flip of one switch."""
        yield {}
        for value, name in product((True, False), self.template.thinking_switches()):
            yield {name: value}


def find_dialect(render: Renderer) -> Renderer:
    """Return `render` with its template's dialect. What no form brings through is left for the checks to refuse."""
    for find in (_find_content, _find_system, _find_calls, _find_results, _find_reasoning):
        render = find(render)
    return render


def knows_role(render: Renderer, role: str) -> bool:
    """Return whether the template writes a message of this role, and differently from one of a made-up role."""
    made_up = sentinel("role", 0)
    for before, after in (((), (USER,)), ((USER,), ()), ((USER, ANSWER), ()), ((USER, CALL), ())):
        text, other = (render.probe(*before, Shape(name), *after) for name in (role, made_up))
        if shows(text, sentinel("text", len(before))) and text.lower() != other.lower().replace(made_up, role):
            return True
    return False


def _find_content(render: Renderer) -> Renderer:
    for roles in ((), ROLES, ("user",)):
        trial = render.with_dialect(parts=frozenset(roles))
        if shows(trial.probe(USER, ANSWER), sentinel("text", 0), sentinel("text", 1)):
            return trial
    render(probes.conversation([USER, ANSWER]))  # The template's own complaint, if it has one, says the most.
    raise InputError(
        "The chat template does not write the text of a user message and its answer, as a string or as parts: "
        f"{probes.excerpt(render.probe(USER, ANSWER))}."
    )


def _either_form(render: Renderer, role: str) -> tuple[Renderer, Renderer]:
    return render, render.with_dialect(parts=render.dialect.parts ^ {role})


def _find_system(render: Renderer) -> Renderer:
    for trial in _either_form(render, "system"):
        if shows(trial.probe(SYSTEM, USER, prompt=True), sentinel("text", 0), sentinel("text", 1)):
            return trial
    return render.with_dialect(system=False)


def _find_calls(render: Renderer) -> Renderer:
    key = sentinel("key", 1)
    for empty, json_arguments in product(("string", "null", "absent"), (False, True)):
        trial = render.with_dialect(empty=empty, json_arguments=json_arguments)
        text = trial.probe(USER, CALL)
        python_literal, escaped_twice = f"{{'{key}':" in text, f'\\"{key}' in text
        if shows(text, sentinel("name", 1), key, sentinel("value", 1)) and not (python_literal or escaped_twice):
            return trial
    return render


def _find_results(render: Renderer) -> Renderer:
    trials = _either_form(render, "tool")
    return next((t for t in trials if shows(t.probe(USER, CALL, RESULT, prompt=True), sentinel("text", 2))), render)


def _find_reasoning(render: Renderer) -> Renderer:
    for turn, mode, key in product((THOUGHT, CALL._replace(reasoning=True)), render.modes(), (*REASONING_KEYS, "part")):
        trial = render.with_dialect(reasoning=key)
        if shows(trial.with_variables(mode).probe(USER, turn), sentinel("thought", 1)):
            return trial
    return render


def shows(text: str, *sentinels: str) -> bool:
    """Return whether each sentinel appears, and not merely because a list of parts was printed as a literal."""
    leaks = (f"{q}{key}{q}: {q}{mark}" for mark in sentinels for key in ("text", "thinking") for q in "'\"")
    return all(mark in text for mark in sentinels) and not any(leak in text for leak in leaks)
