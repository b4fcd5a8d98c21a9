"""Reads `generation_kwargs`, which overrides options of sampling under transformers' names, and gives stop strings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from burnish.chat import Chat
from burnish.configs.options import Ledger, check
from burnish.errors import InputError
from burnish.sampling.params import StopStrings, checked_strings

if TYPE_CHECKING:
    from burnish.sampling import SamplingParams

HELP = 'Overrides for the sampling options above, and stop strings, such as {"stop_strings": ["</answer>"]}.'
# The keys that `generation_kwargs` may hold, and the option that each overrides.
OPTIONS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_completion_length"
}


def chosen_sampling(args: Any, ledger: Ledger, options: Mapping[str, str] = OPTIONS) -> dict[str, Any]:
    """The values of `options` in `args`, with its `generation_kwargs` applied, under the names of `SamplingParams`."""
    chosen = {key: getattr(args, name) for key, name in options.items()} | {"stop_strings": ()}
    for key, value in (args.generation_kwargs or {}).items():
        name = f"generation_kwargs[{key!r}]"
        if key == "stop_strings":
            chosen[key] = () if value is None else checked_strings(value, name)
        elif key in options:
            check(name, value, ledger[options[key]])
            chosen[key] = value
        elif (key, value) != ("do_sample", True):
            raise InputError(f"{name} is not supported. Use {', '.join(chosen)}.")
    chosen["max_tokens"] = chosen.pop("max_new_tokens")
    return chosen | {"top_k": chosen.get("top_k") or 0}


def sampling_params(chosen: Mapping[str, Any], chat: Chat) -> "SamplingParams":
    """What `chosen_sampling` gave, for a model whose turns end as `chat` says."""
    from burnish.sampling import SamplingParams  # a config is also read where no model is, as by `burnish inspect`

    strings = StopStrings(chosen["stop_strings"], chat) if chosen["stop_strings"] else None
    return SamplingParams(**{**chosen, "stop_strings": strings}, stop_tokens=chat.stop_tokens)
