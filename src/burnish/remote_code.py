"""The one path by which anything is loaded from a model folder or the hub, and `trust_remote_code` with it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from burnish.errors import InputError, first_line
from burnish.notices import warn_once

T = TypeVar("T")

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def pick_hub_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those of a model's loading options that say where its files are."""
    return {key: value for key, value in (options or {}).items() if key in _HUB_OPTIONS and value is not None}


def load_pretrained(loader: Callable[..., T], name: str, *, trust_remote_code: bool, **options: Any) -> T:
    """Call a transformers `from_pretrained`, turning its complaints about `name` into short errors."""
    if trust_remote_code:
        warn_once("trust_remote_code is on: Python code that ships with a model will run on this machine.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Cannot load {name}: there is no such folder.")
    try:
        return loader(name, trust_remote_code=trust_remote_code, **options)
    except (ImportError, TypeError) as error:
        raise InputError(f"Cannot load {name} with these options: {first_line(error)}") from error
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise InputError(
                f"{name} needs Python code of its own. Read that code, then set trust_remote_code=True "
                "(--trust_remote_code) to run it."
            ) from error
        reason = first_line(error)
        raise InputError(f"Cannot load {name}: {reason} Give a hub name or a folder saved by transformers.") from error
