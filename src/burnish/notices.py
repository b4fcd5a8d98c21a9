"""What burnish tells the user, through the `burnish` logger."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Notice = tuple[int, str]  # a logging level and a message

log = logging.getLogger("burnish")
_said: set[str] = set()


class _Stderr(logging.Handler):
    """Prints to the current stderr, unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            label = "warning: " if record.levelno >= logging.WARNING else ""
            print(f"burnish: {label}{record.getMessage()}", file=sys.stderr)


log.addHandler(_Stderr())
log.setLevel(logging.INFO)


def warn_once(message: str) -> None:
    """Warn about something that holds for the whole process, however often it comes up."""
    if message not in _said:
        _said.add(message)
        log.warning(message)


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
    log.filters, _said = [hold], set()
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
