"""A server's life: load, serve until a signal, and stop. It knows no flag and no route.

The main thread computes, since torch keeps the current GPU and its modes for each thread. A second one speaks HTTP.
"""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path

import uvicorn

from burnish.launch.job import SIGNALS
from burnish.notices import log
from burnish.server.address import listen, url_of
from burnish.server.app import build_app
from burnish.server.catalog import Catalog
from burnish.server.compute import Compute
from burnish.server.followers import Ranks
from burnish.server.limits import Limits
from burnish.server.service import Service
from burnish.server.workshop import Workshop
from burnish.world import world

_TICK = 0.1  # seconds, as are the others
_SWEEP = 60.0
_KEEP_ALIVE = 600  # longer than clients keep an idle connection, or one could close just as it is used again


def serve(
    load: Callable[[], list[Workshop]], *, host: str, port: int, key: str | None, folder: Path, limits: Limits
) -> int:
    """Every rank calls this. Returns the exit status."""
    if not world().is_first:
        ranks = _loaded(load)
        for number in SIGNALS:  # the first rank gets the signal too, and stops the others between two calls
            signal.signal(number, signal.SIG_IGN)
        ranks.follow()
        return 0
    with suppress(ValueError, OSError):  # every open poll is a connection
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with listen(host, port) as listener, closing(Catalog(folder)) as catalog:
        ranks = _loaded(load)
        received = _catch_signals()
        asyncio.run(_compute(ranks.workshops, catalog, limits, key, listener, received))
        ranks.stop()
    log.info("Stopped. Saved checkpoints stay in %s.", folder)
    return 128 + received[0]


def _loaded(load: Callable[[], list[Workshop]]) -> Ranks:
    """Releasing a model collects garbage while all clients wait, so what stays for good is exempted from that."""
    ranks = Ranks(load())
    gc.collect()
    gc.freeze()
    return ranks


def _catch_signals() -> list[int]:
    """The first signal lets the call that is running finish. A second one ends the process."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        for each in SIGNALS:
            signal.signal(each, signal.SIG_DFL)

    for number in SIGNALS:
        signal.signal(number, note)
    return received


async def _compute(
    workshops: Mapping[str, Workshop],
    catalog: Catalog,
    limits: Limits,
    key: str | None,
    listener: socket.socket,
    received: list[int],
) -> None:
    service = Service(workshops, catalog, limits, Compute(asyncio.get_running_loop()))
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
    print(f"Serving on {url_of(listener)}", flush=True)
    http = asyncio.create_task(asyncio.to_thread(asyncio.run, _http(service, config, listener, received)))
    try:
        while not http.done():  # Python handles a signal that reached another thread only once this one wakes
            await asyncio.wait([http], timeout=_TICK)
    finally:
        received.append(signal.SIGTERM)  # if it is this thread that fails, the other must end too
    http.result()


async def _http(service: Service, config: uvicorn.Config, listener: socket.socket, received: list[int]) -> None:
    server = uvicorn.Server(config)
    chores = (server.serve([listener]), service.sessions.keep_expiring(), _keep_sweeping(service.catalog))
    serving, *_ = tasks = [asyncio.create_task(chore) for chore in chores]
    while not received:
        for ended in (await asyncio.wait(tasks, timeout=_TICK, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
    service.sessions.fail_all("The server is stopping. Once it is back, resume from a saved checkpoint.")
    server.should_exit = True
    await serving


async def _keep_sweeping(catalog: Catalog) -> None:
    while True:
        await asyncio.sleep(_SWEEP)
        try:
            await asyncio.to_thread(catalog.sweep)
        except Exception as error:  # a full disk should not end the training that is in memory
            log.warning("Could not remove expired checkpoints: %s", error)
