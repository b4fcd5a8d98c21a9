"""Reads a `--config` YAML file. It knows no option's name or type."""

import re
from pathlib import Path
from typing import Any

import yaml

from burnish.errors import InputError


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where 1e-5 is text for want of a decimal point."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_config(path: str) -> dict[str, tuple[Any, int]]:
    """Each key of the file, with its value and its line number."""
    try:
        return _entries(_Loader(Path(path).expanduser().read_bytes()), path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read --config {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its full text quotes the file, which may hold secrets
        line = f"Line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise InputError(f"{line}{path} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML file of options. Write UTF-8 lines of `option: value`.") from error


def _entries(loader: _Loader, path: str) -> dict[str, tuple[Any, int]]:
    root = loader.get_single_node()
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} is not a mapping. Write lines of `option: value`.")
    entries: dict[str, tuple[Any, int]] = {}
    for key, node in root.value:
        name, line = str(_value(loader, key)).replace("-", "_"), key.start_mark.line + 1
        if name in entries:
            raise InputError(f"{path} sets {name} on both line {entries[name][1]} and line {line}. Keep one.")
        entries[name] = (_value(loader, node), line)
    return entries


def _value(loader: _Loader, node: yaml.Node) -> Any:
    """Scalars stay as typed, like flags, so that the option's type decides whether `no` is a word or False."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    return loader.construct_object(node, deep=True)
