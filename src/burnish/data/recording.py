"""Notices as data, so that they can come back from a worker, and be repeated when the work is not."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from burnish import notices
from burnish.notices import log, warn_once

Notice = tuple[int, str]  # a logging level and a message


@contextmanager
def recording() -> Iterator[dict[Notice, None]]:
    """Hold back every distinct notice, in order, even one that the log level or `warn_once` would have hidden."""
    held: dict[Notice, None] = {}

    def hold(record: logging.LogRecord) -> bool:
        held[record.levelno, record.getMessage()] = None
        return False

    saved = log.level, log.filters, notices._said
    log.setLevel(logging.INFO)
    log.filters, notices._said = [hold], set()
    try:
        yield held
    finally:
        level, log.filters, notices._said = saved
        log.setLevel(level)


def replay(held: Iterable[Notice]) -> None:
    for level, message in held:
        if level == logging.WARNING:
            warn_once(message)
        else:
            log.log(level, "%s", message)
