"""Runs a server: loads the models, serves until a signal, saves what clients have not, and stops.

The main thread computes, since torch keeps the current GPU and its modes for each thread. A second one speaks HTTP.
"""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import uvicorn

from burnish.distributed.world import world
from burnish.runtime.logs import log
from burnish.runtime.terminal import say
from burnish.server.catalog import Catalog
from burnish.server.compute import ComputeThread
from burnish.server.hosted_model import HostedModel, RankGroup
from burnish.server.settings import Limits, listen, url_of
from burnish.server.tinker.app import build_app
from burnish.server.tinker.service import AUTOSAVE_HINT, Service
from burnish.training.interruptions import ECHO_SECONDS

_TICK = 0.1  # seconds, as are the others
_SWEEP = 60.0
_KEEP_ALIVE = 600  # longer than clients keep an idle connection, or one could close just as it is used again


def serve(
    load: Callable[[], list[HostedModel]], *, host: str, port: int, key: str | None, folder: Path, limits: Limits
) -> int:
    """Serve until a signal arrives, and return the exit status. Every rank calls this."""
    if not world().is_first:
        ranks = _load_on_ranks(load)
        for number in _stopping_signals():  # the first rank gets the signal too, and stops the others between two calls
            signal.signal(number, signal.SIG_IGN)
        ranks.follow()
        return 0
    _allow_many_connections()
    with listen(host, port) as listener, closing(Catalog(folder)) as catalog:
        ranks = _load_on_ranks(load)
        received = _catch_signals()
        runner = asyncio.Runner()
        service = Service(ranks.hosted_models, catalog, limits, ComputeThread(runner.get_loop()))
        try:
            with runner:
                runner.run(_run_compute_thread(service, key, listener, received))
        finally:
            is_saved = service.autosaves.finish_all()
        ranks.stop()
    log.info("Stopped. Saved checkpoints stay in %s.", folder)
    return 128 + received[0] if is_saved else 1


def _allow_many_connections() -> None:
    """Raise the limit on open files, since every open poll is one. Windows has no such limit, and no `resource`."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _load_on_ranks(load: Callable[[], list[HostedModel]]) -> RankGroup:
    """Load the models, and exempt them from the garbage collection that all clients wait for at each release."""
    ranks = RankGroup(load())
    gc.collect()
    gc.freeze()
    return ranks


def _stopping_signals() -> list[int]:
    """List the signals that stop the server. Under `nohup` it outlives its terminal."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _catch_signals() -> list[int]:
    """Collect the stopping signals in a list. Only a later Ctrl-C forces an exit, as schedulers repeat the others."""
    received: list[int] = []
    first_at = 0.0

    def note(number: int, _: object) -> None:
        nonlocal first_at
        first_at = first_at or time.monotonic()
        received.append(number)
        if number == signal.SIGINT and time.monotonic() - first_at > ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in _stopping_signals():
        signal.signal(number, note)
    return received


async def _run_compute_thread(service: Service, key: str | None, listener: socket.socket, received: list[int]) -> None:
    config = uvicorn.Config(
        build_app(service, key),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=3,
    )
    for name in ("uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(_divert)
    say(f"Serving on {url_of(listener)}")
    http = asyncio.create_task(asyncio.to_thread(asyncio.run, _run_http_thread(service, config, listener, received)))
    try:
        while not http.done():  # Python handles a signal that reached another thread only once this one wakes
            await asyncio.wait([http], timeout=_TICK)
    finally:
        received.append(signal.SIGTERM)  # if it is this thread that fails, the other must end too
    http.result()


def _divert(record: logging.LogRecord) -> bool:
    """Send another library's log record through our logger, which hides secrets."""
    log.handle(record)
    return False


async def _run_http_thread(
    service: Service, config: uvicorn.Config, listener: socket.socket, received: list[int]
) -> None:
    server = uvicorn.Server(config)
    coroutines = (
        server.serve([listener]),
        service.sessions.keep_expiring(),
        _keep_sweeping(service.catalog),
        _keep_saving(service),
    )
    serving, *_ = tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    while not received:
        for ended in (await asyncio.wait(tasks, timeout=_TICK, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
    await service.compute.stop()
    service.sessions.fail_all(
        f"The server is stopping. Once it is back, resume from a saved checkpoint. {AUTOSAVE_HINT}"
    )
    server.should_exit = True
    await serving


async def _keep_saving(service: Service) -> None:
    while True:
        await asyncio.sleep(min(service.limits.autosave_interval / 4, _SWEEP))
        await service.compute.call(service.autosaves.save_due)


async def _keep_sweeping(catalog: Catalog) -> None:
    while True:
        await asyncio.sleep(_SWEEP)
        try:
            await asyncio.to_thread(catalog.sweep)
        except Exception as error:  # a full disk should not end the training that is in memory
            log.warning("Could not remove expired checkpoints: %s", error)
