"""Prints to stdout and stderr so that no text steers the terminal or shows a secret, and no closed pipe ends a run."""

import atexit
import errno
import io
import os
import re
import sys
import traceback
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any

from burnish.runtime.redaction import redacted, without_secrets

_UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
_HARMLESS = "\n\t\u200c\u200d"  # the joiners belong to Persian, Indic scripts and emoji
_NOT_PLAIN = re.compile(r"[^ -~]")
_READER_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)  # EIO is a terminal that has hung up


class ResultLostError(Exception):
    """stdout did not take a command's result. The message is why, or empty if its reader has merely seen enough."""


def say(text: str = "", *, end: str = "\n", stderr: bool = False, styled: bool = False) -> None:
    """Print, and never fail. `styled` text has colours of its own, and was put together from `printable` pieces."""
    with suppress(OSError, ValueError):
        _write(sys.stderr if stderr else sys.stdout, text + end, styled)


def print_result(text: str, *, end: str = "\n", styled: bool = False) -> None:
    """Print what a command was run for. If that fails, the command has no reason to go on."""
    stream = _own(sys.stdout)
    try:
        _write(stream, text + end, styled)
    except OSError as error:
        _silence(stream)
        raise ResultLostError("" if error.errno in _READER_GONE else error.strerror or "") from error


def printable(text: str, keep: str = "") -> str:
    """Hide secrets and escapes in text that is arranged before it is printed, as a table's cell is."""
    return visible(without_secrets(text), keep)


def visible(text: str, keep: str = _HARMLESS) -> str:
    """Spell out whatever would steer a terminal or not show on it, such as escapes and changes of direction."""

    def spelt(found: re.Match[str]) -> str:
        char = found[0]
        return ascii(char)[1:-1] if unicodedata.category(char) in _UNSEEN and char not in keep else char

    return _NOT_PLAIN.sub(spelt, text)


@contextmanager
def forgiving() -> Iterator[None]:
    """Keep a closed pipe from failing any printing inside, be it a reward function's or another library's."""
    with redirect_stdout(_Forgiving(sys.stdout)), redirect_stderr(_Forgiving(sys.stderr)):
        yield


@contextmanager
def own_streams() -> Iterator[None]:
    """Undo `forgiving`, for a library that attaches itself to the streams for good, as W&B does to capture them."""
    with redirect_stdout(_own(sys.stdout)), redirect_stderr(_own(sys.stderr)):
        yield


@cache
def guard_exit() -> None:
    """Hide secrets in the traceback of an uncaught error, and keep unread output from changing the exit status."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        text = "".join(traceback.format_exception(error))
        if visible(redacted(text)) == text:
            usual(kind, error, trace)
        else:
            with redirect_stderr(_Redacting(sys.stderr)):
                usual(kind, error, trace)

    sys.excepthook = hook
    atexit.register(_flush_all)


def _own(stream: Any) -> Any:
    return _own(stream.stream) if isinstance(stream, _Forgiving) else stream


def _write(stream: Any, text: str, styled: bool) -> None:
    if stream is None:  # the process was started without it
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = text if styled else printable(text, _HARMLESS)
    with _noticing_loss(stream):
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


@contextmanager
def _noticing_loss(stream: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _READER_GONE:
            _silence(stream)
        raise


def _silence(stream: Any) -> None:
    """Redirect a stream to the null device, so that nothing else fails on it, and the other too if it is the same."""
    with suppress(OSError, ValueError), Path(os.devnull).open("w") as null:
        own = stream.fileno()
        lost = os.fstat(own)
        for descriptor in (own, 1, 2):
            if os.path.samestat(os.fstat(descriptor), lost):
                os.dup2(null.fileno(), descriptor)


def _flush_all() -> None:
    """Flush both streams before Python does at exit, where a failure would become the status 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except (OSError, ValueError):
            _silence(stream)


class _Forgiving:
    """A stream whose writes do not fail."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream or Path(os.devnull).open("w")  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError), _noticing_loss(self.stream):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError), _noticing_loss(self.stream):
            self.stream.flush()


class _Redacting(io.TextIOBase):
    """Hides secrets in a traceback, which is written in pieces, by holding each until a line ends."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._held = stream, ""

    def write(self, text: str) -> int:
        self._held += text
        if self._held.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._held = self._held, ""
        with suppress(OSError, ValueError):
            _write(self._stream, redacted(text), styled=False)
