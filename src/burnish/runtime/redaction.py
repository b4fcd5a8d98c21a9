"""Keeps credentials out of what burnish writes, prints and sends.

A credential is told by its value, once an option or an environment variable has named it, or else by its shape.
`without_secrets` is for the user's data, and hides only what cannot be ordinary text. `redacted` is for options and
messages, where it is better to hide too much.
"""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<hidden>"

# Names are matched in lower case, with "_" between their words.
_PASSWORD = re.compile(
    r"""(pass(word|wd|phrase)|_pwd|secret|(api|access|private)_?(key|token))s?(_?\d+|_(prod|dev|test|base|read|write))?$
      | (password|api_?key)_(?!\w*(file|path|dir|env|var|variable|name|header|id|column|field|prompt|hint|error)$)""",
    re.VERBOSE,
)
_SECRET = re.compile(
    r"(token|_keys?|_pass|(^|_)(auth(orization)?(_header)?|bearer|cookies?|credentials?|creds|dsn|jwt|pat))$"
)
_ORDINARY = re.compile(
    r"""(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end|special|think|image|video|audio|per|max|min)_token$
      | (^|_)(prompt|question|answer|solution|completion|response|messages?|text|content|input|output|label|target
             |chosen|rejected|instruction|context|system|image|foreign|public
             |column|field|data|dataset|metric|reward|score|sort|group|cache|ignore|primary|id)_keys?$
      | (^|_)(first|second|last|forward|backward|must|to)_pass$""",
    re.VERBOSE,
)
_SUGGESTIVE = re.compile(r"(^|_)(keys?|tokens?|secret|pass|password|auth|sig|signature|appid|webhook)(_(?!error)|$)")

_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])([\w+=%-]{16,}|(?=.*[A-Za-z\d]{16})\w[\w+/=.~%:-]+)")
_COMMON = re.compile(r".{,7}|[\d.]+|(?=.{,15}$)[A-Z]?[a-z_ -]+")  # might be in anybody's text
_WORD = re.compile(r"[A-Z]?[a-z_.]{,19}|[A-Z_]{,12}")
_MARKER = re.compile(r"\s*([<\[].*[>\]]|#+ .*|[A-Za-z ]+:)?\s*")  # as in a prompt: <think>, ### Input, Answer:
_OPAQUE = re.compile(r"[A-Za-z\d]{16}|^(?=.*\d)(?=.*[A-Za-z])[\w-]{8,}$")
_SHORTEST = 6  # a shorter value is hidden only beside its name

# Each pattern starts with a literal, which `re` finds many times faster than one of several alternatives.
_ISSUED = [
    re.compile(rf"{prefix}(?<![A-Za-z0-9]{prefix}){rest}", re.ASCII)
    for prefix, rest in {
        "hf_": r"[A-Za-z0-9]{20,}",
        "sk-": r"(?=[\w-]{,40}[A-Z0-9])[\w-]{20,}",
        "tml-": r"[\w-]{20,}",
        "gh": r"[pousr]_[A-Za-z0-9]{30,}",
        "github_pat_": r"\w{30,}",
        "glpat-": r"[\w-]{20,}",
        "xox": r"[abps]-[\w-]{20,}",
        "AKIA": r"[A-Z0-9]{16}\b",
        "AIza": r"[\w-]{35}",
        "eyJ": r"[\w-]{10,500}+\.eyJ[\w-]{10,}+\.[\w-]+",
        "-----BEGIN ": r"[A-Z ]*PRIVATE KEY-----[\w\s+/=\\]+(-----END [A-Z ]+-----)?",
    }.items()
]
_LOGIN = re.compile(r"://([^/\s:@\"]*+:[^/\s\"]+|[\w-]{16,})(?=@)")
_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^\s&#'\"<>\\)]+)")
_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]{,500}+\?|(?<=/)[\w.%-]*\?(?=[\w.-]+=))[^\s'\"]+")
_SCHEME = re.compile(r"\b(?:Bearer|Basic|Token) +((?![A-Z]?[a-z]+\b)[\w+/=.~-]{8,})")
_PAIR = re.compile(
    r"""(?<![\w-])(?=
        (?: --(?P<flag>[\w-]++) (?:=|\ |['"],\ ['"])
          | (?P<name>[\w-]++) (?P<sign>\\?['"]?\ ?[=:])\ ? (?P<quote>b?\\?['"])? )
        (?:(?:Bearer|Basic|Token)\ )?
        (?P<value> (?(quote) [^'"\\\n]{1,1024} | [^\s'"&,;()\[\]{}\\]{1,1024} ))
    )""",
    re.VERBOSE,
)

_known: set[str] = set()


def remember(options: Any) -> None:
    """Note the secrets among these options, so that they are hidden wherever else they turn up."""
    _known.update(_secrets("", options))
    _read_environment()


def without_known(text: str) -> str:
    """Hide only our own credentials, for a tool's result, which may hold a token that the task goes on with."""
    return _replace(text, _uncommon())


def without_secrets(data: Any) -> Any:
    """Hide what can only be a credential in text, or in dicts and lists of it."""
    _read_environment()
    values = _uncommon()
    hide = cache(lambda text: _hide(text, values))  # names and prompts come many times over

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            return hide(item)
        if isinstance(item, Mapping):
            return {clean(name): clean(each) for name, each in item.items()}
        return list(map(clean, item)) if isinstance(item, list | tuple) else item

    return clean(data)


def redacted(options: Any, *, keep_queries: bool = False) -> Any:
    """Hide all that may be a secret in a message, or in options, which become JSON with other objects only named.

    `keep_queries` leaves the ordinary parameters of a URL, for a model that has to learn from what it asked for.
    """
    _read_environment()
    values = _uncommon()
    words = [re.compile(rf"(?<!\w){re.escape(word)}(?!\w)") for word in set(_known).difference(values)]

    def clean(item: Any) -> Any:
        item = _plain(item)
        if isinstance(item, str):
            text = _hide_in_message(item, values, keep_queries)
            for word in words:
                text = word.sub(HIDDEN, text)
            return text
        if isinstance(item, Mapping):
            return {
                _hide(str(name), values): HIDDEN if is_secret(str(name), each) else clean(each)
                for name, each in item.items()
            }
        return list(map(clean, item)) if isinstance(item, list) else item

    return clean(options)


def is_secret(name: str, value: Any) -> bool:
    """Return whether an option of this name holds a credential. Where the name leaves doubt, the value decides."""
    if isinstance(value, bool | float | None) or (isinstance(value, int) and len(str(value)) < _SHORTEST):
        return False
    if name in ("Pwd", "pwd"):  # as in a connection string. PWD is the shell's
        return True
    name = _snake_case(name)
    if name.endswith(("token", "_key")) and isinstance(value, str) and _MARKER.fullmatch(value):
        return False
    if _PASSWORD.search(name) or (_SECRET.search(name) and not _ORDINARY.search(name)):
        return True
    return bool(isinstance(value, str) and _SUGGESTIVE.search(name) and _RANDOM.fullmatch(value))


@lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name).lower()


def _plain(value: Any) -> Any:
    """Return the outermost level of `value` as JSON has it."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | int | float | Mapping | None):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return list(value) if isinstance(value, list | tuple) else sorted(value, key=str)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, os.PathLike) or repr(type(value)) in ("<class 'torch.dtype'>", "<class 'torch.device'>"):
        return str(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


def _uncommon() -> list[str]:
    """Return the known values that are in nobody's text by chance."""
    return [value for value in tuple(_known) if not _COMMON.fullmatch(value)]


def _read_environment() -> None:
    """Note the secrets in the environment, which can change at any time."""
    _known.update(_in_environment(tuple(os.environ.items())))


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(_secrets("", dict(variables)))


def _secrets(name: str, value: Any) -> Iterator[str]:
    """Yield the secrets within an option, each in every spelling that an address or a message may give it."""
    if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for key, each in _plain(value).items() if not isinstance(value, type) else ():
            yield from _secrets(name if is_secret(name, value) else str(key), each)
    elif isinstance(value, list | tuple | set | frozenset):
        for each in value:
            yield from _secrets(name, each)
    elif isinstance(value, str):
        found = [text for text in _named_in(value) if not _COMMON.fullmatch(text)]
        found += [login.partition(":")[2] or login for login in _LOGIN.findall(value)]
        # A word under a name like judge_key may well be a column's name, which messages must be able to say.
        if is_secret(name, value) and (_PASSWORD.search(_snake_case(name)) or not _COMMON.fullmatch(value)):
            found.append(value.strip())
        for text in found:
            if len(text) >= _SHORTEST and text != HIDDEN:
                raw = text.encode(errors="replace")
                yield from (text, unquote(text), quote(raw), quote_plus(raw), repr(text)[1:-1], json.dumps(text)[1:-1])


def _named_in(text: str) -> Iterator[str]:
    """Yield the values that `text` itself calls secret, as a header, a flag, JSON or a parameter does."""
    yield from _SCHEME.findall(text)
    for pair in _PAIR.finditer(text):
        name, value = pair["flag"] or pair["name"], pair["value"].rstrip(".")
        # A word is no value in "token=token", "set --hub_token or" and "unexpected token: 'return'".
        is_literal = pair["quote"] and (pair["sign"] != ":" or _PASSWORD.search(_snake_case(name)))
        if is_secret(name, value) and not value.startswith("-") and (is_literal or not _WORD.fullmatch(value)):
            yield value


def _replace(text: str, values: list[str]) -> str:
    for value in sorted(values, key=len, reverse=True):  # one may hold another
        text = text.replace(value, HIDDEN)
    return text


def _hide(text: str, values: list[str]) -> str:
    text = _replace(text, values)
    if len(text) < 12:
        return text
    for shape in _ISSUED:
        text = shape.sub(HIDDEN, text)
    if "://" in text:
        text = _LOGIN.sub(f"://{HIDDEN}", text)
        text = _PARAMETER.sub(lambda p: f"{p[0][0]}{p[1]}={HIDDEN}" if is_secret(p[1], p[2]) else p[0], text)
    return text


def _hide_in_message(text: str, values: list[str], keep_queries: bool) -> str:
    named = {value for value in _named_in(text) if len(value) >= _SHORTEST}
    text = _USER.sub(HIDDEN, text)
    text = _PARAMETER.sub(_unless_ordinary, text) if keep_queries else _QUERY.sub(rf"\1{HIDDEN}", text)
    return _hide(text, [*values, *named])


def _unless_ordinary(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    is_doubtful = is_secret(name, value) or _SUGGESTIVE.search(_snake_case(name)) or _OPAQUE.search(value)
    return parameter[0].removesuffix(value) + HIDDEN if is_doubtful else parameter[0]
