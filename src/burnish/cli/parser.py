"""Fills dataclasses from flags and a config file, for the commands and, as `TrlParser`, for users' scripts.

Reading needs no dataclass, so the file's environment variables can be set before anything heavy is imported. The
spellings are HfArgumentParser's, but that class leaves a file's values unchecked and has no way to say None.
"""

import dataclasses
import os
import sys
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from burnish.cli.config_file import Section, read_config, read_env_file
from burnish.cli.help import asks_for_help, script_help
from burnish.cli.values import accepts_boolean, convert
from burnish.configs.options import refused_values
from burnish.configs.rules import refuse
from burnish.configs.unknown import remedy
from burnish.errors import InputError
from burnish.launch.job import is_launched
from burnish.runtime.logs import log, warn_once
from burnish.runtime.redaction import remember
from burnish.runtime.terminal import guard_exit, say


class TrlParser:
    """Fills one instance of each of `dataclass_types` from flags, and from the YAML file that `--config` names."""

    def __init__(self, dataclass_types: Any = None, *, prog: str | None = None, description: str | None = None) -> None:
        is_one = dataclasses.is_dataclass(dataclass_types)
        self.dataclass_types: list[type] = list([dataclass_types] if is_one else dataclass_types or ())
        self.prog, self.description = prog or Path(sys.argv[0]).name, description
        self._defaults: dict[str, Any] = {}
        if "config" in known_options(self.dataclass_types):
            raise InputError("A dataclass has a field called config, but --config names a YAML file. Rename the field.")

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Return the instances, in the order of their classes.

        An unknown option is an error, or with `fail_with_unknown_args=False` a warning if it is in a file.
        `return_remaining_strings` adds a list of the unknown ones' words instead, and `separate_remaining_strings`
        makes that two lists: the file's and the command line's.
        """
        guard_exit()
        words = list(sys.argv[1:] if args is None else args)
        if asks_for_help(words):
            say(script_help(self.prog, self.description, self.dataclass_types))
            raise SystemExit(0)
        given, variables = read_command_line(words)
        settings, others = split_known(self.dataclass_types, given)  # a script may have an env_file of its own
        before = dict(os.environ)
        unknown, variables = apply_environment(others, variables)
        _warn_if_late(name for name, value in variables.items() if before.get(name) != value)
        for setting in [] if return_remaining_strings else unknown:
            if fail_with_unknown_args or not setting.place:
                settings.append(setting)  # `fill` refuses it, together with any other fault
            else:
                log.warning("%s It had no effect.", unknown_option(setting, self.dataclass_types))
        instances = fill(self.dataclass_types, settings, self._defaults)
        if not return_remaining_strings:
            return tuple(instances)
        in_files = [word for setting in unknown if setting.place for word in setting.words]
        in_flags = [word for setting in unknown if not setting.place for word in setting.words]
        return (*instances, in_files, in_flags) if separate_remaining_strings else (*instances, in_files + in_flags)

    def parse_args_into_dataclasses(
        self, args: Iterable[str] | None = None, return_remaining_strings: bool = False
    ) -> tuple[Any, ...]:
        """`parse_args_and_config`, under the name that `HfArgumentParser` gives it."""
        return self.parse_args_and_config(args, return_remaining_strings)

    def set_defaults_with_config(self, **kwargs: Any) -> list[str]:
        """Replace the defaults of these fields. Returns, as flags, those that no class has."""
        known = known_options(self.dataclass_types)
        self._defaults |= kwargs
        return [word for name, value in kwargs.items() if name not in known for word in (f"--{name}", str(value))]


@dataclass(frozen=True)
class Setting:
    name: str
    value: Any  # as typed; see `convert`
    place: str = ""  # "line 3 of run.yaml", or nothing for a flag
    words: tuple[str, ...] = ()  # as a command line would spell it

    @property
    def where(self) -> str:
        return f"{self.name} ({self.place})" if self.place else f"--{self.name}"


@dataclass(frozen=True)
class Option:
    """A field that settings can fill, with its type."""

    field: Field[Any]
    hint: Any

    def read(self, setting: Setting) -> Any:
        if setting.value == () and "const" in self.field.metadata:
            return self.field.metadata["const"]
        value = convert(setting.value, self.hint, where=setting.where)
        if choices := self.field.metadata.get("choices"):
            for item in value if isinstance(value, list) else [value]:
                if item is not None and item not in choices:
                    raise InputError(f"{setting.where} takes one of {', '.join(map(str, choices))}, not {item!r}.")
        return value


def read_settings(words: Sequence[str]) -> list[Setting]:
    """Read the flags and any config files, and set the environment variables that they ask for."""
    settings, environment = read_command_line(words)
    return apply_environment(settings, environment)[0]


def apply_environment(settings: list[Setting], variables: dict[str, str]) -> tuple[list[Setting], dict[str, str]]:
    """Set `variables` and, over them, those of every env_file. Returns the other settings, and all that was set."""
    others = [setting for setting in settings if setting.name != "env_file"]
    if is_launched():  # its launcher has done this, with files that may be on another machine
        return others, {}
    for setting in settings:
        if setting.name == "env_file":
            for path in convert(setting.value, list[str], where=setting.where):
                variables = variables | read_env_file(path)
    os.environ.update(variables)  # torch and transformers read it when they are imported
    return others, variables


def read_command_line(words: Sequence[str]) -> tuple[list[Setting], dict[str, str]]:
    """Return the settings, weakest first, and the environment variables that config files ask for."""
    flags = _flags(words)
    settings: list[Setting] = []
    environment: dict[str, str] = {}
    for path in [convert(flag.value, str, where=flag.where) for flag in flags if flag.name == "config"]:
        for name, (value, line) in read_config(path).items():
            setting = Setting(name, value, f"line {line} of {path}", (f"--{name}", str(value)))
            if name == "env":
                environment |= _environment(setting)
            else:
                settings.append(setting)
    settings += [flag for flag in flags if flag.name != "config"]
    remember([environment, *({setting.name: setting.value} for setting in settings)])
    return settings, environment


def fill(classes: Sequence[type], settings: Sequence[Setting], defaults: Mapping[str, Any] | None = None) -> list[Any]:
    """Build one instance of each dataclass. Of two settings of one name, the later wins, or adds to the first."""
    known, values = known_options(classes), dict(defaults or {})
    flagged: set[str] = set()
    faults: list[str | None] = []
    for setting in settings:
        if (option := _option_for(setting, known)) is None:
            faults.append(unknown_option(setting, classes))
            continue
        try:
            name, value = option.field.name, option.read(setting) if setting.name in known else False
        except InputError as error:
            faults.append(str(error))
            continue
        if option.field.metadata.get("repeatable") and value and (earlier := values.get(name)):
            if isinstance(value, dict) and name in flagged:
                for key in value:
                    if earlier.get(key, value[key]) != value[key]:
                        warn_once(f"--{name} gives {key} twice, and only the later one is used.")
            value = earlier | value if isinstance(value, dict) else earlier + value
        # A launcher adds resume_from_checkpoint to the user's flags when it restarts a run.
        elif name in flagged and values[name] != value and name != "resume_from_checkpoint":
            advice = " Give all of its values after one flag." if isinstance(value, list) else ""
            warn_once(f"--{name} is given twice, and only the later one is used.{advice}")
        values[name] = value
        if not setting.place:
            flagged.add(name)
    remember(values)
    if faults:
        refuse([*faults, *(fault for cls in classes for fault in refused_values(cls, values))])
    for name, option in known.items():
        if option.field.name not in values and option.field.default is option.field.default_factory is MISSING:
            raise InputError(f"--{name} is missing. {option.field.metadata.get('help', '')}".strip())
    return [
        cls(**{field.name: values[field.name] for field in fields(cls) if field.init and field.name in values})
        for cls in classes
    ]


def known_options(classes: Sequence[type]) -> dict[str, Option]:
    """Return each field under its name, and under its aliases."""
    return {name: option for cls in classes for name, option in _options_of(cls).items()}


def split_known(classes: Sequence[type], settings: Sequence[Setting]) -> tuple[list[Setting], list[Setting]]:
    """Separate the settings that one of the classes takes from the rest."""
    known = known_options(classes)
    taken = [setting for setting in settings if _option_for(setting, known)]
    return taken, [setting for setting in settings if setting not in taken]


def unknown_option(setting: Setting, classes: Sequence[type]) -> str:
    special, prefix = ("env", "") if setting.place else ("config", "--")
    advice = remedy(setting.name, {name: prefix + name for name in [*known_options(classes), special, "env_file"]})
    return f"Unknown option {setting.where}.{advice or ' --help lists the options.'}"


def _option_for(setting: Setting, known: Mapping[str, Option]) -> Option | None:
    if setting.name in known:
        return known[setting.name]
    negated = known.get(setting.name.removeprefix("no_"))
    return negated if negated and setting.value == () and accepts_boolean(negated.hint) else None


def _flags(words: Sequence[str]) -> list[Setting]:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise InputError(f"{word!r} follows no flag. Write flags as --name value, such as --config run.yaml.")
    return list(map(_flag, groups))


def _flag(words: list[str]) -> Setting:
    name, equals, value = words[0][2:].partition("=")
    values = [value, *words[1:]] if equals else words[1:]
    return Setting(name.replace("-", "_"), values[0] if len(values) == 1 else values or (), words=tuple(words))


def _environment(setting: Setting) -> dict[str, str]:
    if isinstance(setting.value, Section) and all(isinstance(value, str) for value in setting.value.written.values()):
        environment = setting.value.written
        if all(name and "=" not in name and "\0" not in name + value for name, value in environment.items()):
            return environment
    raise InputError(f"{setting.where} takes environment variables, as indented lines of `NAME: value`.")


def _warn_if_late(names: Iterable[str]) -> None:
    """The hub's library reads the token when it needs it, and its other variables when it is imported."""
    late = [name for name in names if name.startswith("HF_") and name != "HF_TOKEN"]
    if late and "huggingface_hub.constants" in sys.modules:
        log.warning("%s came after huggingface_hub was imported. Set it before the script starts.", ", ".join(late))


@cache
def _options_of(cls: type) -> dict[str, Option]:
    hints, known = typing.get_type_hints(cls), {}
    for field in filter(lambda field: field.init, fields(cls)):
        aliases = field.metadata.get("aliases") or ()
        for name in [field.name, *([aliases] if isinstance(aliases, str) else aliases)]:
            known[name.lstrip("-").replace("-", "_")] = Option(field, hints[field.name])
    return known
