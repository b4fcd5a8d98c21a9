"""Renders a chat template as transformers does, but with a date that stays fixed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

from burnish.errors import InputError

THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_DATE = re.compile(r"""strftime_now\b(?!\s+is\b)(?:\(\s*(?:"([^"\\]+)"|'([^'\\]+)')\s*\))?""")


@dataclass(frozen=True)
class Template:
    """A chat template. `sources` holds the Jinja text under "default", and any variant for tools under "tool_use"."""

    sources: Mapping[str, str]
    special_tokens: Mapping[str, str]
    now: datetime = field(default_factory=datetime.now)

    def render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError(f"None of the chat templates {sorted(self.sources)} is a default. Set chat_template_path.")
        context = {**self._constants, "tools": tools, **variables, "messages": messages}
        context["add_generation_prompt"] = prompt
        try:
            template, builtins = _compiled(self.sources[name])
            # `render` would spend longer on merging the globals than a short conversation takes to write.
            shared = template.environment.context_class(template.environment, builtins | context, None, template.blocks)
            return "".join(template.root_render_func(shared))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"The chat template fails on this conversation: {error}") from error

    def thinking_switches(self) -> list[str]:
        """Return the template's variables whose names suggest that they turn reasoning on or off."""
        return sorted({name for text in self.sources.values() for name in _names(text)[0] if THINKING.search(name)})

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self.sources.values())

    @cached_property
    def keys(self) -> frozenset[str]:
        """Every name that the template could look up in a message."""
        return frozenset(key for text in self.sources.values() for key in _names(text)[1])

    def dates(self) -> list[str]:
        """Return the date in each format that the template can print. A computed format could show all of it."""
        formats = {a or b or "%c %f" for text in self.sources.values() for a, b in _DATE.findall(text)}
        return sorted(map(self.now.strftime, formats))

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return {**self.special_tokens, "documents": None, "strftime_now": self.now.strftime}


@lru_cache(maxsize=16)
def _compiled(source: str) -> tuple[jinja2.Template, dict[str, Any]]:
    # The public entry points give no way to freeze the date, and copy every message on every render.
    template = _compile_jinja_template(source)
    return template, dict(template.globals)


@lru_cache(maxsize=16)
def _names(source: str) -> tuple[set[str], set[str]]:
    """Return the variables that a template reads, and the keys that it could look up in them."""
    try:
        tree = _compiled(source)[0].environment.parse(source)
    except jinja2.TemplateError:
        return set(), set()
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    keys = constants | {node.attr for node in tree.find_all(nodes.Getattr)}
    return meta.find_undeclared_variables(tree), keys
