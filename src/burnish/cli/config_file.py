"""Reads the files that `--config` and `--env_file` name. No message quotes them, since they may hold secrets."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from dotenv.parser import parse_stream

from burnish.errors import InputError
from burnish.launch.job import PLACE
from burnish.runtime.logs import log

_TAG = "tag:yaml.org,2002:"
_WHOLE = r"[-+]?(0|[1-9][0-9_]*)"
_EXPONENT = r"[eE][-+]?[0-9]{1,2}"
_FLOAT = rf"({_WHOLE}\.[0-9_]*|[-+]?\.[0-9]+)({_EXPONENT})?|{_WHOLE}{_EXPONENT}|[-+]?\.(inf|Inf|INF)"


class Section(dict[Any, Any]):
    """A mapping with the types that YAML gives. `written` has the same values as text, for options that take text."""

    written: dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Reads numbers and dates as a user means them. In YAML 1.1, 1e-5 is text, 0012 is 10, and 12:30 is 750."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"{_WHOLE}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(rf"({_FLOAT})$"), list("-+.0123456789"))


def read_config(path: str, flag: str = "--config") -> dict[str, tuple[Any, int]]:
    """Return each key of a YAML file, with its value and its line number."""
    try:
        return _entries(_Loader(Path(path).expanduser().read_bytes()), path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {flag} {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its full text quotes the file, which may hold secrets
        line = f"Line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise InputError(f"{line}{path} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML file of options. Write UTF-8 lines of `option: value`.") from error


def read_env_file(path: str) -> dict[str, str]:
    """Return a file's variables. Values are taken as written, with no expansion of `$`, which a password may hold."""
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


def _entries(loader: _Loader, path: str) -> dict[str, tuple[Any, int]]:
    root = loader.get_single_node()
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} is not a mapping. Write lines of `option: value`.")
    _refuse_repeats(root, path, set())
    entries: dict[str, tuple[Any, int]] = {}
    for key, node in root.value:
        name, line = str(_value(loader, key)).replace("-", "_"), key.start_mark.line + 1
        if name in entries:
            raise InputError(f"{path} sets {name} on both line {entries[name][1]} and line {line}. Keep one.")
        entries[name] = (_value(loader, node), line)
    return entries


def _refuse_repeats(node: yaml.Node, path: str, seen: set[yaml.Node]) -> None:
    """Refuse a repeated key, or a list entry that lacks its dash would silently replace the one above."""
    if isinstance(node, yaml.ScalarNode) or node in seen:
        return
    seen.add(node)
    lines: dict[str, int] = {}
    for item in node.value:
        if isinstance(node, yaml.MappingNode):
            key, item = item
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                remedy = "Keep one, or start each entry of a list with a dash."
                raise InputError(f"{path} sets {name:.60} on both line {lines[name]} and line {line}. {remedy}")
            lines[name] = line
        _refuse_repeats(item, path, seen)


def _value(loader: _Loader, node: yaml.Node) -> Any:
    """Read a node, keeping scalars as typed, so that the option's type decides whether `no` is a word or False."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == f"{_TAG}null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    section = Section(loader.construct_object(node, deep=True))  # which also brings in the keys of any `<<`
    section.written = {str(key.value): _value(loader, item) for key, item in node.value}
    return section
