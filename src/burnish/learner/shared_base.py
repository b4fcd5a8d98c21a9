"""One copy of a model's weights, on which any number of learners each train an adapter of their own."""

from collections.abc import Mapping
from typing import Any

import torch

from burnish.errors import InputError
from burnish.learner.placing import Placing
from burnish.learner.tenant import Tenant
from burnish.model.layouts import Layout
from burnish.model.load import UNCHANGED, has_adapter, load_model
from burnish.model.lora import with_lora
from burnish.model.mesh import Parallel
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
        self._placing = placing = Placing.choose(device, bf16, parallel)
        self._layout, self._revision = layout, (model_init_kwargs or {}).get("revision")
        self._options = {
            "micro_batch_tokens": micro_batch_tokens,
            "activation_checkpointing": activation_checkpointing,
            "compile": bool(compile),
        }
        options = {"dtype": placing.dtype, **(model_init_kwargs or {})}
        self.model = load_model(
            model, placing.device, placing.dtype, init_kwargs=options, trust_remote_code=trust_remote_code
        )
        if has_adapter(self.model):
            raise InputError(f"{model} is an adapter. Name its base model, or merge the two with `burnish merge`.")
        setattr(self.model.requires_grad_(False), UNCHANGED, True)
        self.whole = Policy(twin(self.model), placing.dtype, layout=layout, frozen=True)

    def tenant(self, config: Any, seed: int | None) -> Tenant:
        model = with_lora(twin(self.model), config, seed, self._revision)
        policy = Policy(model, self._placing.dtype, layout=self._layout, quiet=True)
        policy.spare_memory = self.whole.spare_memory
        return Tenant(self._placing, policy, **self._options)
