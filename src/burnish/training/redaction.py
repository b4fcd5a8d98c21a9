"""Turns options into JSON that can be shared: no token, password or signed address survives."""

import dataclasses
import os
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(^|[_-])(token|(api|access|secret|private)[_-]?key|secret|password|auth|authorization|credentials?|cookies?)$",
    re.IGNORECASE,
)
_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|image|video|audio)_token$")
_SECRET_TEXT = re.compile(
    r"""(?<=://)[^/\s]+(?=@)     # a user and a password
      | \bhf_[A-Za-z0-9]{20,}    # a hub token""",
    re.VERBOSE,
)
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")


def redacted(value: Any) -> Any:
    """Objects that are not plain options are only named, since their `repr` could show anything."""
    if isinstance(value, Enum):
        return redacted(value.value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str | os.PathLike | torch.dtype | torch.device):
        return _QUERY.sub(rf"\1{HIDDEN}", _SECRET_TEXT.sub(HIDDEN, str(value)))
    if isinstance(value, Mapping):
        return {str(name): HIDDEN if _is_secret(str(name), each) else redacted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redacted, value))
    if isinstance(value, set | frozenset):
        return sorted(map(redacted, value), key=str)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return redacted({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


def _is_secret(name: str, value: Any) -> bool:
    return not isinstance(value, bool | None) and bool(_SECRET_NAME.search(name)) and not _VOCABULARY.search(name)
