"""Tells the user things through the `burnish` logger, once where that is enough, and without secrets."""

import logging
import os
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from burnish.runtime.redaction import redacted
from burnish.runtime.terminal import say, visible

Notice = tuple[int, str]  # a logging level and a message

log = logging.getLogger("burnish")
_said: set[str] = set()
_untaken: deque[str] = deque(maxlen=100)


class _Stderr(logging.Handler):
    """Prints to the current stderr, unless the application has set up logging of its own. Keeps the warnings.

    Every rank of a run has the same to say, so the first says it.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _untaken.append(record.getMessage())
        if not logging.getLogger().handlers and (record.levelno >= logging.ERROR or not _is_later_rank()):
            label = "warning: " if record.levelno >= logging.WARNING else ""
            say(f"burnish: {label}{record.getMessage()}", stderr=True)


def _is_later_rank() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0"


def make_safe(record: logging.LogRecord) -> bool:
    """Hide secrets and terminal escapes. As a filter on the logger, this covers the application's handlers too."""
    text = record.getMessage()
    if record.exc_info and record.exc_info[1]:
        text += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    record.msg, record.args, record.exc_info = visible(redacted(text)), None, None
    return True


log.addFilter(make_safe)
log.addHandler(_Stderr())
log.setLevel(logging.INFO)


def warn_once(message: str) -> None:
    """Warn about something that holds for the whole process, however often it comes up."""
    note_once(message, logging.WARNING)


def note_once(message: str, level: int = logging.INFO) -> None:
    if message not in _said:
        _said.add(message)
        log.log(level, "%s", message)


@contextmanager
def said_already() -> Iterator[None]:
    """Count what `warn_once` is given inside as said, for warnings that were given in other words."""
    with recording() as held:
        yield
    _said.update(message for _, message in held)


def take_warnings() -> list[str]:
    """Return the latest warnings since the last call, for the record of a run: many come before the run begins."""
    return [_untaken.popleft() for _ in range(len(_untaken))]


@contextmanager
def recording() -> Iterator[dict[Notice, None]]:
    """Hold back every distinct notice, in order, even one that the log level or `warn_once` would have hidden."""
    global _said
    held: dict[Notice, None] = {}

    def hold(record: logging.LogRecord) -> bool:
        held[record.levelno, record.getMessage()] = None
        return False

    saved = log.level, log.filters, _said
    log.setLevel(logging.INFO)
    log.filters, _said = [make_safe, hold], set()
    try:
        yield held
    finally:
        level, log.filters, _said = saved
        log.setLevel(level)


def replay(held: Iterable[Notice]) -> None:
    """Say what was held back: in a worker, or in an earlier run whose work is not repeated."""
    for level, message in held:
        if level == logging.WARNING:
            warn_once(message)
        else:
            log.log(level, "%s", message)
