"""One copy of a model's weights, on which any number of learners each train an adapter of their own."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.learner.memory import require_budget
from burnish.learner.placing import Placement
from burnish.learner.tenant import AdapterLearner
from burnish.mesh import Parallel
from burnish.model.layouts import Layout
from burnish.model.load import UNCHANGED, has_adapter, load_model
from burnish.model.lora import Lora, lora_config, with_lora
from burnish.model.policy import Policy
from burnish.model.replica import twin


class SharedBase:
    """The options are `Learner`'s. Only `compile=True` compiles, since all tenants would wait for each new one."""

    def __init__(
        self,
        model: str,
        *,
        model_init_kwargs: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        device: str | torch.device | None = None,
        bf16: bool | None = None,
        layout: Layout | None = None,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        compile: bool | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        require_budget(micro_batch_tokens)
        self._name, self._layout = model, layout
        self._init_kwargs, self._trust_remote_code = dict(model_init_kwargs or {}), trust_remote_code
        # In any precision but that of computing, each tenant would need a converted copy of its own.
        if any(self._init_kwargs.pop(key, None) not in (None, "auto") for key in ("dtype", "torch_dtype")):
            raise InputError("A shared base is held in the precision that it computes in. Drop dtype, and set bf16.")
        self._options = {
            "micro_batch_tokens": micro_batch_tokens,
            "activation_checkpointing": activation_checkpointing,
            "compile": bool(compile),
        }
        self._placing, self._spread = Placement.choose(device, bf16, parallel).settled(
            model, init_kwargs=self._init_kwargs, trust_remote_code=trust_remote_code
        )
        self.model = self._load(mapped=self._spread)  # never run, and never given an adapter
        self._pool: dict[str, Tensor] = {}
        # A trial fills the pool, and shows before any client comes that this model can be trained here.
        trial = self._policy(lora_config(self.model, Lora(1, train_attn=False, train_mlp=False)), 0, quiet=False)
        self.vocab_size, self._spare_memory = trial.vocab_size, trial.spare_memory

    @cached_property
    def whole(self) -> Policy:
        """The base by itself, which needs no other rank. Where the tenants' is spread, this is one more copy."""
        model = self._load(mapped=False) if self._spread else twin(self.model)
        return Policy(model, self._placing.dtype, layout=self._layout, frozen=True, quiet=True)

    def tenant(self, config: Any, seed: int | None) -> AdapterLearner:
        policy = self._policy(config, seed, quiet=True)
        policy.spare_memory = self._spare_memory  # it decides the order of summation, which must not vary with company
        return AdapterLearner(self._placing, policy, **self._options)

    def _policy(self, config: Any, seed: int | None, *, quiet: bool) -> Policy:
        model = with_lora(twin(self.model), config, seed, self._init_kwargs.get("revision"))
        return self._placing.policy(model, layout=self._layout, trained=True, pool=self._pool, quiet=quiet)

    def _load(self, *, mapped: bool) -> Any:
        dtype = self._placing.dtype
        model = load_model(
            self._name,
            torch.device("cpu") if mapped else self._placing.device,
            dtype,
            init_kwargs=self._init_kwargs | {"dtype": "auto" if mapped else dtype},
            trust_remote_code=self._trust_remote_code,
        )
        if has_adapter(model):
            raise InputError(f"{self._name} is an adapter. Name its base model, or merge the two with `burnish merge`.")
        setattr(model, UNCHANGED, True)
        return model.requires_grad_(False)
