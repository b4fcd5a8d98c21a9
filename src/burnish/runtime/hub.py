"""Loads everything that comes from a model folder or the hub, and so decides alone on `trust_remote_code`."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from burnish.errors import InputError, first_line, unknown_format
from burnish.runtime.logs import warn_once

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"
# What adapter_config.json cannot say of a base. docs/reference/stored-formats.md lists its keys.
BASE_FILE = "burnish_base.json"
BASE_FORMAT_VERSION = 1
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "pytorch_model.bin")


def pick_hub_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return those of a model's loading options that say where its files are."""
    return {key: value for key, value in (options or {}).items() if key in _HUB_OPTIONS and value is not None}


def portable(hub: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hub options that also hold for another repository."""
    return {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}


def load_pretrained(loader: Callable[..., T], name: str, *, trust_remote_code: bool, **options: Any) -> T:
    """Call a transformers `from_pretrained`, turning its complaints about `name` into short errors."""
    if trust_remote_code:
        warn_once("trust_remote_code is on: Python code that ships with a model will run on this machine.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Cannot load {name}: there is no such folder.")
    try:
        return loader(name, trust_remote_code=trust_remote_code, **options)
    except InputError:
        raise
    except (ImportError, TypeError) as error:
        raise InputError(f"Cannot load {name} with these options: {first_line(error)}") from error
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise InputError(
                f"{name} needs Python code of its own. Read that code, then set trust_remote_code=True "
                "(--trust_remote_code) to run it."
            ) from error
        raise _explained(name, error) from error


def find_file(name: str, file: str, **hub: Any) -> Path | None:
    """Return a model's file, or None if it has none.

    transformers takes any fault of the hub for a missing file, and loads the model without its template or its stops.
    Once a file has been found here it is in the cache, on which transformers falls back.
    """
    from huggingface_hub.errors import LocalEntryNotFoundError
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file, **hub)
    except OSError as error:
        is_missing = error.__cause__ is None  # from the folder, or by the hub's own word
        is_unanswered = isinstance(error.__cause__, LocalEntryNotFoundError) or (_status(error) or 0) >= 429
        if is_missing or (is_unanswered and _is_known_missing(name, file, _status(error), hub)):
            return None
        raise _explained(name, error, file) from error
    return Path(path) if path else None


def read_json(name: str, file: str, **hub: Any) -> dict[str, Any]:
    """Return one of a model's JSON files, or nothing if it has none."""
    path = find_file(name, file, **hub)
    return json.loads(path.read_bytes()) if path else {}


def read_base(adapter: str, **hub: Any) -> dict[str, Any]:
    """Return the keys of `BASE_FILE` for any adapter. "weights" is where its base is to be loaded from."""
    config, base = read_json(adapter, ADAPTER_CONFIG, **hub), read_json(adapter, BASE_FILE, **hub)
    if base.get("format_version", BASE_FORMAT_VERSION) != BASE_FORMAT_VERSION:
        raise unknown_format(f"{BASE_FILE} in {adapter}", base["format_version"], BASE_FORMAT_VERSION)
    named = config.get("base_model_name_or_path")
    base = {"name": named, "revision": config.get("revision")} | base
    if not (folder := base.get("folder")) or Path(named or "").name != folder:  # then the user has named another
        return base | {"weights": named, "revision": config.get("revision")}
    if not base["own_weights"]:
        return base | {"weights": base["name"]}
    places = (Path(adapter, folder), Path(adapter).resolve().parent / folder)  # it may have moved with the adapter
    return base | {"weights": next((str(path) for path in places if path.is_dir()), named), "revision": None}


def _is_known_missing(name: str, file: str, status: int | None, hub: Mapping[str, Any]) -> bool:
    """Return whether an uncached file does not exist. Offline, a model whose weights are cached counts as whole."""
    from huggingface_hub import is_offline_mode, try_to_load_from_cache

    def cached(file: str) -> object:
        path = Path(hub.get("subfolder", ""), file).as_posix()
        return try_to_load_from_cache(name, path, hub.get("cache_dir"), hub.get("revision"))

    # The cache answers with neither a path nor None where it has recorded that the file does not exist.
    if status == 404 or is_offline_mode() or hub.get("local_files_only") or not isinstance(cached(file), str | None):
        return True
    return status is None and any(isinstance(cached(weights), str) for weights in _WEIGHTS)


def _explained(name: str, error: Exception, file: str | None = None) -> InputError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in _causes(error))

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if caused_by(GatedRepoError):
        reason = f"it is gated. Accept its licence at https://huggingface.co/{name}, then {log_in}."
    elif caused_by(RepositoryNotFoundError):
        reason = f"no folder or hub model has that name. Check its spelling. For a private one, {log_in}."
    elif caused_by(RevisionNotFoundError):
        reason = f"{first_line(error)} Give another revision."
    elif status := _status(error):
        remedy = f"See that the token may read it: {log_in}" if status in (401, 403) else "Try again later"
        reason = f"the hub answered {status} for {file or 'one of its files'}. {remedy}."
    elif "couldn't connect" in str(error):
        reason = "it is not in the cache, and the hub cannot be reached. Check the connection, or give a folder."
    else:
        reason = f"{first_line(error)} Give a hub name or a folder saved by transformers."
    return InputError(f"Cannot load {name}: {reason}")


def _status(error: BaseException) -> int | None:
    """Return the status of the HTTP reply behind an error."""
    replies = (getattr(cause, "response", None) for cause in _causes(error))
    return next((reply.status_code for reply in replies if reply is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
