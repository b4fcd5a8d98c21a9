"""Joins a Ray cluster, or makes one on this machine that stays on loopback and reports nothing."""

import importlib.util
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from burnish.errors import InputError, first_line
from burnish.launch.job import LOOPBACK

_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TRAIN_V2_ENABLED": "1"}


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise InputError("--launcher ray needs Ray. Install it with `pip install 'burnish[ray]'`.")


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


@contextmanager
def existing_cluster(address: str) -> Iterator[Path]:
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
