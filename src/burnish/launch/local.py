"""Runs a job as several ranks on this machine, through the part of torchrun that starts processes.

The rest of torchrun would listen on every interface, cut a save short after 30 seconds, and turn every exit status
into 1 and a traceback of its own.
"""

import os
import signal
import subprocess
import time

from burnish.launch.job import LOOPBACK, Job, end_group, exit_status, has_stopped, open_store, passing_signals
from burnish.runtime import num_cores
from burnish.runtime.logs import log

_PATIENCE = 10.0  # seconds for the other ranks to exit by themselves after an error


def run(job: Job, size: int) -> int:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext

    store, (program, *arguments) = open_store(LOOPBACK), job.command()
    threads = {"OMP_NUM_THREADS": str(max(num_cores() // size, 1))}
    context = SubprocessContext(
        "burnish",
        program,
        args=dict.fromkeys(range(size), tuple(arguments)),
        envs={rank: threads | job.environment((rank, size, rank, size), LOOPBACK, store.port) for rank in range(size)},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    with passing_signals() as (received, take_over):
        try:
            context.start()
            take_over()
            statuses = _supervise([handler.proc for handler in context.subprocess_handlers.values()], received)
        finally:
            for handler in context.subprocess_handlers.values():
                end_group(handler.proc.pid)
                handler.proc.wait()
            context.close()
    return exit_status(statuses, received)


def _supervise(ranks: list[subprocess.Popen[bytes]], received: list[int]) -> list[int | None]:
    """Wait until the ranks have exited, or there is no use in waiting. A save may take as long as it needs."""
    passed, deadline = 0, float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                if -status not in received:
                    log.error("Rank %d was killed by %s, so the others end too.", rank, signal.Signals(-status).name)
                return statuses
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        if len(received) > 1:
            return [128 + received[0]]
        if received and not passed:
            passed = received[0]
            for process in ranks:
                process.send_signal(passed)
        if any(status and not has_stopped(status) for status in statuses):
            deadline = min(deadline, time.monotonic() + _PATIENCE)
        time.sleep(0.05)
