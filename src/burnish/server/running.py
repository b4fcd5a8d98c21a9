"""A server's life: load, serve until a signal, save what clients have not, and stop. It knows no flag and no route.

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
from burnish.server.address import listen, url_of
from burnish.server.app import build_app
from burnish.server.catalog import Catalog
from burnish.server.compute import Compute
from burnish.server.followers import Ranks
from burnish.server.limits import Limits
from burnish.server.service import Service
from burnish.server.sessions import FINDING_AUTOSAVES
from burnish.server.workshop import Workshop

_TICK = 0.1  # seconds, as are the others
_SWEEP = 60.0
_ECHO = 1.0  # within which a launcher may pass on a Ctrl-C that has come here too
_KEEP_ALIVE = 600  # longer than clients keep an idle connection, or one could close just as it is used again


def serve(
    load: Callable[[], list[Workshop]], *, host: str, port: int, key: str | None, folder: Path, limits: Limits
) -> int:
    """Every rank calls this. Returns the exit status."""
    if not world().is_first:
        ranks = _loaded(load)
        for number in _stopping_signals():  # the first rank gets the signal too, and stops the others between two calls
            signal.signal(number, signal.SIG_IGN)
        ranks.follow()
        return 0
    _allow_many_connections()
    with listen(host, port) as listener, closing(Catalog(folder)) as catalog:
        ranks = _loaded(load)
        received = _catch_signals()
        runner = asyncio.Runner()
        service = Service(ranks.workshops, catalog, limits, Compute(runner.get_loop()))
        try:
            with runner:
                runner.run(_compute(service, key, listener, received))
        finally:
            is_saved = service.autosaves.finish_all()
        ranks.stop()
    log.info("Stopped. Saved checkpoints stay in %s.", folder)
    return 128 + received[0] if is_saved else 1


def _allow_many_connections() -> None:
    """Every open poll is one. Windows has no such limit, and no `resource`."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _loaded(load: Callable[[], list[Workshop]]) -> Ranks:
    """Releasing a model collects garbage while all clients wait, so what stays for good is exempted from that."""
    ranks = Ranks(load())
    gc.collect()
    gc.freeze()
    return ranks


def _stopping_signals() -> list[int]:
    """Under `nohup` the server outlives its terminal."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _catch_signals() -> list[int]:
    """Only a later Ctrl-C cuts the stop short. Shells and schedulers repeat the other signals by themselves."""
    received: list[int] = []
    first_at = 0.0

    def note(number: int, _: object) -> None:
        nonlocal first_at
        first_at = first_at or time.monotonic()
        received.append(number)
        if number == signal.SIGINT and time.monotonic() - first_at > _ECHO:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in _stopping_signals():
        signal.signal(number, note)
    return received


async def _compute(service: Service, key: str | None, listener: socket.socket, received: list[int]) -> None:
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
    http = asyncio.create_task(asyncio.to_thread(asyncio.run, _http(service, config, listener, received)))
    try:
        while not http.done():  # Python handles a signal that reached another thread only once this one wakes
            await asyncio.wait([http], timeout=_TICK)
    finally:
        received.append(signal.SIGTERM)  # if it is this thread that fails, the other must end too
    http.result()


def _divert(record: logging.LogRecord) -> bool:
    """Another library's tracebacks go through our logger instead, which hides secrets."""
    log.handle(record)
    return False


async def _http(service: Service, config: uvicorn.Config, listener: socket.socket, received: list[int]) -> None:
    server = uvicorn.Server(config)
    chores = (
        server.serve([listener]),
        service.sessions.keep_expiring(),
        _keep_sweeping(service.catalog),
        _keep_saving(service),
    )
    serving, *_ = tasks = [asyncio.create_task(chore) for chore in chores]
    while not received:
        for ended in (await asyncio.wait(tasks, timeout=_TICK, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
    await service.compute.stop()
    service.sessions.fail_all(
        f"The server is stopping. Once it is back, resume from a saved checkpoint. {FINDING_AUTOSAVES}"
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
