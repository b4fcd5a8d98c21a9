"""Runs a job through Ray Train, on an existing cluster or on a new one that stays on loopback and reports nothing."""

import importlib.util
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.errors import InputError, first_line
from burnish.launch.job import LOOPBACK, Job, exit_status, passing_signals
from burnish.runtime.logs import log
from burnish.runtime.terminal import say

_HUB = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN")
_PATIENCE = 10.0  # seconds for the other ranks to exit by themselves after a fault in the input
_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TRAIN_V2_ENABLED": "1"}


def run(job: Job, size: int | None, *, address: str | None, max_restarts: int, use_gpu: bool) -> int:
    """Run the job on `size` workers, or one for each GPU. Without an `address`, start a cluster on this machine."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("--launcher ray needs Ray. Install it with `pip install 'burnish[ray]'`.")
    job = replace(job, variables=_variables(job, is_local=address is None))
    cluster = _existing_cluster(address) if address else local_cluster(max(os.cpu_count() or 1, size or 1))
    with passing_signals() as (received, take_over), cluster as storage:
        import ray

        take_over()
        gpus = int(ray.cluster_resources().get("GPU", 0))
        size, use_gpu = choose_workers(size, gpus, use_gpu=use_gpu, is_local=address is None)
        state, finished = _start(job, size, storage, max_restarts=max_restarts, use_gpu=use_gpu)
        return _follow(state, finished, received, max_restarts)


def choose_workers(size: int | None, gpus: int, *, use_gpu: bool, is_local: bool) -> tuple[int, bool]:
    """Return how many workers to ask for, and whether each takes a GPU. An existing cluster may add GPUs on demand."""
    use_gpu = use_gpu and (gpus > 0 or not is_local)
    size = size or (gpus if use_gpu else 0) or 1
    if use_gpu and is_local and gpus < size:
        raise InputError(f"--num_processes is {size}, and Ray finds {gpus} GPUs here. Give each process one.")
    log.info("Asking Ray for %d workers, %s.", size, "each with a GPU" if use_gpu else "on CPUs")
    if use_gpu and not gpus:
        log.warning("The cluster has no GPU now, so the job waits until it has. Add --use_cpu to train on its CPUs.")
    return size, use_gpu


@contextmanager
def local_cluster(cpus: int) -> Iterator[Path]:
    """Start a cluster on this machine, and yield a folder that lasts as long as it. Ray's own files are in it too."""
    if getattr(sys.modules.get("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False):
        raise InputError("Ray is already imported, too early to keep it on loopback. Run burnish as a command.")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)))
        # Without this file in its home, Ray asks three clouds' metadata addresses where it is, statistics or not.
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        (home / ".ray").mkdir(0o700)
        (token := home / ".ray" / "auth_token").touch(0o600)
        token.write_text(secrets.token_hex(32))  # Ray would make one too, and announce it
        private = {
            "RAY_worker_niceness": "0",  # the ranks inherit it, and Ray's 15 would have them yield to everything
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with the home
            # On Linux too. Without it, Ray swaps loopback for the address by which it can reach a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        stack.enter_context(_environment(_ALWAYS | private))
        options = {"include_dashboard": False, "_node_ip_address": LOOPBACK, "_temp_dir": str(home)}
        with _blocked(signal.SIGHUP):
            stack.enter_context(_connected("local", num_cpus=cpus, **options))
        yield home


def _variables(job: Job, *, is_local: bool) -> dict[str, str]:
    """Return what the ranks need of this process's environment. Ray says which GPUs they see."""
    from huggingface_hub import get_token

    variables = {name: os.environ[name] for name in _HUB if name in os.environ} | dict(job.variables)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    if token := get_token():
        variables["HF_TOKEN"] = token
    return variables | ({"HOME": str(Path.home())} if is_local else {})  # the cluster has a home of its own


def _start(job: Job, size: int, storage: Path, *, max_restarts: int, use_gpu: bool) -> tuple[Any, "Future[object]"]:
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from burnish.launch.ray_worker import JobState, SharedGpus, work

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    state, folder = ray.remote(JobState).options(num_cpus=0, scheduling_strategy=here).remote(), Path.cwd()
    trainer = DataParallelTrainer(
        lambda: work(job, folder, state),  # Ray writes a config or a runtime_env into its logs, and a closure nowhere
        backend_config=SharedGpus(),
        scaling_config=ScalingConfig(num_workers=size, use_gpu=use_gpu),
        run_config=RunConfig("burnish", str(storage), failure_config=FailureConfig(max_failures=max_restarts)),
    )
    finished: Future[object] = Future()

    def fit() -> None:
        try:
            finished.set_result(trainer.fit())
        except BaseException as error:
            finished.set_exception(error)

    # On the main thread, Ray Train would answer Ctrl-C by ending the workers before they had saved.
    threading.Thread(target=fit, name="burnish-ray", daemon=True).start()
    return state, finished


def _follow(state: Any, finished: "Future[object]", received: list[int], max_restarts: int) -> int:
    """Print what the ranks print, and pass signals on, until the job is over."""
    import ray

    restarts, deadline = 0, float("inf")
    while True:
        is_over = bool(wait([finished], 0.2).done)
        attempts, output, statuses = ray.get(state.collect.remote(list(received)))
        for number, lines in output:
            say(lines.decode(errors="replace"), end="", stderr=number != 1, styled=True)
        if attempts - 1 > restarts:
            restarts = attempts - 1
            log.warning("A worker was lost. This is restart %d of at most %d.", restarts, max_restarts)
        if 2 in statuses:
            deadline = min(deadline, time.monotonic() + _PATIENCE)
        if len(received) > 1 or (received and not attempts):
            return 128 + received[0]
        if is_over and (error := finished.exception()):
            causes = list(getattr(error, "worker_failures", {}).values())
            log.error("Ray gave up after %d restarts: %s", restarts, first_line(causes[0]) if causes else error)
            return 1
        if is_over or time.monotonic() > deadline:
            return exit_status(statuses, received)


@contextmanager
def _existing_cluster(address: str) -> Iterator[Path]:
    """Join a cluster, and yield a folder in the working directory, which every node can reach."""
    if "://" in address or address == "local":
        raise InputError("--ray_address takes auto or the head's host:port. Run the command on a node of the cluster.")
    with _environment(_ALWAYS), _connected(address), tempfile.TemporaryDirectory(prefix=".ray-", dir=".") as folder:
        yield Path(folder).resolve()


@contextmanager
def _connected(address: str, **options: object) -> Iterator[None]:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except (OSError, ValueError) as error:
        what = "start a local Ray cluster" if address == "local" else f"join the Ray cluster at --ray_address {address}"
        raise InputError(f"Cannot {what}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _blocked(number: int) -> Iterator[None]:
    """Block a signal for the processes started meanwhile, so that a hangup does not end Ray before the save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
