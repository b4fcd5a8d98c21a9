"""Fills dataclasses from flags and a config file.

Reading needs no dataclass, so the file's environment variables can be set before anything heavy is imported. The
spellings are HfArgumentParser's, but that class leaves a file's values unchecked and has no way to say None.
"""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.cli.config_file import read_config
from burnish.cli.values import accepts_boolean, convert, did_you_mean
from burnish.errors import InputError

# What people type out of habit, where the nearest spelling would point at the wrong option.
_HABITS = {
    "lr": "learning_rate",
    "lora": "use_peft",
    "use_lora": "use_peft",
    "max_new_tokens": "max_completion_length",
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",
}


@dataclass(frozen=True)
class Setting:
    name: str
    value: Any  # as typed; see `convert`
    place: str = ""  # "line 3 of run.yaml", or nothing for a flag

    @property
    def where(self) -> str:
        return f"{self.name} ({self.place})" if self.place else f"--{self.name}"


def read_command_line(words: Sequence[str]) -> tuple[list[Setting], dict[str, str]]:
    """The settings, weakest first, and the environment variables that config files ask for."""
    flags = _flags(words)
    settings: list[Setting] = []
    environment: dict[str, str] = {}
    for path in [convert(flag.value, str, where=flag.where) for flag in flags if flag.name == "config"]:
        for name, (value, line) in read_config(path).items():
            setting = Setting(name, value, f"line {line} of {path}")
            if name == "env":
                environment |= _environment(setting)
            else:
                settings.append(setting)
    return settings + [flag for flag in flags if flag.name != "config"], environment


def fill(classes: Sequence[type], settings: Sequence[Setting]) -> list[Any]:
    """One instance of each dataclass. Of two settings of one name, the later wins."""
    hints = [_field_types(cls) for cls in classes]
    known = {name: hint for own in hints for name, hint in own.items()}
    values = dict(_resolve(setting, known) for setting in settings)
    return [
        cls(**{name: values[name] for name in own if name in values}) for cls, own in zip(classes, hints, strict=True)
    ]


def _field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def _flags(words: Sequence[str]) -> list[Setting]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            groups.append((name.replace("-", "_"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise InputError(f"{word!r} follows no flag. Write flags as --name value, such as --config run.yaml.")
    return [Setting(name, values[0] if len(values) == 1 else values or ()) for name, values in groups]


def _environment(setting: Setting) -> dict[str, str]:
    variables = setting.value
    if isinstance(variables, dict) and not any(isinstance(value, dict | list | None) for value in variables.values()):
        environment = {str(name): str(value) for name, value in variables.items()}
        if all(name and "=" not in name and "\0" not in name + value for name, value in environment.items()):
            return environment
    raise InputError(f"{setting.where} takes environment variables, as indented lines of `NAME: value`.")


def _resolve(setting: Setting, known: Mapping[str, Any]) -> tuple[str, Any]:
    if setting.name in known:
        return setting.name, convert(setting.value, known[setting.name], where=setting.where)
    negated = setting.name.removeprefix("no_")
    if setting.value == () and accepts_boolean(known.get(negated)):
        return negated, False
    special, prefix = ("env", "") if setting.place else ("config", "--")
    advice = did_you_mean(_HABITS.get(setting.name, setting.name), [*known, special], prefix=prefix)
    raise InputError(f"Unknown option {setting.where}.{advice or ' --help lists the options.'}")
