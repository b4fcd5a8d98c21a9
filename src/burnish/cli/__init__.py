"""The `burnish` command. Importing it must stay quick, so torch and transformers load only once a command runs."""

import sys
from collections.abc import Sequence
from functools import partial

from burnish.cli.commands import COMMANDS
from burnish.configs.unknown import did_you_mean
from burnish.distributed import watchdog
from burnish.errors import InputError
from burnish.runtime import VERSION
from burnish.runtime.terminal import ResultLostError, forgiving, guard_exit, say

__all__ = ["main"]
_COLUMN = 16


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status: 2 for a fault in the input and 130 for Ctrl-C."""
    guard_exit()
    with forgiving():
        return _run(*(sys.argv[1:] if argv is None else argv) or ["--help"])


def _run(name: str, *words: str) -> int:
    try:
        if name in COMMANDS:
            return COMMANDS[name].run(name, list(words)) or 0
        if name in ("--help", "-h"):
            say(_overview())
        elif name == "--version":
            say(f"burnish {VERSION}")
        else:
            raise InputError(
                f"Unknown command {name.partition('=')[0]}.{did_you_mean(name, COMMANDS)} "
                f"Start with one of: {', '.join(COMMANDS)}."
            )
    except InputError as error:
        watchdog.report(error, 2, partial(say, f"burnish: error: {error}", stderr=True))
        return 2
    except ResultLostError as error:
        if str(error):
            say(f"burnish: error: Cannot write to stdout: {error}.", stderr=True)
            return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _overview() -> str:
    commands = "\n".join(f"{_label(name)}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: burnish COMMAND [flags]\n\n"
        "Exact, fast post-training of language models, with TRL's flags.\n\n"
        f"Commands:\n{commands}\n\n"
        "`burnish COMMAND --help` lists a command's flags, and `burnish --version` prints the version."
    )


def _label(name: str) -> str:
    """A name too long for its column gets a line to itself."""
    label = f"  {name}  "
    return label.ljust(_COLUMN) if len(label) <= _COLUMN else f"{label.rstrip()}\n{' ' * _COLUMN}"
