"""One line that is redrawn in place: the last of a terminal, or an output of a notebook's cell."""

import os
import sys
import threading
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from typing import Any, Protocol

from rich.console import Console

_ERASE = "\r\x1b[K"
_NOTEBOOK_WIDTH = 100

# Held while a line is drawn. A fork waits for it, or a stream's own lock could stay held for ever in the child.
drawing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=drawing.acquire, after_in_parent=drawing.release, after_in_child=drawing.release)


class StatusLine(Protocol):
    @property
    def width(self) -> int: ...

    def draw(self, text: str) -> None: ...

    def close(self) -> None:
        """Remove the line."""


def open_status_line() -> StatusLine | None:
    """Return None where nothing can be redrawn, as in a pipe or a file."""
    console = Console(stderr=True)
    if console.is_jupyter:
        return _NotebookLine()
    return _TerminalLine(console) if console.is_interactive and sys.stdout and sys.stderr else None


class _NotebookLine:
    """A display that is updated by its id, which needs no widgets and leaves printed lines in one piece."""

    width = _NOTEBOOK_WIDTH

    def __init__(self) -> None:
        self._handle: Any = None
        self._text = ""

    def draw(self, text: str) -> None:
        if text == self._text:
            return
        self._text = text
        if self._handle is None:
            self._handle = import_module("IPython.display").display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)

    def close(self) -> None:
        self.draw("")


class _TerminalLine:
    """Gives way to all that is printed. While a line is unfinished, as another library's bar is, it stays away.

    rich's `Live` would print each redrawing of such a bar on a new line, and send stdout's text to stderr.
    """

    def __init__(self, console: Console) -> None:
        self._console, self._stream, self._process = console, sys.stderr, os.getpid()
        self._text, self._is_shown, self._is_free = "", False, True
        self._streams = ExitStack()
        self._streams.enter_context(redirect_stdout(_SharedStream(sys.stdout, self)))
        self._streams.enter_context(redirect_stderr(_SharedStream(sys.stderr, self)))

    @property
    def width(self) -> int:
        return self._console.width - 1  # a full line makes some terminals wrap

    def draw(self, text: str) -> None:
        with drawing:
            if self._is_free and not (self._is_shown and text == self._text):
                self._put(text)
            self._text = text

    def close(self) -> None:
        self.draw("")
        self._streams.close()

    def write_above(self, stream: Any, text: str, *, is_terminal: bool) -> None:
        with drawing:
            if not text or os.getpid() != self._process:
                stream.write(text)
                return
            self._put("")
            stream.write(text)
            # What goes into a pipe may reach the terminal later, through `tee`, so the next `draw` is soon enough.
            if is_terminal:
                self._is_free = text.endswith(("\n", "\r"))
                if self._is_free:
                    stream.flush()
                    self._put(self._text)

    def _put(self, text: str) -> None:
        if text or self._is_shown:
            with suppress(OSError, ValueError):
                self._stream.write(_ERASE + text)
                self._stream.flush()
        self._is_shown = bool(text)


class _SharedStream:
    """A stream whose text may land on the line."""

    def __init__(self, stream: Any, line: _TerminalLine) -> None:
        self._stream, self._line, self._is_terminal = stream, line, stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._line.write_above(self._stream, text, is_terminal=self._is_terminal)
        return len(text)
