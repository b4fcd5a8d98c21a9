"""Compares what a resumed run is given with what its checkpoint was trained with."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from burnish.errors import InputError
from burnish.model.weights import digests_agree
from burnish.runtime.redaction import redacted
from burnish.runtime.serialization import State
from burnish.training.schedule import Schedule
from burnish.training.split import Split

_FIXED = ("optim", "teacher_model_kind")  # the saved state means nothing under another value
_ONE_PROCESS = {"num_processes": 1, "tensor_parallel_size": 1, "pipeline_parallel_size": 1}  # where a run names none
_SHOWN = reprlib.Repr()
_SHOWN.maxstring = 120


@dataclass(frozen=True)
class Changes:
    names: set[str] = field(default_factory=set)  # of options, and "data", "batch" and "step size"
    phrases: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "; ".join(self.phrases)


def compare(then: State, now: State, split: Split) -> Changes:
    """The differences between two runs' descriptions. One that a run cannot go on through is refused."""
    if then["method"] != now["method"]:
        raise InputError(f"it was trained with {then['method']}, not {now['method']}.")
    changes = Changes(_batch_changes(then, now))
    then = then | {"options": _ONE_PROCESS | redacted(then["options"])}
    if "precision" not in then["options"] and now["options"]["precision"] == "fp16":
        # That run knew no fp16, whose rounding of the smallest frozen weights has changed their digests.
        then = then | {"options": then["options"] | {"precision": "fp32 or bf16"}, "weights": now["weights"]}
    for name in [name for name in now["options"] if name in then["options"]]:  # another version may have others
        for path, old, new in _differences(name, then["options"][name], now["options"][name]):
            if name in _FIXED:
                raise InputError(f"it was trained with {name}={old!r}, not {new!r}. Set that back.")
            changes.names.add(name)
            changes.phrases.append(_phrase(path, old, new))
    if then["template"] != now["template"]:
        changes.phrases.append("the chat template is another")
    changes.phrases.extend(_weight_changes(then, now))
    if phrase := _data_change(then["data"], now["data"], split):
        changes.names.add("data")
        changes.phrases.append(phrase)
    return changes


def _weight_changes(then: State, now: State) -> Iterator[str]:
    """Describe a changed teacher or reference. Refuse other base weights, which the trained ones would not fit."""
    if bool(then["options"]["peft_config"]) != bool(now["options"]["peft_config"]):
        return  # the learner refuses this, and names a parameter
    # A new adapter starts at random, and leaves the base as it is whatever was drawn.
    relied_on = ("frozen",) if now["options"]["peft_config"] else ("frozen", "initial")
    for name in sorted(then["weights"].keys() | now["weights"].keys()):
        old, new = then["weights"].get(name), now["weights"].get(name)
        replaced = name.replace("frozen", "replaced")
        if replaced.endswith("replaced") and (replaced in then["weights"]) != (replaced in now["weights"]):
            continue  # an older checkpoint has one digest of both, which cannot be compared
        if old and new and digests_agree(old, new):
            continue
        if name.endswith(relied_on):
            if old and new:
                model = then["options"]["model"]
                raise InputError(
                    f"the {name} weights are not those that it was trained with. Give the model that the run began "
                    f"with ({model}), in the same revision, dtype and quantization."
                )
        else:
            yield f"the {name} weights are others"


def _batch_changes(then: State, now: State) -> set[str]:
    """Which of the batch and the step size have changed. Both are counted over all ranks."""

    def sizes(given: State) -> dict[str, Any]:
        options = given["options"]
        size = given.get("batch_size", options["per_device_train_batch_size"])
        num_batches = options["gradient_accumulation_steps"]
        return {"batch": (size, num_batches), "step size": size * num_batches}

    return {name for name, size in sizes(now).items() if size != sizes(then)[name]}


def optimizer_changes(schedule: Schedule, saved: State) -> list[str]:
    """The changed settings of an optimizer that the user built, of which the options say nothing."""
    groups = zip(saved["origin"]["groups"], redacted(schedule.groups), strict=False)
    found = (
        _phrase(*difference) for old, new in groups for difference in _differences("optimizer", _rate(old), _rate(new))
    )
    return list(dict.fromkeys(found))


def _rate(group: State) -> State:
    """The group's settings, with the rate before any warm-up as "lr"."""
    rate = group.get("initial_lr", group.get("lr"))
    return {name: value for name, value in group.items() if name != "initial_lr"} | {"lr": rate}


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and bool(old) == bool(new):
        for key in sorted(old.keys() | new.keys()):
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield path, old, new


def _phrase(name: str, old: Any, new: Any) -> str:
    return f"{name} was {_SHOWN.repr(old)} and is {_SHOWN.repr(new)}"


def _data_change(then: State, now: State, split: Split) -> str | None:
    if split.rows.is_stream and then["num_sequences"] != now["num_sequences"]:  # it is read as far as max_steps
        is_shorter = now["num_sequences"] < then["num_sequences"]
        same = is_shorter or split.examples.digest(then["num_sequences"]) == then["tokens"]
        return None if same else "the data stream begins with other tokens"
    if then["num_rows"] != now["num_rows"]:
        return f"the data had {then['num_rows']:,} rows and has {now['num_rows']:,}"
    if then["tokens"] != now["tokens"]:
        return "the data has as many rows, but other tokens"
    if then["source"] and now["source"] and then["source"] != now["source"]:
        return "the data has the same tokens, but another file name, other columns or other images"
    return None
