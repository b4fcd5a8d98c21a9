"""Holds a base model with the adapters that clients train on it, and keeps every rank making the same calls."""

import gc
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import peft
import torch
import torch.distributed as dist

from burnish.chat import Chat
from burnish.distributed import watchdog
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner.adapters import Adam, AdapterLearner, SharedBase
from burnish.model.lora import Adapter, Lora, lora_config
from burnish.model.policy import Policy
from burnish.objectives.token_sums import token_sum
from burnish.runtime.logs import log
from burnish.sequence import FloatArray, Sequence
from burnish.server.adapter_pool import AdapterPool

_UNSTATED_LENGTH = 32768  # for a model that names no limit of its own
_COLLECTIVE = ("create", "run", "undo_batch", "zero_grad", "step", "save", "load", "adapter", "release")
_IDLE_TIMEOUT = timedelta(days=3650)  # between two requests; a lost rank shows at once
_FAILURE_TIMEOUT = timedelta(seconds=60)  # for all ranks to come to the same error


class HostedModel:
    """One base model, the adapters that are trained on it by model id, and the `pool` that samples from it.

    `options` are those of `SharedBase`. Under several ranks all must make the same calls, which `RankGroup` sees to.
    """

    def __init__(self, model: str, options: Mapping[str, Any] | None = None) -> None:
        self.name, self._options = model, dict(options or {})
        self._base = SharedBase(model, **self._options)
        self._learners: dict[str, AdapterLearner] = {}
        self.pool = AdapterPool(self.base)
        config = self._base.model.config.get_text_config()
        self.vocab_size: int = self._base.vocab_size
        self.max_length: int = getattr(config, "max_position_embeddings", None) or _UNSTATED_LENGTH

    @cached_property
    def chat(self) -> Chat:
        return Chat.load(
            self.name,
            trust_remote_code=self._options.get("trust_remote_code", False),
            hub_options=self._options.get("model_init_kwargs"),
        )

    def base(self) -> Policy:
        """Return the whole model without an adapter, for sampling. It needs no other rank."""
        return self._base.whole

    def create(self, model_id: str, lora: Lora) -> None:
        self._learners[model_id] = self._base.new_learner(lora_config(self._base.model, lora), lora.seed)

    def run(
        self,
        model_id: str,
        sequences: list[Sequence],
        loss: str,
        config: Mapping[str, float],
        *,
        learn: bool,
        continues: bool = False,
    ) -> tuple[list[FloatArray], dict[str, float]]:
        """Return each sequence's logprobs and the metrics, and add the gradient if `learn`. Columns are the inputs."""
        logprobs, total = self._learner(model_id).run(
            sequences, token_sum(loss, config), learn=learn, continues=continues
        )
        return logprobs, {"loss:sum": total}

    def undo_batch(self, model_id: str) -> None:
        """Remove the gradient of the latest batch, and keep that of earlier ones."""
        self._learner(model_id).take_back()

    def zero_grad(self, model_id: str) -> None:
        self._learner(model_id).zero_grad()

    def step(self, model_id: str, adam: Adam) -> dict[str, float]:
        """Take an optimizer step, and return the gradient's norm before clipping."""
        return {"grad_norm:mean": self._learner(model_id).step(adam)["grad_norm"]}

    def save(self, model_id: str, folder: Path, *, optimizer: bool) -> None:
        """Write the adapter as peft saves it, in a folder that `load` reads."""
        self._learner(model_id).save(folder, optimizer=optimizer)

    def load(self, model_id: str, folder: Path, *, optimizer: bool) -> None:
        """Create the model from a saved one. Any other of this id is replaced, unless the load fails."""
        if not Path(folder, peft.utils.CONFIG_NAME).is_file():  # or peft would look for it on the hub
            raise InputError("The checkpoint's files are gone. Load another.")
        config = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False
        learner = self._base.new_learner(config, 0)
        learner.load(folder, optimizer=optimizer)
        self.release(model_id)
        self._learners[model_id] = learner

    def adapter(self, model_id: str) -> Adapter:
        return self._learner(model_id).adapter()

    def release(self, model_id: str) -> None:
        if self._learners.pop(model_id, None) is not None:
            gc.collect()  # modules and their hooks refer to each other
            torch.cuda.empty_cache()

    def _learner(self, model_id: str) -> AdapterLearner:
        if model_id not in self._learners:
            raise InputError(f"There is no model {model_id!r}. Create it, or load it from a checkpoint.")
        return self._learners[model_id]


class RankGroup:
    """Broadcasts the first rank's calls on its hosted models, so that the other ranks make them too.

    All ranks build it. The first then calls `hosted_models` and finally `stop`, while the others run `follow`.
    """

    def __init__(self, hosted_models: list[HostedModel]) -> None:
        self._local = {hosted.name: hosted for hosted in hosted_models}
        self.hosted_models, self._world = self._local, world()
        self._is_in_step = True
        if self._world.size > 1:
            self._world = replace(self._world, group=dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT))
            self._failing = dist.new_group(backend="gloo", timeout=_FAILURE_TIMEOUT)
            self.hosted_models = {
                name: cast(HostedModel, _BroadcastingModel(self, hosted)) for name, hosted in self._local.items()
            }

    def follow(self) -> None:
        """Make the calls that the first rank broadcasts, until it stops."""
        while call := self._world.broadcast(None):
            with suppress(Exception):  # the first rank has it too, and tells the client
                self._call(*call)

    def stop(self) -> None:
        with suppress(RuntimeError):  # a signal may have ended the others already
            self._world.broadcast(None)

    def broadcast_call(self, name: str, method: str, /, *args: Any, **options: Any) -> Any:
        if not self._is_in_step:
            raise RuntimeError("One rank has failed alone, so the ranks can no longer act together.")
        return self._call(*self._world.broadcast((name, method, args, options)))

    def _call(self, name: str, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Make one call. An error that all ranks raise is the request's. Any other ends the ranks."""
        try:
            return getattr(self._local[name], method)(*args, **options)
        except Exception as error:
            try:
                dist.barrier(self._failing)
            except RuntimeError:
                self._is_in_step = False
                watchdog.report(error, 1, partial(log.error, "Rank %d failed alone.", self._world.rank, exc_info=error))
                raise SystemExit(1) from error
            raise


class _BroadcastingModel:
    """Stands in for a `HostedModel` on the first rank, and broadcasts the calls that need all ranks."""

    def __init__(self, ranks: RankGroup, hosted: HostedModel) -> None:
        self._ranks, self._hosted = ranks, hosted

    def __getattr__(self, name: str) -> Any:
        if name in _COLLECTIVE:
            return partial(self._ranks.broadcast_call, self._hosted.name, name)
        return getattr(self._hosted, name)
