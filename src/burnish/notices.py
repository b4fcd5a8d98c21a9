"""What burnish tells the user, through the `burnish` logger."""

import logging
import sys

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
