"""Describes a job to launch, and holds what all launchers and their ranks share: signals, statuses and the store."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from burnish.errors import InputError

LOOPBACK = "127.0.0.1"
SIGNALS = (signal.SIGINT, signal.SIGTERM)
PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # variables that only a launcher can know
_PARENT = "BURNISH_LAUNCHER_PID"
_Stamp = tuple[str, int]  # a checkpoint, and when it was sealed: a later run may save under the same name


@dataclass(frozen=True)
class Recovery:
    """Resumes a restarted job from a checkpoint of its own. Both calls are made where the first rank runs."""

    output_dir: Path

    def before(self) -> set[_Stamp]:
        """Return the checkpoints that are there now, which the launcher notes before the first attempt."""
        from burnish.training.checkpoint.marker import MARKER

        markers = self.output_dir.glob(f"checkpoint-*/{MARKER}")
        return {(marker.parent.name, marker.stat().st_mtime_ns) for marker in markers}

    def words(self, before: set[_Stamp]) -> list[str]:
        """Return the flags for a restart. A run moves other runs' checkpoints aside, so its own are the newest."""
        from burnish.training.checkpoint.checkpoints import find_checkpoint

        try:
            newest = find_checkpoint(self.output_dir, True)
        except InputError:
            return []
        is_own = newest.folder.name in {name for name, _ in self.before() - before}
        return ["--resume_from_checkpoint", str(newest.folder)] if is_own and newest.resumable else []


@dataclass(frozen=True)
class Job:
    """A command line to run on every rank, with the environment variables that it needs."""

    words: tuple[str, ...]  # after `burnish`
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # secrets among them
    recovery: Recovery | None = None
    sends_weights: bool = False  # over NCCL, to servers that may be on other machines

    def command(self) -> list[str]:
        """Return a rank's command. With -P, a file in the working directory cannot hide a library."""
        return [sys.executable, "-P", "-m", "burnish", *self.words]

    def environment(self, place: tuple[int, int, int, int], host: str, port: int) -> dict[str, str]:
        """Return a rank's environment, with what torchrun would tell it. `place` is in the order of `PLACE`."""
        defaults = {}
        if host == LOOPBACK and not self.sends_weights:
            defaults["NCCL_SOCKET_IFNAME"] = "lo"
        meeting = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        own = dict(zip(PLACE, map(str, place), strict=True)) | {_PARENT: str(os.getpid()), "PYTHONUNBUFFERED": "1"}
        return {**defaults, **os.environ, **self.variables, **meeting, **own}


def open_store(host: str) -> Any:
    """Open the store at which the ranks meet, on `host` alone. torch would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


@cache
def is_launched() -> bool:
    """Return whether burnish's own launcher started this process. If so, it will not outlive that launcher."""
    if (parent := os.environ.pop(_PARENT, None)) is None:
        return False

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(0.2)
        end_group(os.getpid())

    threading.Thread(target=watch, name="burnish-launcher", daemon=True).start()
    return True


def end_group(pid: int) -> None:
    """Kill a rank with all that it has started: each leads a process group."""
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group that has exited
        os.killpg(pid, signal.SIGKILL)


@contextmanager
def passing_signals() -> Iterator[tuple[list[int], Callable[[], None]]]:
    """Yield a list of signals to pass on, and a call that starts collecting them in place of torch or Ray."""
    received: list[int] = []
    usual = {number: signal.getsignal(number) for number in (*SIGNALS, signal.SIGHUP, signal.SIGQUIT)}

    def note(number: int, _: object) -> None:
        # A second signal ends the ranks at once. A hangup does not ask for that, and often comes twice.
        if not (received and number == signal.SIGHUP):
            received.append(number)

    def take_over() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler if number == signal.SIGQUIT or handler == signal.SIG_IGN else note)

    try:
        yield received, take_over
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def has_stopped(status: int) -> bool:
    """Whether a rank that exits with this has answered a signal, and saved what it had."""
    return status - 128 in (*SIGNALS, signal.SIGHUP)


def exit_status(statuses: Iterable[int | None], received: list[int]) -> int:
    """Return one status for the job, from the ranks' own. A negative one names the signal that killed a rank."""
    failed = [status if status > 0 else 128 - status for status in statuses if status]
    if received and any(map(has_stopped, failed)) and 2 not in failed:
        return 128 + received[0]
    return min(failed, default=0)
