"""The README.md of a saved model. It quotes a fixed list of options, so that no secret or local path can reach it."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from burnish.chat import Chat
from burnish.model.adapter_base import BASE
from burnish.model.load import base_model, has_scalar_head
from burnish.runtime import version_of
from burnish.runtime.redaction import without_secrets

FORMAT_VERSION = 1
_SEAL = re.compile(rb"(?s)(.*)<!-- burnish card \d+ (\w+): once edited, it is never rewritten -->\s*")
_LIBRARIES = ("burnish", "transformers", "peft", "torch", "tokenizers")


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    origin: str  # follows the base's name, as in "trained with SFT"
    base: str | None
    task: str  # the hub's pipeline tag
    is_adapter: bool
    stops: tuple[str, ...]
    has_template: bool
    quantization: Mapping[str, Any] | None = None  # of an adapter's base in training
    repo_id: str | None = None
    dataset: str | None = None
    tags: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, chat: Chat, **facts: Any) -> Self:
        inner = base_model(model)
        task = "image-text-to-text" if hasattr(inner.config, "vision_config") else "text-generation"
        return cls(
            base=hub_base(model),
            quantization=getattr(getattr(inner, BASE, None), "quantization", None),
            task="text-classification" if has_scalar_head(model) else task,
            is_adapter=inner is not model,
            stops=tuple(chat.decode([token], verbatim=True) for token in sorted(chat.stop_tokens)),
            has_template=chat.has_template,
            **facts,
        )

    def text(self) -> str:
        base = f"[{self.base}](https://huggingface.co/{self.base})" if self.base else "a local model"
        data = f" on [{self.dataset}](https://huggingface.co/datasets/{self.dataset})" if self.dataset else ""
        opening = f"An adapter for {base}" if self.is_adapter else f"Made from {base}"
        parts = [f"---\n{self._metadata()}---", f"# {self.name}", f"{opening}, {self.origin}{data}.", "## Use"]
        parts.append(f"```python\n{self._example()}\n```")
        if self.task != "text-classification":
            parts.append(f"Generation stops at {' or '.join(f'`{stop}`' for stop in self.stops)}.")
        if self.settings:
            parts += ["## Training", _table("Option", self.settings.items())]
        parts += ["## Versions", _table("Library", ((name, version_of(name)) for name in _LIBRARIES))]
        body = without_secrets("\n\n".join(parts)) + "\n\n"
        seal = f"burnish card {FORMAT_VERSION} {_digest(body.encode())}: once edited, it is never rewritten"
        return f"{body}<!-- {seal} -->\n"

    def _metadata(self) -> str:
        metadata = {
            "library_name": "peft" if self.is_adapter else "transformers",
            "model_name": self.name,
            "base_model": self.base,
            "datasets": self.dataset and [self.dataset],
            "pipeline_tag": self.task,
            "tags": list(dict.fromkeys(["burnish", *self.tags])),
        }
        return yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)

    def _example(self) -> str:
        question = '"What is the capital of Peru?"'
        content = f'[{{"type": "text", "text": {question}}}]' if self.task == "image-text-to-text" else question
        given = f'[{{"role": "user", "content": {content}}}]' if self.has_template else question
        lines = [f"name = {json.dumps(self.repo_id or self.name)}"]
        if self.task == "text-classification":
            lines.append('score = pipeline("text-classification", model=name, function_to_apply="none")')
            return "\n".join(["from transformers import pipeline", "", *lines, 'print(score("Lima is in Peru."))'])
        if not self.is_adapter:
            lines += [f'generate = pipeline("{self.task}", model=name)', f"print(generate({given}))"]
            return "\n".join(["from transformers import pipeline", "", *lines])
        # On the hub an adapter can name only the published base, whose tokenizer and stops would be used.
        imports = "GenerationConfig, pipeline"
        options = "processor=name" if self.task == "image-text-to-text" else "tokenizer=name"
        if self.quantization:
            settings = {
                key: value for key, value in self.quantization.items() if key.startswith(("load", "bnb", "llm"))
            }
            lines.append(f"quantization = BitsAndBytesConfig(**{settings})")
            imports = f"BitsAndBytesConfig, {imports}"
            options += ', model_kwargs={"quantization_config": quantization}'
        lines.append(f'generate = pipeline("{self.task}", model=name, {options})')
        lines.append("stops = GenerationConfig.from_pretrained(name).eos_token_id")
        lines.append(f"print(generate({given}, eos_token_id=stops))")
        return "\n".join([f"from transformers import {imports}", "", *lines])


def is_ours(readme: Path) -> bool:
    """Whether this file may be written: it is missing, or it is a card that nobody has edited."""
    if not readme.exists():
        return True
    found = _SEAL.fullmatch(readme.read_bytes())
    return found is not None and found[2].decode() == _digest(found[1])


def hub_base(model: Any) -> str | None:
    """The hub model that this one was loaded from, unless it is an adapter that needs other weights than those."""
    inner = base_model(model)
    return None if getattr(getattr(inner, BASE, None), "own_weights", False) else hub_name(inner.name_or_path)


def hub_name(name: str | None) -> str | None:
    """`name`, unless it is a path on this machine."""
    is_spelt_so = name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    return name if name and is_spelt_so and not Path(name).exists() else None


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]


def _table(heading: str, rows: Iterable[tuple[str, Any]]) -> str:
    return "\n".join([f"| {heading} | Value |", "| --- | --- |", *(f"| {name} | `{value}` |" for name, value in rows)])
