"""Runs the user's code while the model decodes, on threads or on one shared event loop, and stops it when cancelled."""

import asyncio
import ctypes
import functools
import inspect
import multiprocessing
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from types import FrameType
from typing import Any, TypeVar

import psutil

from burnish.runtime.logs import log
from burnish.runtime.threads import PULSE, waited, watching_signals

_GRACE = 1.0  # seconds for stopped code to run its `finally` blocks, before it is interrupted again
_PAUSE, _ATTEMPTS = 0.05, 100  # for code that catches every exception
STOP_PAUSES = (_GRACE, *[_PAUSE] * _ATTEMPTS)
_WAITS = (
    subprocess.Popen.wait.__code__,
    subprocess.Popen.communicate.__code__,
    asyncio.subprocess.Process.wait.__code__,
    asyncio.subprocess.Process.communicate.__code__,
    multiprocessing.Process.join.__code__,
)
T = TypeVar("T")
_Jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
Submit = Callable[[Callable[[], Any]], Future[Any]]
_submit_to_main = ContextVar[Submit | None]("submit_to_main", default=None)


class Stopped(BaseException):
    """Raised in the user's code to stop it. It is not an `Exception`, which tools often catch to try again."""


class CallTimeoutError(Exception):
    """A call outlasted its limit. It is being stopped, and its worker is of no further use."""


class CallError(Exception):
    """A call raised `error`. It is wrapped so that not even a SystemExit can be taken for the caller's own."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error


class Worker:
    """A thread that makes calls in order, and ends once nothing refers to it."""

    def __init__(self) -> None:
        self._jobs = _Jobs()
        threading.Thread(target=_serve, args=(self._jobs,), name="burnish-worker", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Queue a call, which runs to its end even if the future is cancelled."""
        future = Future[T]()
        future.set_running_or_notify_cancel()
        self._jobs.put((future, call))
        return future

    def submit_stoppable(self, call: Callable[[], T]) -> Future[T]:
        """Queue a call that is stopped if the future is cancelled, even while it runs."""
        future = Future[T]()

        def stoppable() -> T:
            with stopped_by(future):
                if future.cancelled():
                    raise Stopped
                return call()

        self._jobs.put((future, stoppable))
        return future


class _CallerQueue:
    """Holds a loop's calls for the thread that started it. That makes them while the loop stands still."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._jobs = loop, deque[tuple[Future[Any], Callable[[], Any]]]()
        self.arrival: asyncio.Future[None] = loop.create_future()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        self._jobs.append((future := Future[T](), call))
        if not self.arrival.done():
            self.arrival.set_result(None)
        return future

    def serve(self) -> None:
        self.arrival = self._loop.create_future()
        while self._jobs:
            fulfil(*self._jobs.popleft())


def fulfil(future: Future[T], call: Callable[[], T]) -> None:
    """Give `future` the outcome of the call, unless it has been cancelled. Ctrl-C is left to this thread."""
    with suppress(InvalidStateError):  # it was cancelled meanwhile
        try:
            if not future.cancelled():
                future.set_result(call())
        except Exception as error:
            future.set_exception(error)


def run(coroutine: Coroutine[Any, Any, T], submit_to_main: Submit | None = None) -> T:
    """Run a coroutine on a new loop, which is on another thread if this one has a loop running. Ctrl-C ends it.

    The coroutine can use `on_main_thread` if this is the main thread, or if `submit_to_main` hands calls to that.
    """
    loop, context = asyncio.new_event_loop(), copy_context()
    loop.set_exception_handler(_report)
    calls, is_main = _CallerQueue(loop), threading.current_thread() is threading.main_thread()
    context.run(_submit_to_main.set, calls.submit if is_main else submit_to_main)
    task = loop.create_task(coroutine, context=context)
    runner, worker = asyncio.Runner(loop_factory=lambda: loop), Worker() if _has_running_loop() else None
    runner.get_loop()  # or it would close nothing

    def pulse() -> None:
        loop.call_later(PULSE, pulse)

    def advance() -> None:
        either: list[asyncio.Future[Any]] = [task, calls.arrival]
        # Not Runner.run, which would hold Ctrl-C back until a stretch of decoding is over.
        loop.run_until_complete(asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))

    try:
        pulse()
        with watching_signals() if is_main else nullcontext():
            while not task.done():
                waited(worker.submit(advance)) if worker else advance()
                calls.serve()
        return task.result()
    finally:
        if worker:
            loop.call_soon_threadsafe(task.cancel)
            wait([worker.submit(runner.close)])  # the model must be at rest before anybody else uses it
        else:
            runner.close()


def can_use_main_thread() -> bool:
    return _submit_to_main.get() is not None


async def on_main_thread(call: Callable[[], T]) -> T:
    """Have the main thread make this call. It has no loop of ours running then, so the call may start its own."""
    submit = _submit_to_main.get()
    assert submit is not None
    result: T = await asyncio.wrap_future(submit(call))
    return result


async def call_with_timeout(call: Callable[[], Any], worker: Worker, seconds: float | None) -> Any:
    """Return the result of a plain or async call, without holding up anything else on the caller's loop."""

    async def awaited() -> Any:
        return await call()

    if inspect.iscoroutinefunction(call):
        return await _result(on_shared_loop(awaited()), seconds)
    return await resolved(await _result(worker.submit_stoppable(call), seconds), seconds)


async def resolved(result: Any, seconds: float | None) -> Any:
    """Await what a plain call returned, if that can be awaited."""
    return await _result(on_shared_loop(result), seconds) if inspect.isawaitable(result) else result


def on_shared_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Run `awaitable` on the shared loop. Cancelling the future stops the work, even if it never awaits."""
    (loop, thread), tasks, has_ended = _event_loop(), list[Any](), threading.Event()

    async def guarded() -> T:
        tasks.append(asyncio.current_task())
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # asyncio would stop the loop and leave the caller waiting
            raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from error
        except asyncio.CancelledError as error:
            kill_awaited(traceback.walk_tb(error.__traceback__))
            raise
        except Stopped:
            raise asyncio.CancelledError from None
        finally:
            has_ended.set()

    def stop() -> None:
        # The cancellation has had its chance by then. A task that still has the loop is not going to await.
        if not has_ended.wait(PULSE) and asyncio.current_task(loop) in tasks:
            _interrupt(thread)

    future = asyncio.run_coroutine_threadsafe(guarded(), loop)
    _stop_if_cancelled(future, stop, has_ended)
    return future


@contextmanager
def stopped_by(future: Future[Any]) -> Iterator[None]:
    """Let cancelling `future` stop this block. The exception may come just after it, so do not reuse the thread."""
    thread, has_left = threading.current_thread(), threading.Event()
    _stop_if_cancelled(future, lambda: _interrupt(thread), has_left)
    try:
        yield
    finally:
        has_left.set()


def _stop_if_cancelled(future: Future[Any], stop: Callable[[], None], has_stopped: threading.Event) -> None:
    """Once `future` is cancelled, call `stop` again and again until `has_stopped` is set."""

    def keep_stopping() -> None:
        for pause in (0, *STOP_PAUSES):
            if has_stopped.wait(pause):
                return
            stop()

    def begin(_: object) -> None:
        if future.cancelled() and not has_stopped.is_set():
            threading.Thread(target=keep_stopping, name="burnish-stop", daemon=True).start()

    future.add_done_callback(begin)


def _interrupt(thread: threading.Thread) -> None:
    """Raise `Stopped` in the thread, and kill any process that it is waiting for, as `subprocess.run` would."""
    if thread.ident is None or not thread.is_alive():
        return
    top = sys._current_frames().get(thread.ident)
    stack = list(traceback.walk_stack(top)) if top else []
    _raise_in(thread.ident)
    # Until such an exception arrives somewhere, Python 3.11 slows every thread down by looking for it.
    with suppress(Stopped):
        _raise_in(threading.get_ident())
    kill_awaited(stack)


def kill_awaited(stack: Iterable[tuple[FrameType, int]]) -> None:
    """Kill the processes that these frames wait for, and all that those have started."""
    for process in {frame.f_locals.get("self") for frame, _ in stack if frame.f_code in _WAITS}:
        with suppress(psutil.Error, ValueError):  # it has ended, or been closed
            if process is not None and getattr(process, "returncode", None) is None:
                for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
                    with suppress(psutil.Error):
                        each.kill()


def _raise_in(ident: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Stopped))


def _serve(jobs: _Jobs) -> None:
    with suppress(Stopped, InvalidStateError):  # either follows a cancellation
        for future, call in iter(jobs.get, None):
            try:
                result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)


class _DaemonExecutor(ThreadPoolExecutor):
    """Runs `asyncio.to_thread` calls. The stock executor has few threads, and the process waits for them at exit."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return Worker().submit_stoppable(functools.partial(function, *args, **kwargs))


@functools.cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Start the process's one loop for the user's coroutines, since clients and semaphores bind to their first loop.

    It has its own thread because the caller's may be decoding, or running a loop already, as in a notebook.
    """
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    loop.set_exception_handler(_report)

    def serve() -> None:
        while True:
            with suppress(Stopped):  # it was meant for a task that has just ended
                loop.run_forever()

    (thread := threading.Thread(target=serve, name="burnish-async", daemon=True)).start()
    return loop, thread


async def _result(future: Future[T], seconds: float | None) -> T:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await done.wait()
        if not future.done():  # asked of the future, since decoding may have kept this loop from seeing it in time
            raise CallTimeoutError
        if (error := asyncio.CancelledError() if future.cancelled() else future.exception()) is not None:
            raise CallError(error)
        return future.result()
    finally:
        future.cancel()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an error that nobody waited for. asyncio's own handler would show any secret in it."""
    if not isinstance(error := context.get("exception"), KeyboardInterrupt | Stopped):
        log.error("%s", context["message"], exc_info=error)
