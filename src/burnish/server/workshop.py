"""One base model and the adapters that clients train on it, by model id. It knows no protocol and no other rank."""

import gc
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch

from burnish.chat import Chat
from burnish.errors import InputError
from burnish.learner.adapters import Adam, AdapterLearner, SharedBase
from burnish.model.lora import Adapter, Lora, lora_config
from burnish.model.policy import Policy
from burnish.objectives.token_sums import token_sum
from burnish.sequence import FloatArray, Sequence

__all__ = ["Adam", "Adapter", "Lora", "Workshop"]

_UNSTATED_LENGTH = 32768  # for a model that names no limit of its own


class Workshop:
    """`options` are those of `SharedBase`. Under several ranks, all must make the same calls."""

    def __init__(self, model: str, options: Mapping[str, Any] | None = None) -> None:
        self.name, self._options = model, dict(options or {})
        self._base = SharedBase(model, **self._options)
        self._tenants: dict[str, AdapterLearner] = {}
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
        """The whole model without an adapter, for sampling. It needs no other rank."""
        return self._base.whole

    def create(self, model_id: str, lora: Lora) -> None:
        self._tenants[model_id] = self._base.tenant(lora_config(self._base.model, lora), lora.seed)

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
        """Each sequence's logprobs, and the metrics. A sequence's columns are the loss's inputs, by Tinker's names."""
        logprobs, total = self._tenant(model_id).run(
            sequences, token_sum(loss, config), learn=learn, continues=continues
        )
        return logprobs, {"loss:sum": total}

    def take_back(self, model_id: str) -> None:
        self._tenant(model_id).take_back()

    def zero_grad(self, model_id: str) -> None:
        self._tenant(model_id).zero_grad()

    def step(self, model_id: str, adam: Adam) -> dict[str, float]:
        """The gradient's norm is taken before clipping."""
        return {"grad_norm:mean": self._tenant(model_id).step(adam)["grad_norm"]}

    def save(self, model_id: str, folder: Path, *, optimizer: bool) -> None:
        """The folder is an adapter as peft saves it, and one that `load` reads."""
        self._tenant(model_id).save(folder, optimizer=optimizer)

    def load(self, model_id: str, folder: Path, *, optimizer: bool) -> None:
        """Create the model from a saved one. Any other of this id is replaced, unless the load fails."""
        if not Path(folder, peft.utils.CONFIG_NAME).is_file():  # or peft would look for it on the hub
            raise InputError("The checkpoint's files are gone. Load another.")
        config = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False
        tenant = self._base.tenant(config, 0)
        tenant.load(folder, optimizer=optimizer)
        self.release(model_id)
        self._tenants[model_id] = tenant

    def adapter(self, model_id: str) -> Adapter:
        return self._tenant(model_id).adapter()

    def release(self, model_id: str) -> None:
        if self._tenants.pop(model_id, None) is not None:
            gc.collect()  # modules and their hooks refer to each other
            torch.cuda.empty_cache()

    def _tenant(self, model_id: str) -> AdapterLearner:
        if model_id not in self._tenants:
            raise InputError(f"There is no model {model_id!r}. Create it, or load it from a checkpoint.")
        return self._tenants[model_id]
