"""Runs a function on several real processes over gloo. They are forked, which spares each the imports."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

from burnish.rollouts import background


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(size, work, *, seconds=240):
    """What `work()` returns on each rank, under the environment that torchrun would give it."""
    port = free_port()

    def main(rank, result):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        background._event_loop.cache_clear()  # its thread did not come along
        try:
            result.write_bytes(pickle.dumps(work()))
        except BaseException:
            result.write_text(traceback.format_exc(-12))
            os._exit(1)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(size)]
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=each) for each in enumerate(results)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks):
            time.sleep(0.05)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        errors = [r.read_text() for r, code in zip(results, codes, strict=True) if code == 1 and r.exists()]
        assert codes == [0] * size, f"Exit codes {codes}\n" + "\n".join(errors)
        return [pickle.loads(result.read_bytes()) for result in results]
