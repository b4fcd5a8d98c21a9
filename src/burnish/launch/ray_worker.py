"""Runs one rank in a worker of Ray Train, as a child process, just as the local launcher would.

In the worker's own process, libraries would have read the environment before the job's variables were in it, the
working directory would be Ray's, and no signal could reach the thread that trains.
"""

import os
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import barrier, broadcast_from_rank_zero

from burnish.launch.job import Job, end_group, open_store

_POLL = 0.2  # seconds


@dataclass
class JobState:
    """An actor that outlives the workers. It collects their output and statuses, and passes signals to them."""

    attempts: int = 0
    before: Any = None
    signals: list[int] = field(default_factory=list)
    output: list[tuple[int, bytes]] = field(default_factory=list)  # a file descriptor, and whole lines for it
    statuses: dict[int, int] = field(default_factory=dict)

    def begin(self, found: Any) -> tuple[int, Any]:
        """Start an attempt. Return its number, and the checkpoints that the first attempt found."""
        self.attempts, self.statuses = self.attempts + 1, {}
        if self.attempts == 1:
            self.before = found
        return self.attempts, self.before

    def post(self, rank: int, output: list[tuple[int, bytes]], status: int | None) -> list[int]:
        self.output += output
        if status is not None:
            self.statuses[rank] = status
        return self.signals

    def collect(self, signals: list[int]) -> tuple[int, list[tuple[int, bytes]], list[int]]:
        self.signals, output, self.output = signals, self.output, []
        return self.attempts, output, list(self.statuses.values())


class SharedGpus(BackendConfig):
    """Lets each rank see its machine's GPUs and pick its own, as under torchrun. It starts no process group."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _SharedGpus(Backend):
    share_cuda_visible_devices = True


def work(job: Job, folder: Path, state: Any) -> None:
    """Run one rank. Raise only if it was lost, since Ray Train restarts the job after any exception."""
    context = ray.train.get_context()
    rank = context.get_world_rank()
    is_there, plan = folder.is_dir(), None
    if is_there:
        os.chdir(folder)
    if rank == 0:
        host = ray.util.get_node_ip_address()
        store = open_store(host)
        plan = host, store.port, _restart_words(job, state)
    host, port, words = broadcast_from_rank_zero(plan)
    if is_there:
        place = (rank, context.get_world_size(), context.get_local_rank(), context.get_local_world_size())
        variables = job.environment(place, host, port) | {"PWD": str(folder)}
        status = _run(replace(job, words=(*job.words, *words)).command(), variables, rank, state)
    else:
        message = f"burnish: error: Rank {rank} has no folder {folder}. Run from one that every node shares.\n"
        ray.get(state.post.remote(rank, [(2, message.encode())], status := 2))
    if status < 0 and not ray.get(state.post.remote(rank, [], None)):
        raise RuntimeError(f"Rank {rank} was killed by signal {-status}.")
    barrier()  # the store must outlast every rank


def _restart_words(job: Job, state: Any) -> list[str]:
    attempt, before = ray.get(state.begin.remote(job.recovery.before() if job.recovery else None))
    return job.recovery.words(before) if job.recovery and attempt > 1 else []


def _run(command: list[str], variables: dict[str, str], rank: int, state: Any) -> int:
    pipe, passed = subprocess.PIPE, 0
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as child:
        assert child.stdout and child.stderr
        streams, unfinished = {1: child.stdout, 2: child.stderr}, {1: b"", 2: b""}
        for stream in streams.values():
            os.set_blocking(stream.fileno(), False)
        try:
            while True:
                status, output = child.poll(), []
                for number, stream in streams.items():
                    text = unfinished[number] + (stream.read() or b"")
                    end = text.rfind(b"\n") + 1 if status is None else len(text)
                    output += [(number, text[:end])] if end else []
                    unfinished[number] = text[end:]
                signals = ray.get(state.post.remote(rank, output, status))
                if status is not None:
                    return status
                if signals and not passed:
                    passed = signals[0]
                    child.terminate()  # it saves at this too, and may have inherited the others blocked
                time.sleep(0 if output else _POLL)
        finally:
            end_group(child.pid)
