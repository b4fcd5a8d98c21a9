"""An ordered map over forked processes, which differs from a plain loop only in speed.

A fork inherits the function, so a lambda or a tokenizer needs no pickling and nothing is imported again. Whatever a
worker cannot be sent, or fails at, is done in this process, so an error is raised here with its own traceback.

Each worker has a pipe of its own. Those of a `ProcessPoolExecutor` share one, on which the pool waits for ever if a
worker is killed while it sends a result.
"""

import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, Self, TypeVar

from burnish.runtime.logs import recording, replay

Task = TypeVar("Task")
Result = TypeVar("Result")


def can_fork() -> bool:
    return "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon


class Workers(Generic[Task, Result]):
    """Maps a function over tasks. This process is one of the workers, and the only one until `grow` is called."""

    def __init__(self, function: Callable[[Task], Result]) -> None:
        self._function = function
        self._children: dict[Connection, Any] = {}
        self._idle: deque[Connection | None] = deque([None])  # None is this process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._children.values():
            process.kill()
        for connection, process in self._children.items():
            process.join()
            connection.close()

    def grow(self, size: int) -> None:
        while len(self._children) + 1 < size:
            ours, theirs = multiprocessing.Pipe()
            arguments = (self._function, theirs, [ours, *self._children])
            process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
            # Ctrl-C reaches the whole process group. The child keeps it blocked, and is ended by this process.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                process.start()
                self._children[ours] = process
                self._idle.appendleft(ours)
            except OSError:  # no memory or no process is left, so those that there are must do
                return
            finally:
                theirs.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def map(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, Result]]:
        """Yield each task with its result, in order. `tasks` is read at most one task a worker ahead."""
        busy: deque[tuple[Connection | None, Task, bool]] = deque()
        failure: Exception | None = None
        while True:
            while self._idle and failure is None:
                try:
                    task = next(tasks)
                except Exception as error:  # the end, or a fault that must wait for those of earlier tasks
                    failure = error
                else:
                    worker = self._idle.popleft()
                    busy.append((worker, task, _send(worker, task)))
            if not busy:
                break
            worker, task, sent = busy.popleft()
            self._idle.append(worker)
            yield task, self._collect(worker if sent else None, task)
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure

    def _collect(self, worker: Connection | None, task: Task) -> Result:
        reply = None
        if worker is not None:
            with suppress(EOFError, OSError):  # it was killed
                reply = worker.recv()
        if reply is None:
            return self._function(task)
        result, notices = reply
        replay(notices)
        return result


def _send(worker: Connection | None, task: object) -> bool:
    if worker is not None:
        with suppress(Exception):  # a row may hold any object, and pickling one can fail in any way
            worker.send(task)
            return True
    return False


def _serve(function: Callable[[Any], Any], connection: Connection, inherited: list[Connection]) -> None:
    for end in inherited:  # so that the pipe closes with the parent, even if that is killed
        end.close()
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    # The threads of the parent's pools do not exist here, and work handed to them would wait for ever.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with suppress(EOFError, OSError):
        while True:
            message, reply = connection.recv_bytes(), None
            with suppress(Exception), recording() as notices:
                reply = function(ForkingPickler.loads(message)), notices
            connection.send(reply)
