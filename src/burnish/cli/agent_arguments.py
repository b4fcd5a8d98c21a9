"""`--tools` and `--environment_factory`: from `file.py:name` and dotted paths to the user's own objects."""

from dataclasses import dataclass
from typing import Any

from burnish.cli.arguments import option
from burnish.cli.user_code import find


@dataclass
class AgentArguments:
    tools: list[str] | None = option(None, "Functions to offer, each as file.py:function.")
    environment_factory: str | None = option(None, "file.py:Class, or a dict of such classes.")

    def trainer_arguments(self) -> dict[str, Any]:
        tools = [find("--tools", spec) for spec in self.tools or ()]
        factory = self.environment_factory and find("--environment_factory", self.environment_factory, noun="class")
        return {"tools": tools or None, "environment_factory": factory}
