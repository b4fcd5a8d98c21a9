"""transformers' `trainer_state.json`, with the states of the callbacks that export one."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer_callback import ExportableState

from burnish.errors import first_line
from burnish.runtime.files import write_json
from burnish.runtime.logs import log, warn_once
from burnish.runtime.redaction import HIDDEN, redacted, without_secrets

FILE = "trainer_state.json"
_PROGRESS = """epoch global_step num_input_tokens_seen total_flos log_history best_metric best_global_step
    best_model_checkpoint stateful_callbacks"""  # the rest follows from the options of the run that goes on


def write_trainer_state(state: TrainerState, callbacks: Iterable[Any], folder: Path) -> None:
    exported = {name: [_exported(callback) for callback in same] for name, same in _by_class(callbacks).items()}
    state.stateful_callbacks = {
        name: states[0] if len(states) == 1 else states for name, states in exported.items() if None not in states
    }
    values = {field.name: getattr(state, field.name) for field in fields(state)}
    values["log_history"] = without_secrets(state.log_history)
    write_json(folder / FILE, values, skipkeys=True, default=_loggable)


def read_trainer_state(state: TrainerState, folder: Path) -> None:
    saved = json.loads((folder / FILE).read_text(encoding="utf-8"))
    vars(state).update({name: saved[name] for name in _PROGRESS.split()})


def restore_callbacks(state: TrainerState, callbacks: Iterable[Any], *, wanted: bool) -> None:
    """Give the callbacks their saved states if `wanted`, in place, since the user may hold them."""
    present = _by_class(callbacks)
    for name, saved in state.stateful_callbacks.items():
        if wanted and name not in present:
            log.warning("The checkpoint holds the state of a %s, but this trainer has no such callback.", name)
        elif wanted:
            for callback, own in zip(present[name], saved if isinstance(saved, list) else [saved], strict=False):
                whole = {"args": {}, "attributes": {}} | _unhidden(own, callback.state())
                vars(callback).update(vars(type(callback).from_state(whole)))
        elif name in present:
            log.info("%s starts afresh. Set restore_callback_states_from_checkpoint to have it go on.", name)


def has_stopped_early(callbacks: Iterable[Any]) -> bool:
    """Whether early stopping ended the run. Another callback, such as a time limit, stops it to be resumed."""
    stoppers = (callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback))
    return any(each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers)


def _by_class(callbacks: Iterable[Any]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            found[type(callback).__name__].append(callback)
    return dict(found)


def _exported(callback: Any) -> Any:
    try:
        return redacted(json.loads(json.dumps(callback.state(), default=_plain)))
    except Exception as error:  # the user's code must not cost the run its checkpoint
        reason = f"{type(error).__name__}: {first_line(error)}"
        warn_once(f"The state of {type(callback).__name__} is not JSON, so checkpoints leave it out ({reason}).")
        return None


def _unhidden(saved: Any, present: Any) -> Any:
    """`saved`, with the callback's present values where checkpoints hide a secret."""
    if isinstance(saved, dict) and isinstance(present, dict):
        return {name: _unhidden(value, present.get(name, value)) for name, value in saved.items()}
    return present if saved == HIDDEN or (HIDDEN in str(saved) and saved == redacted(present)) else saved


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def _loggable(value: Any) -> Any:
    """Convert for JSON whatever a callback has put into the history, such as a table for a tracker."""
    if hasattr(value, "tolist"):
        return value.tolist()
    warn_once(f"The log history holds a {type(value).__name__}, which {FILE} only names.")
    return f"<{type(value).__name__}>"
