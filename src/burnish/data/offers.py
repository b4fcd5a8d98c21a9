"""The tools that a trainer offers the model, as a part of each row's prompt. None can be called here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.data.columns import column
from burnish.data.rows import Row
from burnish.errors import InputError
from burnish.notices import warn_once

_NEEDS_MESSAGES = (
    'tools and environments need a conversation. Write the prompt as [{"role": "user", "content": ...}], for a model '
    "with a chat template."
)


@dataclass(frozen=True)
class ToolSchemas:
    schemas: Mapping[Any, list[dict[str, Any]]]  # by the row's `environment`; under None, for every row
    extends_prompts: bool = False  # whether an environment may add to a prompt, which may then be empty

    def choice(self, row: Mapping[str, Any]) -> Any:
        if None in self.schemas:
            return None
        if (name := column(row, "environment")) not in list(self.schemas):
            known = ", ".join(map(str, self.schemas))
            raise InputError(f"'environment' is {name!r:.40}. Set it to a key of environment_factory: {known}.")
        return name

    def added_to(self, values: Row, row: Row) -> Row:
        """The canonical `values` of `row`, with the schemas among their options."""
        if isinstance(values.get("prompt", values.get("messages", "")), str):
            raise InputError(_NEEDS_MESSAGES)
        if not (schemas := self.schemas[self.choice(row)]):
            return values
        if values["options"]["tools"] not in (None, schemas):
            warn_once("The column 'tools' is left out of the prompts, which list the tools that the model can call.")
        return values | {"options": values["options"] | {"tools": schemas}}
