"""Sends an adapter, or the whole model, through a folder that both the trainer and the servers see."""

import asyncio
import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from burnish.distributed.collectives import on_first
from burnish.distributed.world import World
from burnish.errors import InputError, first_line
from burnish.model.export import LayerWeights, exported, stream_to_first_rank, tied_head
from burnish.model.load import base_model
from burnish.model.policy import Policy
from burnish.sampling.vllm import adapters
from burnish.sampling.vllm.client import RefusedError, Server, ServerError, WorkerError
from burnish.sampling.vllm.weight_sender import AS_STARTED, WeightSender, WeightUpdate

_OWNER = "owner"
_ABANDONED_SECONDS = 24 * 3600
_RETRY_SECONDS = (0.5, 1, 2, 4)  # seconds for a network file system to show the server what was just written
_UNLOAD_SECONDS = 5
_INDEX = "model.safetensors.index.json"
_LOAD = "/v1/load_lora_adapter"


class _FolderSender(WeightSender):
    """Keeps a folder of the run's own, with one inside it for each update."""

    def __init__(self, policy: Policy, folder: Path, world: World) -> None:
        super().__init__(policy, world)
        self._folder = folder.expanduser().absolute() / self._run

    def discard(self, update: WeightUpdate) -> None:
        if self._world.is_first:
            shutil.rmtree(self._folder / update.label, ignore_errors=True)

    def close(self) -> None:
        if self._world.is_first:
            shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def _writing(self, label: str) -> Iterator[Path]:
        """Yield a folder to write in, which gets the label as its name once it is whole."""
        draft = self._folder / f"{label}.draft"
        try:
            if not self._folder.exists():
                _sweep(self._folder.parent)
                self._folder.mkdir(parents=True)
                (self._folder / _OWNER).write_text(f"{socket.gethostname()} {os.getpid()}", encoding="utf-8")
            draft.mkdir()
            yield draft
            for path in draft.rglob("*.safetensors"):  # written for their owner alone, who may not run the server
                path.chmod(draft.stat().st_mode & 0o666)
            draft.rename(self._folder / label)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot write weights for the vLLM servers to {self._folder.parent}: {first_line(error)}. "
                "Free some space, or choose another vllm_weights_dir."
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    async def _await_seen(self, server: Server, sees: Callable[[], Awaitable[bool]]) -> None:
        """Ask a few times whether the server sees what has just been written, and refuse it if it never does."""
        for lag in _RETRY_SECONDS:
            if await sees():
                return
            await asyncio.sleep(lag)
        raise InputError(
            f"The server at {server.url} does not see the weights in {self._folder.parent}. Set vllm_weights_dir to a "
            "folder that the trainer and every server share, by a path that is the same on each."
        )


class AdapterSender(_FolderSender):
    """Sends each version as an adapter with its own name, so that a request in flight keeps the one it began with."""

    @property
    def kinds(self) -> list[str]:
        return adapters.adapted_kinds(self._policy.unsharded_model)

    def pack(self) -> WeightUpdate:
        policy, label = self._policy, self._next_label()
        is_all_trained = len(policy.weights.masters) == 2 * len(adapters.adapted_modules(policy.unsharded_model))
        tensors = {name: tensor for name, tensor in exported(policy, frozen=not is_all_trained) if ".lora_" in name}

        def write() -> None:
            with self._writing(label) as folder:
                adapters.write_adapter(policy.unsharded_model, tensors, folder)

        on_first(self._world, write)
        return WeightUpdate(policy.version, label, label)

    async def install(self, server: Server, update: WeightUpdate) -> None:
        if await server.weights_label() not in (None, AS_STARTED):
            raise InputError(
                f"Another run has replaced the weights of the server at {server.url}, so they are not the base of "
                "this adapter. Restart the server."
            )
        await self._await_seen(server, lambda: self._load(server, update))

    async def retire(self, server: Server, update: WeightUpdate) -> None:
        with suppress(RefusedError):  # a server that has restarted does not know it
            await server.call("/v1/unload_lora_adapter", {"lora_name": update.adapter})

    @asynccontextmanager
    async def random_adapter(self, server: Server, kind: str | None) -> AsyncIterator[str]:
        """Have the server hold an adapter that changes this kind of module alone, and yield its name."""
        name = f"{self._run}-trial-{uuid.uuid4().hex[:12]}"
        trial = WeightUpdate(self._policy.version, name, name)
        with self._writing(name) as folder:
            adapters.write_random_adapter(self._policy.unsharded_model, kind, folder)
        try:
            await self.install(server, trial)
            yield name
        finally:
            with suppress(ServerError, TimeoutError):
                await asyncio.wait_for(self.retire(server, trial), _UNLOAD_SECONDS)
            self.discard(trial)

    async def _load(self, server: Server, update: WeightUpdate) -> bool:
        """Have the server load an adapter, and return False if it does not find the folder."""
        flags = f"--enable-lora {adapters.rank_flag(self._policy.unsharded_model)}"
        try:
            await server.call(_LOAD, {"lora_name": update.adapter, "lora_path": str(self._folder / update.label)})
        except RefusedError as error:
            if "No adapter found" in str(error):
                return False
            if error.status == 404:
                raise InputError(
                    f"The server at {server.url} takes no adapters. Start it with {flags}, and with "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment."
                ) from None
            if "already been loaded" not in str(error):
                raise server.refusal(_LOAD, error) from None
        except ServerError as error:  # vLLM answers 500 to whatever its workers object to
            if any(sign in str(error) for sign in ("max_lora_rank", "LoRA is not enabled", "lora_manager")):
                raise InputError(
                    f"The server at {server.url} cannot take this adapter. Start it with {flags}."
                ) from None
            if any(sign in str(error) for sign in ("expected target modules", "must match the size", "shape")):
                raise InputError(
                    f"The adapter does not fit the model of the server at {server.url}: {error}. Start the server from "
                    'the model that is trained. If it is, set vllm_weight_transfer="merged".'
                ) from None
            raise
        return True


class FullModelSender(_FolderSender):
    """Sends each version as a whole model that replaces the server's, also under the requests in flight."""

    def __init__(self, policy: Policy, folder: Path, world: World) -> None:
        super().__init__(policy, folder, world)
        self._tie = tied_head(policy)
        self._copies_head: dict[Server, bool] = {}
        self._lock = threading.Lock()

    def pack(self) -> WeightUpdate:
        label = self._next_label()

        def write(parts: Iterator[LayerWeights]) -> None:
            with self._writing(label) as folder:
                files: dict[str, str] = {}
                for number, part in enumerate(parts):
                    save_file(part, folder / (file := f"model-{number:05}.safetensors"), metadata={"format": "pt"})
                    files |= dict.fromkeys(part, file)
                index = json.dumps({"metadata": {}, "weight_map": files})
                (folder / _INDEX).write_text(index, encoding="utf-8")
                base_model(self._policy.model).config.to_json_file(folder / "config.json")
                (folder / "empty").mkdir()
                save_file({}, folder / "empty" / "model.safetensors")

        stream_to_first_rank(self._policy, self._world, write)
        return WeightUpdate(self._policy.version, None, label)

    async def install(self, server: Server, update: WeightUpdate) -> None:
        folder, held = self._folder / update.label, await server.require_weights_label()
        is_known = held.startswith(self._run)
        if self._tie and not is_known:
            self._copies_head[server] = await _is_on_cpu(server)
        async with server.paused():
            if held == update.label:
                return
            if not is_known:
                await self._await_seen(server, lambda: _sees(server, folder))
            async with server.replacing_weights(update.label):
                if self._copies_head.get(server):
                    await self._send_head(server, update)
                try:
                    await _reload(server, folder)
                except WorkerError as error:
                    if is_known:
                        raise
                    raise server.load_failure(error) from None

    async def _send_head(self, server: Server, update: WeightUpdate) -> None:
        """On a CPU, vLLM computes a tied head from a packed copy, which a reload of the embeddings leaves stale.

        No other server is sent it, since some of vLLM's models have no head to load it into.
        """
        name = f"{update.label}/head"
        await asyncio.to_thread(self._write_head, name)
        try:
            await _reload(server, self._folder / name)
        except WorkerError as error:
            if "no module or parameter named" not in str(error):
                raise
            self._copies_head[server] = False

    def _write_head(self, name: str) -> None:
        assert self._tie is not None
        (head, table), whole = self._tie, (self._folder / name).parent
        with self._lock:
            if not (self._folder / name).exists():
                files = json.loads((whole / _INDEX).read_text(encoding="utf-8"))["weight_map"]
                with safe_open(whole / files[table], "pt") as shard, self._writing(name) as folder:
                    save_file({head: shard.get_tensor(table)}, folder / "model.safetensors")


async def _sees(server: Server, folder: Path) -> bool:
    """Check with an empty reload that the server sees the folder, since a real one drops the old weights first."""
    with suppress(WorkerError):
        await _reload(server, folder / "empty", is_checkpoint_format=False)
        return True
    return False


async def _is_on_cpu(server: Server) -> bool:
    with suppress(RefusedError):
        return "device_config=cpu" in str(await server.call("/server_info", method="GET"))
    return False


async def _reload(server: Server, folder: Path, **options: bool) -> None:
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder), **options}}
    await server.command("/collective_rpc", body)


def _sweep(folder: Path) -> None:
    """Remove what killed runs have left: at once if they ran on this machine, and otherwise after a day."""
    for owner in folder.glob(f"burnish-*/{_OWNER}"):
        with suppress(OSError, ValueError):
            host, process = owner.read_text(encoding="utf-8").split()
            is_old = time.time() - owner.parent.stat().st_mtime > _ABANDONED_SECONDS
            if is_old or (host == socket.gethostname() and not psutil.pid_exists(int(process))):
                shutil.rmtree(owner.parent)
