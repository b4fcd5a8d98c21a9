"""The sampling sessions of one client, of which only the most recently used keep their weights in memory.

The SDK never closes one, and a reinforcement learning loop makes one for every step. `add` and `base_model` are for
the HTTP thread, and the rest for the compute thread.
"""

from collections.abc import Mapping

from tinker.types import SampleRequest

from burnish.errors import InputError
from burnish.model.lora import Adapter
from burnish.server.adapter_pool import read_adapter
from burnish.server.catalog import CatalogEntry
from burnish.server.hosted_model import HostedModel
from burnish.server.settings import Refusal
from burnish.server.tinker.sampling import answer


class SamplingSessions:
    def __init__(self, hosted_models: Mapping[str, HostedModel], capacity: int) -> None:
        self._hosted_models, self._capacity = hosted_models, capacity
        self._base_models: dict[str, str] = {}
        self._checkpoints: dict[str, CatalogEntry | None] = {}  # what can be loaded again; None is the base model
        self._loaded: dict[str, Adapter | None] = {}  # the least recently used first
        self._inflight: dict[str, str] = {}  # for the sessions that follow a model, its id
        self._latest: dict[str, Adapter] = {}  # the weights that those share, by model id

    def add(self, sampler_id: str, base_model: str, checkpoint: CatalogEntry | None) -> None:
        """Add a session on a checkpoint, or on the base model. Nothing is read until the first sample."""
        if sampler_id not in self._base_models:
            self._checkpoints[sampler_id], self._base_models[sampler_id] = checkpoint, base_model

    def add_snapshot(self, sampler_id: str, base_model: str, adapter: Adapter) -> None:
        self._add_new(sampler_id, base_model)
        self._keep(sampler_id, adapter)

    def add_inflight(self, sampler_id: str, base_model: str, adapter: Adapter, model_id: str) -> None:
        """Add a session that follows a model. Its earlier ones get these weights too, from their next request on."""
        self._add_new(sampler_id, base_model)
        self._inflight[sampler_id], self._latest[model_id] = model_id, adapter

    def base_model(self, sampler_id: str) -> str:
        if sampler_id not in self._base_models:
            raise Refusal(404, f"There is no sampling session {sampler_id!r:.200}. Create a sampling client first.")
        return self._base_models[sampler_id]

    async def sample(self, sampler_id: str, request: SampleRequest) -> bytes:
        hosted = self._hosted_models[self.base_model(sampler_id)]
        return await answer(request, hosted, self._adapter(sampler_id))

    def clear(self) -> None:
        self._loaded.clear()
        self._latest.clear()

    def _add_new(self, sampler_id: str, base_model: str) -> None:
        if sampler_id in self._base_models:
            raise InputError(f"The sampling session {sampler_id} exists. Give a new sampling_session_seq_id.")
        self._base_models[sampler_id] = base_model

    def _adapter(self, sampler_id: str) -> Adapter | None:
        if sampler_id in self._inflight:
            return self._latest[self._inflight[sampler_id]]
        if sampler_id in self._loaded:
            adapter = self._loaded.pop(sampler_id)
        elif sampler_id in self._checkpoints:
            checkpoint = self._checkpoints[sampler_id]
            adapter = read_adapter(checkpoint.verified()) if checkpoint else None
        else:
            raise InputError(
                f"This sampling client's weights were released, since a session keeps the {self._capacity} that "
                "it used last (--max_samplers). For weights that last, use save_weights_for_sampler with a name."
            )
        self._keep(sampler_id, adapter)
        return adapter

    def _keep(self, sampler_id: str, adapter: Adapter | None) -> None:
        self._loaded[sampler_id] = adapter
        if len(self._loaded) > self._capacity:
            del self._loaded[next(iter(self._loaded))]
