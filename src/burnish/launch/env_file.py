"""Reads a file of environment variables. Nothing here quotes the file, which may hold secrets."""

import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from burnish.errors import InputError
from burnish.launch.job import PLACE
from burnish.runtime.logs import log


def read_env_file(path: str) -> dict[str, str]:
    """Values are taken as written, with no expansion of `$`, which a password may hold."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read --env_file {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InputError(f"--env_file {path} is not UTF-8 text. Save it as UTF-8.") from None
    variables: dict[str, str] = {}
    for name, value, (source, line), is_faulty in parse_stream(io.StringIO(text)):
        line += source[: len(source) - len(source.lstrip())].count("\n")  # the blank lines before it come with it
        if name is None and not is_faulty:
            continue
        if name is None or value is None or not re.fullmatch(r"[\w.-]+", name) or "\0" in value:
            raise InputError(f"Line {line} of {path} is not NAME=value. Mend it, or check its quotes.")
        if name in PLACE:
            raise InputError(f"Line {line} of {path} sets {name}, which is the launcher's to set. Remove it.")
        if variables.get(name, value) != value:
            log.warning("Line %d of %s sets %s again, and only the later value is used.", line, path, name)
        variables[name] = value
    return variables
