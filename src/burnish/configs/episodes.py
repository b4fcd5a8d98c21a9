"""What all methods that sample share: the limits on an episode, and where and how far ahead it may be written."""

from dataclasses import dataclass, fields

from burnish.configs.base import option
from burnish.configs.options import POSITIVE, Ledger, at_least, check, honoured, is_default
from burnish.configs.vllm import VLLM_LEDGER, VLLMOptions

EPISODE_LEDGER: Ledger = (
    VLLM_LEDGER
    | honoured("max_tool_calling_iterations", at_least(0).or_none())
    | honoured("max_staleness", at_least(0))
    | honoured("max_turns max_tool_result_length", at_least(1).or_none())
    | honoured("tool_timeout environment_timeout", POSITIVE.or_none())
)


@dataclass
class EpisodeOptions(VLLMOptions):
    max_tool_calling_iterations: int | None = option(None, "The most turns of an episode whose calls are answered.")
    max_turns: int | None = option(100, "The most assistant turns in an episode.")
    tool_timeout: float | None = option(60.0, "Seconds for a tool call. After that the model reads an error.")
    environment_timeout: float | None = option(600.0, "Seconds for an environment's other calls, such as reset.")
    max_tool_result_length: int | None = option(10_000, "Characters of a tool's result that the model is shown.")
    max_staleness: int = option(0, "Optimizer steps by which sampling and rewards may run ahead of training.")


def check_episode_options(options: EpisodeOptions) -> None:
    """For `burnish eval`, which has these options without a config."""
    for field in fields(options):
        value = getattr(options, field.name)
        check(field.name, value, EPISODE_LEDGER[field.name], changed=not is_default(field, value))
