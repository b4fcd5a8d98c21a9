"""The command's way of reading flags and config files, for scripts, under TRL's name."""

import dataclasses
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from burnish.cli.help import asks_for_help, script_help
from burnish.cli.parser import apply_environment, fill, known_options, read_command_line, split_known, unknown_option
from burnish.errors import InputError
from burnish.runtime.logs import log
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
        """The instances, in the order of their classes.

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
            complaint = unknown_option(setting, self.dataclass_types)
            if fail_with_unknown_args or not setting.place:
                raise InputError(complaint)
            log.warning("%s It had no effect.", complaint)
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


def _warn_if_late(names: Iterable[str]) -> None:
    """The hub's library reads the token when it needs it, and its other variables when it is imported."""
    late = [name for name in names if name.startswith("HF_") and name != "HF_TOKEN"]
    if late and "huggingface_hub.constants" in sys.modules:
        log.warning("%s came after huggingface_hub was imported. Set it before the script starts.", ", ".join(late))
