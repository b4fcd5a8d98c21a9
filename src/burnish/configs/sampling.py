"""The options of sampling, and their translation into `SamplingParams`.

`burnish eval --help` reads this module, so it imports torch only when it translates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from burnish.configs.options import declarations, option
from burnish.configs.rules import check, number
from burnish.configs.types import Kwargs, NonNegativeInt, PositiveFloat, PositiveInt, UnitFloat
from burnish.errors import InputError

if TYPE_CHECKING:
    from burnish.chat import Chat
    from burnish.sampling import SamplingParams

# The keys that `generation_kwargs` may hold, and the option that each overrides.
_KEYS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_completion_length"
}


@dataclass
class SamplingOptions:
    """How the tokens of a completion are drawn."""

    max_completion_length: PositiveInt | None = option(512, "The most tokens in a completion.")
    temperature: PositiveFloat = option(1.0, "Divides the logits, in sampling and in the loss.")
    top_p: Annotated[float, number(lambda value: 0 < value <= 1, "above 0 and at most 1")] = option(
        1.0, "Sample from the likeliest tokens that together have this probability."
    )
    top_k: NonNegativeInt | None = option(0, "Sample from this many of the likeliest tokens. 0: from all.")
    min_p: UnitFloat | None = option(None, "Skip tokens less likely than this share of the likeliest.")
    repetition_penalty: PositiveFloat = option(1.0, "Above 1, makes tokens that have appeared less likely.")
    generation_kwargs: Kwargs = option(None, f"Gives stop_strings, or overrides any of {', '.join(_KEYS)}.")

    def sampling_options(self) -> dict[str, Any]:
        """Returns these options with `generation_kwargs` applied, under the names that `SamplingParams` has."""
        return apply_generation_kwargs(self, _KEYS)


def apply_generation_kwargs(args: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """Lays `args.generation_kwargs` over the options of `args`. `keys` names the option that each key overrides."""
    from burnish.sampling.params import checked_strings

    chosen = {key: getattr(args, name) for key, name in keys.items()} | {"stop_strings": ()}
    for key, value in (args.generation_kwargs or {}).items():
        name = f"generation_kwargs[{key!r}]"
        if key == "stop_strings":
            chosen[key] = () if value is None else checked_strings(value, name)
        elif key in keys:
            check(name, value, declarations(args)[keys[key]].rule)
            chosen[key] = value
        elif (key, value) != ("do_sample", True):
            raise InputError(f"{name} is not supported. Use {', '.join(chosen)}.")
    chosen["max_tokens"] = chosen.pop("max_new_tokens")
    return chosen | {"top_k": chosen.get("top_k") or 0}


def sampling_params(chosen: Mapping[str, Any], chat: "Chat") -> "SamplingParams":
    """Translates what `sampling_options` returned, for a model whose turns end as `chat` says."""
    from burnish.sampling.params import SamplingParams, StopStrings

    strings = StopStrings(chosen["stop_strings"], chat) if chosen["stop_strings"] else None
    return SamplingParams(**{**chosen, "stop_strings": strings}, stop_tokens=chat.stop_tokens)
